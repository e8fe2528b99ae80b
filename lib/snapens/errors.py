"""The exception type for user errors."""

from collections.abc import Iterable
from difflib import get_close_matches


class SnapensError(ValueError):
    """Invalid input or a corrupt file. The message names the cause, so the command prints no traceback."""


def make_choice_error(kind: str, name: object, choices: Iterable[str]) -> SnapensError:
    """Return the error for a `name` that is not in `choices`, with the closest match as a hint."""
    known = list(choices)
    nearest = get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return SnapensError(f"Unknown {kind} {name!r}. {hint}Choose from: {', '.join(known)}.")
