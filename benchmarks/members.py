"""Groups of members to judge the recommended ensembler on. None has seen a CIFAR test label."""

import gzip
import warnings
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier

from snapens.predictions import Predictions
from snapens.schedules import cyclic_cosine

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def load_fashion_mnist(part: str) -> tuple[np.ndarray, np.ndarray]:
    """`part` is train or t10k. The data is by Xiao, Rasul and Vollgraf (2017)."""
    x, y = (
        gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes()) for name in ("images-idx3", "labels-idx1")
    )
    return np.frombuffer(x, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(y, np.uint8, offset=8)


def _train_snapshots(
    x: np.ndarray, y: np.ndarray, queries: np.ndarray, cycles: int, epochs: int, seed: int
) -> list[np.ndarray]:
    network = MLPClassifier((128,), learning_rate_init=0.01, random_state=seed)
    network.partial_fit(x, y, classes=np.unique(y))
    result = []
    for epoch in range(1, cycles * epochs + 1):
        network._optimizer.learning_rate_init = float(cyclic_cosine(epoch, cycles * epochs, cycles, 0.01))
        network.partial_fit(x, y)
        if epoch % epochs == 0:
            result.append(network.predict_proba(queries))
    return result


def make_member_groups(x: np.ndarray, y: np.ndarray, queries: np.ndarray, labels: np.ndarray) -> dict[str, Predictions]:
    """scikit-learn models, trained on (x, y), answering `queries`."""
    warnings.simplefilter("ignore")
    x, queries = (images.reshape(len(images), -1).astype(np.float32) / 255 for images in (x, queries))
    pca = PCA(50, random_state=0).fit(x)
    x, queries = pca.transform(x), pca.transform(queries)
    models = [
        LogisticRegression(),
        RandomForestClassifier(60, random_state=0),
        KNeighborsClassifier(10),
        GaussianNB(),
        QuadraticDiscriminantAnalysis(reg_param=0.01),
    ]
    unrelated = [model.fit(x, y).predict_proba(queries) for model in models]
    snapshots = _train_snapshots(x, y, queries, cycles=20, epochs=4, seed=0)
    equal_networks = [_train_snapshots(x, y, queries, cycles=1, epochs=12, seed=seed)[0] for seed in range(1, 6)]
    groups = {
        "5 equal networks": equal_networks,
        "3 snapshots": snapshots[:3],
        "20 snapshots": snapshots,
        "3 unrelated models": unrelated[:3],
        "6 unrelated models": [*unrelated, equal_networks[0]],
        "20 mixed members": [*unrelated, *equal_networks, *snapshots[::2]],
    }
    return {name: Predictions(np.stack(group, axis=1).astype(np.float32), labels) for name, group in groups.items()}
