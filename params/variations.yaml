# What the paper left for future work, on a network small enough to train many times.
dataset: cifar100
architecture: wrn-16-1
epochs: 40
cycles: 5
grids:
  - seed: [0, 1, 2]
    strategy: [snapshot, single, independent]
  - strategy: fge
  - recipe: reference
  - epochs: 200                           # the paper's own budget, to show what cycle length does
  - dataset: cifar10                      # a short run: four hours on two Zen 1 cores
    architecture: densenet-40-12
    epochs: 4
    cycles: 2
