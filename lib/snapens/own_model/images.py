"""A run's predictions for image files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from snapens.datasets.images import find_images, read_images
from snapens.errors import SnapensError
from snapens.runs import load_run

CHUNK_VALUES = 2**26


def predict_images(
    run_directory: Path, sources: Sequence[Path], last: int | None = None, early_exit: bool = False
) -> pd.DataFrame:
    """Return a row per image: `file`, `prediction`, `probability`, then each class's probability."""
    definition = load_run(run_directory).definition
    data = definition.data
    if not data.raw_pixels or definition.task != "classification":
        raise SnapensError(
            f"{run_directory} is not a classifier of grey or RGB images on the 0-255 scale, so image files cannot be "
            "prepared for it. Prepare the inputs as for training, and call snapens.load_ensemble(...).predict."
        )
    for source in sources:
        if not source.exists():
            raise SnapensError(f"There is no file or directory {source}.")
    paths = [path for source in sources for path in find_images(source)]
    if not paths:
        raise SnapensError(f"There are no images in {', '.join(map(str, sources))}.")

    from snapens.own_model.ensemble import load_ensemble  # Keras takes seconds to import, so validation comes first

    ensemble, shape = load_ensemble(run_directory).last(last), [size or 1 for size in data.input_shape or ()]
    size = max(CHUNK_VALUES // int(np.prod(shape)), 1)
    intensity_range = data.intensity_range or (0, 65535)  # a run on 8-bit images takes 16-bit ones at full scale
    chunks = (
        read_images(paths[start : start + size], (*shape, 1)[:3], intensity_range)[0]
        for start in range(0, len(paths), size)
    )
    probs = np.concatenate([ensemble.predict_proba(chunk.reshape(-1, *shape), early_exit) for chunk in chunks]).astype(
        float
    )
    names = ensemble.classes.astype(str)
    columns = {
        "file": list(map(str, paths)),
        "prediction": names[probs.argmax(axis=1)],
        "probability": probs.max(axis=1),
    }
    return pd.DataFrame(columns | {f"p({name})": column for name, column in zip(names, probs.T, strict=True)}).round(6)
