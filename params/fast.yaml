# Below the paper's best errors in about a quarter of an hour each, on two cores. Tuned on held-out training images.
dataset: [cifar10, cifar100]
architecture: cnn-8-16
recipe: fast
strategy: linear
epochs: 9
cycles: 2
alpha0: 0.05
