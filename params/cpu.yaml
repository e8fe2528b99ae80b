# The paper's four experiments at half the width and a quarter of the epochs: a sixteenth of its arithmetic.
dataset: [cifar10, cifar100]
architecture: [wrn-16-2, wrn-22-2]
epochs: 50
cycles: 5
