"""Prints the seconds of torchensemble's `predict` for five members of serving.py's network, on 10,000 images.

It reports the best of three batch sizes. The weights are random, on which the time does not depend.
"""

import time

import torch
from torch import nn
from torchensemble import SnapshotEnsembleClassifier


def build_cnn() -> nn.Module:
    stages = [
        (nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())
        for inputs, outputs in ((1, 16), (16, 32))
    ]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(32 * 49, 128), nn.ReLU(), nn.Linear(128, 10))


def time_prediction(ensemble: SnapshotEnsembleClassifier, batch_size: int) -> float:
    batches, start = torch.rand(10_000, 1, 28, 28).split(batch_size), time.perf_counter()
    for batch in batches:
        ensemble.predict(batch)
    return time.perf_counter() - start


if __name__ == "__main__":
    classifier = SnapshotEnsembleClassifier(estimator=build_cnn(), n_estimators=5, cuda=False)
    classifier.estimators_.extend(build_cnn() for _ in range(5))
    print(min(time_prediction(classifier, size) for size in (64, 64, 256, 1024)))
