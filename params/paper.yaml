# The full-size study, most important runs first. It needs a GPU: on two CPU cores, one run takes more than a day.
dataset: [cifar10, cifar100]
architecture: [wrn-16-4, wrn-22-4]
epochs: 200
cycles: 5
alpha0: 0.1
grids:
  - diagnostics: true                     # the paper's four experiments
  - recipe: reference                     # the same, by the recipe that the paper probably used
  - strategy: single                      # the baselines that it lacks
  - strategy: independent
    architecture: wrn-16-4
    diagnostics: true
  - architecture: densenet-40-12          # which it names, but gives no result for
  - seed: [1, 2]
  - seed: [1, 2]
    strategy: single
  - seed: [1, 2]
    strategy: independent
    architecture: wrn-16-4
  - seed: [1, 2]
    recipe: reference
  - dataset: cifar100
    architecture: wrn-16-4
    cycles: [2, 10]
