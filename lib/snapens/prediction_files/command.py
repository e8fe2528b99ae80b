"""`snapens combine`: compare the ensemblers, or fit one and write its blend."""

import argparse

import pandas as pd

from snapens import files
from snapens.analysis.comparison import summarize_results
from snapens.ensemblers import RECOMMENDED, ensembler
from snapens.ensemblers.base import compute_member_errors
from snapens.errors import SnapensError
from snapens.prediction_files.blending import write_blend
from snapens.prediction_files.comparison import cross_validate_members
from snapens.prediction_files.members import Members, load_member_predictions
from snapens.prediction_files.sources import ReadOptions

UNFITTED_METHODS = ("average", "vote", "last")


def _validate_arguments(arguments: argparse.Namespace) -> None:
    inputs = [path.resolve() for path in (*arguments.members, *(arguments.apply or ()), arguments.labels) if path]
    for option, path in (("--scores", arguments.scores), ("--output", arguments.output)):
        if path and any(path.resolve().is_relative_to(other) for other in inputs):
            raise SnapensError(f"{option} {path} would overwrite an input, or write inside a run. Choose another path.")
        inputs += [path.resolve()] if path else []
    if arguments.apply and not arguments.output:
        raise SnapensError("--apply needs --output FILE, to write the blend to.")
    if arguments.output and len(arguments.methods or ()) > 1:
        raise SnapensError(f"--output writes one method's blend; got --methods {' '.join(arguments.methods)}.")


def _format_table(table: pd.DataFrame) -> str:
    return table.to_string(float_format="{:.3f}".format, na_rep="", index_names=False)


def _blend_members(members: Members, arguments: argparse.Namespace, options: ReadOptions) -> None:
    has_labels, table = bool(len(members.labels)), pd.DataFrame(index=members.names)
    name = arguments.methods[0] if arguments.methods else RECOMMENDED if has_labels else "average"
    method = ensembler(name)
    if not has_labels and name not in UNFITTED_METHODS:
        raise SnapensError(f"--methods {name} is fitted on labels. Pass --labels FILE or --label-column.")
    method.fit(*((members.probs, members.labels) if has_labels else (members.probs[:1], [0])))
    if has_labels:
        table["error"] = compute_member_errors(members.probs, members.labels)
    table["weight"] = getattr(method, "weights_", float("nan"))
    print(f"\n{name}{', fitted on the labels' * has_labels}:\n{_format_table(table)}")
    if arguments.apply:
        fitted_names, classes = members.names, members.classes
        members = load_member_predictions(arguments.apply, None, options, last=arguments.last, classes=classes)
        if len(members.names) != len(fitted_names):
            raise SnapensError(f"--apply has {len(members.names)} members, but the fit has {len(fitted_names)}.")
        print(
            "\n".join(
                [
                    "",
                    *members.descriptions,
                    *(f"{new} takes the weight of {old}" for old, new in zip(fitted_names, members.names, strict=True)),
                ]
            )
        )
    write_blend(members, method.predict_proba(members.probs), arguments.output)
    print(f"Wrote {len(members.probs)} rows to {arguments.output}")


def combine_members(arguments: argparse.Namespace) -> None:
    _validate_arguments(arguments)
    options = ReadOptions(arguments.logits, arguments.columns, arguments.label_column, arguments.id_column)
    members = load_member_predictions(arguments.members, arguments.labels, options, last=arguments.last)
    print("\n".join(members.descriptions))
    print("{} examples, {} classes, {} members".format(*(members.probs.shape[axis] for axis in (0, 2, 1))), flush=True)
    if arguments.scores or not arguments.output:
        results = cross_validate_members(members, arguments.methods, arguments.splits)
        errors = " ".join(f"{error:.2f}" for error in compute_member_errors(members.probs, members.labels))
        print(
            f"Each member's error, in percent: {errors}\n"
            f"Fitted on a fifth of the examples and scored on the rest; mean of {len(results.evaluation_mask)} folds.\n"
            "vs_average is the difference in error from averaging, and low and high bound its paired 95% interval.\n\n"
            + _format_table(summarize_results(results))
        )
        if arguments.scores:
            files.write_text(arguments.scores, files.format_csv(results.tabulate_scores("validation")))
    if arguments.output:
        _blend_members(members, arguments, options)
