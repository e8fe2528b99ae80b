# When do cycles pay? The fast recipe's nine epochs spent in each way, on a network half as wide.
dataset: cifar10
architecture: cnn-8-8
recipe: fast
strategy: [linear, snapshot, fge]
epochs: 9
cycles: 2
alpha0: 0.05
holdout: 5000
seed: 100
