"""Parsing architecture names."""

import re
from typing import NamedTuple

from snapens.errors import SnapensError, make_choice_error

DEPTHS = {"wrn": (6, 4), "densenet": (3, 4), "cnn": (3, 2)}  # (depth_step, fixed_depth)
EXAMPLES = ["wrn-16-4", "wrn-22-4", "densenet-40-12", "cnn-8-16", "any other wrn-D-K, densenet-D-K or cnn-D-K"]
MAX_DEPTH, MAX_WIDTH = 250, 64


class Architecture(NamedTuple):
    family: str
    depth: int
    width: int

    @property
    def blocks_per_stage(self) -> int:
        depth_step, fixed_depth = DEPTHS[self.family]
        return (self.depth - fixed_depth) // depth_step

    def __str__(self) -> str:
        return f"{self.family}-{self.depth}-{self.width}"


def parse_architecture(name: str) -> Architecture:
    match = re.fullmatch(r"(wrn|densenet|cnn)[-_ ]?(\d+)[-_ ](\d+)", name.strip().lower())
    if not match:
        raise make_choice_error("network", name, EXAMPLES)
    requested = Architecture(match[1], int(match[2]), int(match[3]))
    depth_step, fixed_depth = DEPTHS[requested.family]
    depth = min(
        range(fixed_depth + depth_step, MAX_DEPTH + 1, depth_step), key=lambda valid: abs(valid - requested.depth)
    )
    nearest = Architecture(requested.family, depth, min(max(requested.width, 1), MAX_WIDTH))
    if nearest != requested:
        raise SnapensError(
            f"There is no {requested}: the depth must be {depth_step}n + {fixed_depth}, up to {MAX_DEPTH}, "
            f"and the width from 1 to {MAX_WIDTH}. The nearest is {nearest}."
        )
    return requested
