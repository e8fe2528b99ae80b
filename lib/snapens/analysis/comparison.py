"""The table of cross-validated methods against averaging."""

import numpy as np
import pandas as pd

from snapens.analysis.intervals import compute_error_differences, compute_paired_interval
from snapens.analysis.protocols import FoldResults
from snapens.analysis.scoring import mean_scores


def summarize_results(results: FoldResults) -> pd.DataFrame:
    table = mean_scores(results.tabulate_scores("validation"), "validation")
    for method, correct in results.correct.items():
        differences = compute_error_differences(correct, results.correct["average"], results.evaluation_mask)
        interval = compute_paired_interval(differences[None])
        bounds = (interval.mean, interval.low, interval.high) if method != "average" else np.nan
        table.loc[method, ["vs_average", "low", "high"]] = bounds
    first = ["error", "vs_average", "low", "high"]
    return table[[*first, *table.columns.drop(first)]]
