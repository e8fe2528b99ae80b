"""Datasets stored as one directory per class."""

import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from snapens.datasets.dataset import hash_examples
from snapens.datasets.images import SUFFIXES, find_images, list_visible_entries, read_images
from snapens.errors import SnapensError
from snapens.files import validate_memory
from snapens.progress import logger

VALIDATION_NAMES = ("val", "valid", "validation")
TEST_FRACTION, SPLIT_SEED = 0.2, 0


def _list_subdirectories(directory: Path) -> dict[str, Path]:
    """Key them by their NFC, case-folded names."""
    subdirectories: dict[str, Path] = {}
    for entry in filter(Path.is_dir, list_visible_entries(directory)):
        other = subdirectories.setdefault(unicodedata.normalize("NFC", entry.name).casefold(), entry)
        if other != entry:
            raise SnapensError(f"{entry} and {other} differ only in letter case or Unicode form. Merge them.")
    return subdirectories


def _list_labelled_files(directory: Path, class_names: dict[str, str]) -> list[tuple[Path, str]]:
    if loose := [
        entry for entry in list_visible_entries(directory) if entry.is_file() and entry.suffix.lower() in SUFFIXES
    ]:
        raise SnapensError(f"{loose[0]} is in no class directory. Move it to {directory / '<class>'}.")
    classes = _list_subdirectories(directory).items()
    files = [(file, class_names.get(key, path.name)) for key, path in classes for file in find_images(path)]
    if not files:
        raise SnapensError(f"There are no images in {directory / '<class>'}.")
    return files


def _find_split_directories(directory: Path) -> dict[str, Path]:
    subdirectories = _list_subdirectories(directory)
    candidates = [subdirectories[name] for name in ("test", *VALIDATION_NAMES) if name in subdirectories]
    train = subdirectories.get("train")
    if train and _list_subdirectories(train):
        for unused in candidates[1:]:
            logger.info("%s is not used, since %s is the test split", unused, candidates[0])
        if candidates and candidates[0].name.lower() != "test":
            logger.info("%s is the test split, since there is no test/", candidates[0])
        return {"train": train, **({"test": candidates[0]} if candidates else {})}
    if any(map(_list_subdirectories, candidates)):
        raise SnapensError(f"{directory} has {candidates[0].name}/<class>/, but no train/<class>/.")
    return {"train": directory}


def _draw_test_mask(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Draw a fraction of each class. Drawing over distinct hashes ignores file names and keeps duplicates together."""
    hashes, rng = hash_examples([x], y), np.random.RandomState(SPLIT_SEED)
    groups = (np.unique(hashes[y == label]) for label in np.unique(y))
    return np.isin(
        hashes, np.concatenate([rng.permutation(group)[: round(TEST_FRACTION * len(group))] for group in groups])
    )


def read_directory(directory: Path, image_size: int) -> dict[str, Any]:
    """Return x_train, y_train, x_test, y_test and intensity_range."""
    splits = _find_split_directories(directory)
    class_names = {key: path.name for key, path in _list_subdirectories(splits["train"]).items()}
    files = {name: _list_labelled_files(path, class_names) for name, path in splits.items()}
    validate_memory(sum(map(len, files.values())) * image_size**2 * 3, directory, "Lower image_size.")
    arrays: dict[str, Any] = {"intensity_range": None}
    for name, labelled in files.items():
        paths, labels = zip(*labelled, strict=True)
        x, intensity_range = read_images(paths, (image_size, image_size, 3), arrays["intensity_range"])
        arrays |= {f"x_{name}": x, f"y_{name}": np.array(labels), "intensity_range": intensity_range}
    if "test" not in splits:
        x, y = arrays["x_train"], arrays["y_train"]
        mask = _draw_test_mask(x, y)
        logger.info(
            "%s has no test split: %d of %d images, drawn with seed %d, form one",
            directory,
            mask.sum(),
            len(y),
            SPLIT_SEED,
        )
        arrays |= {"x_train": x[~mask], "y_train": y[~mask], "x_test": x[mask], "y_test": y[mask]}
    return arrays
