# Small CIFAR-10 runs on one budget, sized for two CPU cores: what restarts do, and how many cycles to use.
dataset: cifar10
architecture: wrn-10-1
epochs: 10
grids:
  - strategy: [snapshot, independent]
    cycles: 5
    diagnostics: true
  - cycles: [2, 10]
