"""Published test errors, in percent."""

# Li and Xi, Reproduce and Explore Variations of Snapshot Ensembles: 200 epochs in 5 cycles, one run each.
EXPERIMENTS = [("cifar10", "wrn-16-4"), ("cifar10", "wrn-22-4"), ("cifar100", "wrn-16-4"), ("cifar100", "wrn-22-4")]
EPOCHS, CYCLES = 200, 5
# By table and "protocol.method", one error per experiment. Table 1 has none for WRN-22.
TABLES: dict[int, dict[str, tuple[float | None, ...]]] = {
    1: {"train.best_on_test": (8.53, None, 31.58, None), "train.average": (8.36, None, 30.62, None)},
    2: {
        "train.best_on_test": (8.53, 8.71, 31.58, 29.82),
        "train.average": (8.39, 8.64, 30.91, 29.0),
        "train.weighted": (8.34, 8.67, 31.17, 29.2),
        "train.local": (8.42, 8.7, 30.95, 29.03),
    },
    3: {
        "validation.best": (8.35, 8.76, 31.82, 29.79),
        "validation.average": (8.34, 8.58, 31.13, 29.01),
        "validation.weighted": (8.28, 8.52, 30.61, 28.96),
    },
}

# Huang et al. 2017, Table 1, at alpha0 = 0.1. By network and dataset: one model, snapshots, short independent runs.
HUANG_ERRORS = {
    ("wrn-32", "cifar10"): (5.43, 4.41, 5.86),
    ("wrn-32", "cifar100"): (23.55, 21.26, 21.97),
    ("densenet-40", "cifar10"): (5.24, 4.99, None),
    ("densenet-40", "cifar100"): (24.42, 23.34, None),
}
