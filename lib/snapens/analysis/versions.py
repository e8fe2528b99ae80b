"""The content of scoring.json: the versions that a run's scores depend on."""

from collections.abc import Iterable, Mapping
from typing import Any

from snapens.ensemblers import ENSEMBLERS

SCORING_VERSION = 1  # increment it when a protocol or a metric changes
FORMAT_1_CODE_HASH = "0be178351a9de33e"  # format 1 recorded a source hash; this one means version 1 of everything


def describe_scoring(fold_count: int) -> dict[str, Any]:
    versions = {name: method.version for name, method in ENSEMBLERS.items()}
    return {"version": SCORING_VERSION, "splits": fold_count, "ensemblers": versions}


def _migrate_scoring(scoring: Mapping[str, Any]) -> Mapping[str, Any]:
    if "code" not in scoring:
        return scoring
    names = ["best", "last", "average", "last_k", "weighted", "simplex", "local", "buckets", "gaussian", "random"]
    versions = dict.fromkeys([*names, "vote", "greedy", "pooled"], 1)
    return {"version": int(scoring["code"] == FORMAT_1_CODE_HASH), "splits": scoring["splits"], "ensemblers": versions}


def is_scoring_current(scoring: Mapping[str, Any] | None, fold_count: int) -> bool:
    expected = describe_scoring(fold_count)
    return scoring is not None and all(_migrate_scoring(scoring).get(key) == expected[key] for key in expected)


def find_stale_scores(scoring: Mapping[str, Any], keys: Iterable[tuple[str, str]]) -> list[str]:
    """Return "protocol.method" for each of the (protocol, method) `keys` that was scored by an older version."""
    scoring = _migrate_scoring(scoring)
    current = describe_scoring(0)["ensemblers"]
    changed = {name for name, version in scoring["ensemblers"].items() if current.get(name, version) != version}
    changed |= {
        derived for derived, name in (("weighted_2000", "weighted"), ("best_on_test", "best")) if name in changed
    }
    return sorted(
        f"{protocol}.{method}"
        for protocol, method in keys
        if scoring["version"] != SCORING_VERSION
        or method in changed
        or f"{protocol}.{method}" in scoring.get("stale", ())
    )
