"""The report's figures. Each `draw_` function draws one experiment on the axis that it is given."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from snapens.analysis.metrics import compute_metrics, compute_risk_coverage
from snapens.report import diagnostics
from snapens.report.claims import ClaimResult
from snapens.report.experiments import (
    Experiment,
    average_array,
    compute_interval,
    find_variants,
    get_size_prefix,
    has_method,
    list_methods,
)
from snapens.report.text import describe_training
from snapens.schedules import STRATEGIES

Drawer = Callable[[Axes, Experiment], None]
MAX_PANELS, MAX_CLASSES = 4, 10
PALETTE = sns.color_palette("colorblind")
STRATEGY_COLORS = dict(zip(STRATEGIES, PALETTE, strict=False))
METHOD_COLORS = sns.color_palette(["#888888", "#7b3294", "#0173b2", "#d55e00"])
STYLE = {**sns.axes_style("whitegrid"), "font.size": 9, "text.parse_math": False, "grid.color": ".92"}


@contextmanager
def create_figure(height: float, width: float = 10) -> Iterator[Figure]:
    """Yield a figure in the report's style, and add one legend for all of its axes."""
    with rc_context(STYLE):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        lines = {
            label: line for axis in figure.axes for line, label in zip(*axis.get_legend_handles_labels(), strict=True)
        }
        if lines:
            figure.legend(lines.values(), lines, loc="outside lower center", ncols=6, frameon=False)


