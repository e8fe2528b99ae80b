"""`snapens.compare`: ensemblers against averaging, on any members."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from snapens.analysis.comparison import summarize_results
from snapens.analysis.protocols import FOLDS_PER_PARTITION, MAX_FOLDS, FoldResults, cross_validate_ensemblers
from snapens.analysis.scoring import all_methods
from snapens.ensemblers import ensembler
from snapens.ensemblers.base import validate_examples
from snapens.errors import SnapensError
from snapens.prediction_files.members import load_member_predictions
from snapens.predictions import Predictions
from snapens.progress import logger
from snapens.runs import Run

LARGE_INPUT_VALUES = 50_000_000  # examples * members * classes
MAX_LOCAL_PRODUCTS = 10**12  # examples² * members * classes
MAX_LOCAL_EXAMPLES = 100_000


def compare(members: Any, methods: Any = None, *, labels: Any = None, splits: int | None = None) -> pd.DataFrame:
    """Return each method's cross-validated metrics, and its error minus averaging's with a paired 95% interval.

    Args:
        members: A run; a list of runs, paths, DataFrames and (examples, classes) arrays; an (examples, members,
            classes) array; or a dict of any of these, such as `snapens.published()`.
        methods: Names, or a dict of objects with `fit` and `predict_proba`. The default is all built-in methods.
        labels: Class indices, one-hot rows, strings, or a path. Needed unless a member holds them.
        splits: The number of folds, up to 20. The default is 20, or 5 for over 50 million probabilities.
    """
    if isinstance(members, Mapping):
        tables = {name: compare(group, methods, labels=labels, splits=splits) for name, group in members.items()}
        return pd.concat(tables, names=["members"])
    if isinstance(members, Run | str | os.PathLike | pd.DataFrame):
        members = [members]
    if not isinstance(members, Predictions):
        if not isinstance(members, np.ndarray) and not all(isinstance(member, list) for member in members):
            members = load_member_predictions(members, labels)
        elif labels is None:
            raise SnapensError("An array of probabilities needs labels=, the true class of each example.")
        else:
            members = Predictions(*validate_examples(members, labels)[:2])
    return summarize_results(cross_validate_members(members, methods, splits))


def cross_validate_members(members: Predictions, methods: Any, fold_count: int | None) -> FoldResults:
    """Resolve the defaults, which depend on the size of the input, and add the `average` baseline."""
    if not len(members.labels):
        raise SnapensError(
            "No member holds the true labels. Pass --labels FILE or --label-column, or labels= in Python."
        )
    if methods is None:
        methods = all_methods()
        if members.probs.size * len(members.probs) > MAX_LOCAL_PRODUCTS or len(members.probs) > MAX_LOCAL_EXAMPLES:
            logger.info("`local` compares all pairs of examples, so at this size it runs only if it is named")
            del methods["local"]
    elif not isinstance(methods, Mapping):
        methods = {name: ensembler(name) for name in ([methods] if isinstance(methods, str) else methods)}
    elif "average" in methods and type(methods["average"]) is not type(ensembler("average")):
        raise SnapensError("'average' names the baseline. Give your method another name.")
    if fold_count is None:
        fold_count = FOLDS_PER_PARTITION if members.probs.size > LARGE_INPUT_VALUES else MAX_FOLDS
    return cross_validate_ensemblers({"average": ensembler("average"), **methods}, members, fold_count)
