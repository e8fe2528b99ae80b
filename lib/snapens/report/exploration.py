"""Browsing the test images on which a run's snapshots disagree."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from snapens.analysis.scoring import predictions_of
from snapens.datasets import cifar, load_dataset
from snapens.errors import SnapensError, make_choice_error
from snapens.report.plots import create_figure
from snapens.runs import Run, find_runs

PAGE_SIZE = 8


def list_runs(*directories: str) -> pd.DataFrame:
    """Return the runs that have test predictions, indexed by directory: in the order given, then the latest first."""
    groups = ([run for run in find_runs(Path(name)) if run.is_trained and "test" in run.splits] for name in directories)
    runs = [
        run for group in groups for run in sorted(group, key=lambda run: -(run.folder / "run.json").stat().st_mtime)
    ]
    columns = ["dataset", "architecture", "recipe", "strategy", "epochs", "cycles", "seed"]
    return pd.DataFrame([run.info["settings"] for run in runs], [str(run.folder) for run in runs], columns)


def load_test_images(run: Run) -> np.ndarray:
    """Return the test images in the order of `run.split("test")`, from any local copy of the dataset."""
    settings = run.definition.settings
    if settings["dataset"] in cifar.RELEASES and not cifar.find_local_copy(settings["dataset"]):
        raise SnapensError(
            f"The images are not on this machine. Download them with load_dataset({settings['dataset']!r})."
        )
    data = load_dataset(settings["dataset"], image_size=settings["image_size"])
    if data.fingerprint != run.definition.data.fingerprint:
        raise SnapensError(f"{settings['dataset']} has changed since {run.folder} was trained.")
    return data.splits["test"].x[data.splits["test"].order]


def list_disagreements(run: Run, class_name: object = None) -> pd.DataFrame:
    """Return the label and each snapshot's prediction where the snapshots differ, the least confident average first."""
    test, classes = predictions_of(run.split("test")), np.array(list(map(str, run.definition.data.classes)))
    if class_name is not None and str(class_name) not in classes:
        raise make_choice_error("class_name", class_name, classes.tolist())
    predicted, average = test.probs.argmax(axis=2), test.probs.mean(axis=1)
    snapshots = {f"snapshot {index + 1}": classes[column] for index, column in enumerate(predicted.T)}
    table = pd.DataFrame(
        {
            "label": classes[test.labels],
            **snapshots,
            "average": classes[average.argmax(axis=1)],
            "confidence": average.max(axis=1),
        }
    )
    table = table[(predicted != predicted[:, :1]).any(axis=1)].sort_values("confidence")
    return table if class_name is None else table[table["label"] == str(class_name)]


def plot_examples(images: np.ndarray, table: pd.DataFrame, page: int = 0) -> Figure:
    """Show one page of `table`, whose index selects from `images`. Predictions that differ from `label` are marked."""
    rows = table.drop(columns="confidence", errors="ignore").iloc[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]
    with create_figure(1.5 + 0.17 * rows.shape[1]) as figure:
        axes = figure.subplots(1, PAGE_SIZE)
        for axis in axes:
            axis.set(xticks=[], yticks=[], frame_on=False)
        for axis, (index, row) in zip(axes, rows.iterrows(), strict=False):
            image = images[index].astype(float)
            axis.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray")
            lines = [
                f"{name.removeprefix('snapshot ')}: {value}{' ✗' if value != row['label'] else ''}"
                for name, value in row.drop("label").items()
            ]
            axis.set(title=row["label"], xlabel="\n".join(lines))
    return figure