def plot_panels(drawers: Drawer | Sequence[Drawer], experiments: pd.DataFrame) -> Figure | None:
    """Return a row of panels per drawer, with a column per experiment; or None without experiments."""
    drawers = [drawers] if callable(drawers) else drawers
    rows = [row for _, row in experiments.head(MAX_PANELS).iterrows()]
    if not rows:
        return None
    with create_figure(0.8 + 2.2 * len(drawers), min(5 * len(rows), 10)) as figure:
        axes = figure.subplots(len(drawers), len(rows), squeeze=False)
        for (row_index, column), axis in np.ndenumerate(axes):
            drawers[row_index](axis, rows[column])
        for axis, row in zip(axes[0], rows, strict=True):
            subtitle = get_size_prefix(row) + describe_training(row)
            axis.set_title("\n".join([row.title, *textwrap.wrap(subtitle, min(130 // len(rows), 65))]), fontsize=9)
    return figure


def attach_strategies(primary: pd.DataFrame, experiments: pd.DataFrame) -> pd.DataFrame:
    """Add a `strategies` column: for each experiment, the rows of every strategy that ran on its budget."""
    variants = (find_variants(experiments, row, "strategy") for _, row in primary.iterrows())
    return primary.assign(strategies=[[row for _, row in group.iterrows()] for group in variants])


def plot_verdicts(results: Sequence[ClaimResult]) -> Figure:
    """Return a panel per claim, each on its own scale, with each regime's mean and the experiments behind it."""
    regimes = list(dict.fromkeys(result.regime for result in results))
    with create_figure(2.2 + 0.8 * len(regimes)) as figure:
        axes = figure.subplots(2, 3, sharey=True).ravel()
        for result in results:
            axis, index = axes[result.claim.number - 1], regimes.index(result.regime)
            if result.interval:
                axis.errorbar(
                    result.interval.mean,
                    index,
                    xerr=result.interval.margin,
                    fmt="o",
                    color=PALETTE[0],
                    label="mean, 95% interval",
                )
                means = [one.interval.mean for one in result.evidence]
                axis.plot(means, np.full(len(means), index + 0.25), "|", color=".3", label="one experiment")
            else:
                axis.text(
                    0.75,
                    index,
                    "not tested",
                    transform=axis.get_yaxis_transform(),
                    ha="center",
                    va="center",
                    color=".4",
                )
        for claim, axis in zip(dict.fromkeys(result.claim for result in results), axes, strict=False):
            limit = 1.05 * max(np.abs(axis.get_xlim()))
            axis.axvspan(
                0, claim.expected_sign * limit, color=PALETTE[2], alpha=0.12, lw=0, label="side that supports the claim"
            )
            axis.axvline(0, color="black", lw=1)
            axis.set(xlim=(-limit, limit), ylim=(len(regimes) - 0.5, -0.5), yticks=range(len(regimes)))
            axis.set_yticklabels([textwrap.fill(regime, 18) for regime in regimes])
            axis.set_title(textwrap.fill(f"{claim.number}. {claim.statement}", 40), fontsize=9)
            axis.grid(axis="y", visible=False)
        axes[4].set_xlabel("Difference in test error, points")
    return figure


def _list_strategies(experiment: Experiment) -> list[tuple[Experiment, dict[str, Any]]]:
    return [
        (row, {"label": row.strategy, "color": STRATEGY_COLORS[row.strategy]})
        for row in experiment.get("strategies", [experiment])
    ]


def _label_axes(axis: Axes, x: str, y: str) -> None:
    axis.set(xlabel=x, ylabel=y)
    axis.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 4, 5, 10]))


def draw_learning_rate(axis: Axes, experiment: Experiment) -> None:
    for row, style in _list_strategies(experiment):
        rates = row.run.rates
        # `independent` has the learning rates of `snapshot`, and a solid line would hide them.
        axis.plot(rates["epoch"], rates["rate"], ls=(0, (2, 4)) if row.strategy == "independent" else "-", **style)
        axis.plot(*rates.loc[rates["snapshot"], ["epoch", "rate"]].to_numpy().T, "o", ms=4, color=style["color"])
    _label_axes(axis, "Epoch", "Learning rate")


def draw_training_loss(axis: Axes, experiment: Experiment) -> None:
    for row, style in _list_strategies(experiment):
        losses = pd.concat(run.history for run in row.runs.values()).groupby("epoch")["loss"].mean()
        axis.plot(losses.index, losses, **style)
    _label_axes(axis, "Epoch", "Training cross-entropy")


def draw_snapshot_accuracy(axis: Axes, experiment: Experiment) -> None:
    for row, style in _list_strategies(experiment):
        errors = average_array(row, "members.test_error")
        axis.plot(np.arange(len(errors)) + 1, 100 - errors, "o-", ms=4, **style)
        axis.axhline(100 - average_array(row, "members.error_of_last")[-1], ls="--", lw=1, color=style["color"])
    _label_axes(axis, "Snapshot", "Test accuracy, %")


def draw_interpolation(axis: Axes, experiment: Experiment) -> None:
    lines = experiment.run.read_table("landscape.csv").query("shape == 'line'").groupby("first")
    for (first, line), color in zip(lines, sns.color_palette("crest", len(lines)), strict=True):
        axis.plot(line["u"], line["test_error"], color=color, label=f"from member {first}")
    axis.set(xlabel="From a member (0) to the last (1)", ylabel="Test error, %")


def draw_loss_plane(axis: Axes, experiment: Experiment) -> None:
    plane = (
        experiment.run.read_table("landscape.csv")
        .query("shape == 'plane'")
        .pivot(index="v", columns="u", values="test_loss")
    )
    if plane.empty:
        return axis.set_axis_off()
    contours = axis.contourf(plane.columns, plane.index, plane, levels=12, cmap="mako_r")
    axis.figure.colorbar(contours, ax=axis, label="Test loss", ticks=MaxNLocator(4))
    for offset, point in enumerate([(0, 0), (0, 1), (1, 0)]):
        axis.annotate(
            str(experiment.cycles - offset), point, ha="center", va="center", bbox={"boxstyle": "circle", "fc": "white"}
        )
    axis.set(xticks=[], yticks=[])
    return None


def draw_test_error(axis: Axes, experiment: Experiment) -> None:
    errors = experiment.run.history.set_index("epoch")["test_error"]
    snapshot_epochs = np.ceil(experiment.run.rates.query("snapshot")["epoch"]).astype(int)
    axis.plot(errors, color=PALETTE[0], lw=1, label="after each epoch")
    axis.plot(errors[snapshot_epochs], "o", ms=5, color=PALETTE[3], label="snapshot")
    _label_axes(axis, "Epoch", "Test error, %")


def draw_changed_errors(axis: Axes, experiment: Experiment) -> None:
    counts = diagnostics.count_changed_errors(experiment.predictions, experiment.run.definition.data.classes)
    counts = counts.iloc[np.argsort(counts["fixed"] - counts["introduced"], kind="stable")]
    if len(counts) > MAX_CLASSES:
        counts = pd.concat([counts.head(MAX_CLASSES // 2), counts.tail(MAX_CLASSES // 2)])
    axis.barh(counts.index, counts["fixed"], color=PALETTE[0], label="fixed")
    axis.barh(counts.index, -counts["introduced"], color=PALETTE[3], label="introduced")
    axis.xaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
    axis.set_xlabel("Test images")
    axis.grid(axis="y", visible=False)


def draw_risk_coverage(axis: Axes, experiment: Experiment) -> None:
    for color, (name, probs) in zip(
        METHOD_COLORS, diagnostics.list_calibration_candidates(experiment.predictions).items(), strict=False
    ):
        risks = compute_risk_coverage(probs, experiment.predictions.labels)
        axis.plot(100 * np.arange(1, len(risks) + 1) / len(risks), risks, color=color, label=name)
    axis.set(xlabel="Coverage, %", ylabel="Error on covered images, %", xlim=(50, 100))


def draw_reliability(axis: Axes, experiment: Experiment) -> None:
    axis.plot([0, 1], [0, 1], color="black", lw=1, ls="--", label="calibrated")
    for color, (name, probs) in zip(
        METHOD_COLORS, diagnostics.list_calibration_candidates(experiment.predictions).items(), strict=False
    ):
        bins = compute_metrics(probs, experiment.predictions.labels)[2]
        counts, confidence, correct = bins[:, bins[0] >= 20]
        axis.plot(confidence / counts, correct / counts, ".-", color=color, label=name)
    axis.set(xlabel="Confidence", ylabel="Accuracy")


def draw_early_exit(axis: Axes, experiment: Experiment) -> None:
    points = diagnostics.evaluate_early_exit(experiment.predictions)
    for method, form, color in (
        ("last_k", "s-", ".5"),
        ("early exit", ".-", PALETTE[0]),
        ("calibrated", "*", PALETTE[3]),
    ):
        axis.plot(
            *points.loc[points["method"] == method, ["members", "error"]].to_numpy().T,
            form,
            ms=10 if form == "*" else 4,
            color=color,
            label=method,
        )
    _label_axes(axis, "Mean members used", "Test error, %")


def plot_cycle_counts(group: pd.DataFrame) -> Figure | None:
    if group.empty:
        return None
    with create_figure(2.8, 5) as figure:
        first = group.iloc[0]
        axis = figure.add_subplot()
        axis.set_title(f"{first.title}\n{get_size_prefix(first)}{first.epochs} epochs", fontsize=9)
        for color, method in zip(METHOD_COLORS, ("last", "pooled", "average"), strict=False):
            axis.plot(
                group["cycles"],
                group.get(f"validation.{method}", group["cycles"] * np.nan),
                "o-",
                color=color,
                label=method,
            )
        axis.set(xlabel="Cycles", ylabel="Test error, %", xticks=group["cycles"])
    return figure


def draw_method_differences(axis: Axes, experiment: Experiment) -> None:
    methods = [
        name
        for name in list_methods(experiment, "validation")
        if name not in ("average", "oracle") and has_method(experiment, "validation", "average")
    ]
    intervals = sorted((compute_interval(experiment, "validation", method, "average"), method) for method in methods)[
        ::-1
    ]
    for index, (interval, _) in enumerate(intervals):
        color = PALETTE[0] if interval.high < 0 else PALETTE[3] if interval.low > 0 else "grey"
        axis.errorbar(interval.mean, index, xerr=interval.margin, fmt="o", ms=3, color=color)
    axis.axvline(0, color="black", lw=1)
    axis.set_yticks(range(len(intervals)), [method for _, method in intervals], fontsize=7)
    axis.set_xlabel("Error minus averaging's, points")


def draw_member_weights(axis: Axes, experiment: Experiment) -> None:
    fits = [("train", "weighted"), *(("validation", method) for method in ("weighted", "simplex", "pooled"))]
    for color, (protocol, method) in zip(METHOD_COLORS, fits, strict=True):
        if has_method(experiment, protocol, method):
            weights = np.concatenate(
                [analysis[f"weights.{protocol}.{method}"] for analysis in experiment.analyses.values()]
            )
            members = np.arange(weights.shape[1]) + 1
            axis.plot(members, weights.mean(axis=0), "o-", ms=4, color=color, label=f"{method}, {protocol}")
            axis.fill_between(members, *np.percentile(weights, [10, 90], axis=0), color=color, alpha=0.15, lw=0)
    _label_axes(axis, "Snapshot", "Member weight")


def draw_disagreement(axis: Axes, experiment: Experiment) -> None:
    percentages = average_array(experiment, "members.disagreement")
    numbers = np.arange(len(percentages)) + 1
    sns.heatmap(
        pd.DataFrame(percentages, numbers, numbers),
        annot=len(numbers) <= 8,
        fmt=".1f",
        cmap="Blues",
        vmin=0,
        ax=axis,
        cbar=len(numbers) > 8,
    )
    axis.set(xlabel="Snapshot", ylabel="Snapshot")
