# Half a minute, offline: the whole pipeline on 8x8 digits. It shows the machinery, and says nothing about CIFAR.
dataset: digits
architecture: wrn-10-1
epochs: 20
cycles: 5
