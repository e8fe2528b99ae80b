"""The recommended ensembler minus averaging, in points of error and nats of log-loss, on Fashion-MNIST's test images.

Its two constants and the probability floor were chosen on other examples.
"""

import numpy as np
import pandas as pd

from benchmarks.members import load_fashion_mnist, make_member_groups
from snapens import ensembler
from snapens.analysis.metrics import compute_metrics
from snapens.predictions import Predictions

DRAWS = 20


def compute_gain(members: Predictions, examples: int) -> str:
    differences = []
    for draw in range(DRAWS):
        fit_indices, evaluation_indices = np.split(
            np.random.default_rng(draw).permutation(len(members.labels)), [examples]
        )
        probs, labels = members.probs[evaluation_indices], members.labels[evaluation_indices]
        ours = ensembler().fit(members.probs[fit_indices], members.labels[fit_indices]).predict_proba(probs)
        differences.append(
            pd.Series(compute_metrics(ours, labels)[0]) - pd.Series(compute_metrics(probs.mean(axis=1), labels)[0])
        )
    return "{error:+.2f}, {log_loss:+.3f}".format(**pd.DataFrame(differences).mean())


def main() -> None:
    x, y = load_fashion_mnist("train")
    groups = make_member_groups(x[20_000:35_000], y[20_000:35_000], *load_fashion_mnist("t10k"))
    table = {
        f"{size:,} fitting examples": {name: compute_gain(group, size) for name, group in groups.items()}
        for size in (2000, 40)
    }
    print(pd.DataFrame(table).to_markdown())
