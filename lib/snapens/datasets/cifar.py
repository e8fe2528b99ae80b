"""Finding CIFAR on disk, fetching it, and reading its official Python and binary releases."""

import io
import os
import pickle
import tarfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from snapens.errors import SnapensError
from snapens.files import get_cache_directory, translate_read_errors

# Keras's mirror, then the authors' site, which is throttled.
SOURCES = ("https://storage.googleapis.com/tensorflow/tf-keras-datasets/", "https://www.cs.toronto.edu/~kriz/")
RETRY_COUNT = 2
TRAIN_SIZE = 50_000


class Release(NamedTuple):
    archive: str
    sha256: str
    other_names: tuple[str, ...]  # the directories that the two archives unpack to, and the binary archive
    parts: dict[str, tuple[str, ...]]
    label_bytes: int
    fingerprint: str  # of the official images and labels


RELEASES = {
    "cifar10": Release(
        "cifar-10-python.tar.gz",
        "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
        ("cifar-10-batches-py", "cifar-10-batches-bin", "cifar-10-binary.tar.gz"),
        {"train": tuple(f"data_batch_{number}" for number in range(1, 6)), "test": ("test_batch",)},
        label_bytes=1,
        fingerprint="1657bf07b6889cffc0bc8825cc14ec7a6d61a45e45a186d37d73ad8af09df532",
    ),
    "cifar100": Release(
        "cifar-100-python.tar.gz",
        "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
        ("cifar-100-python", "cifar-100-binary", "cifar-100-binary.tar.gz"),
        {"train": ("train",), "test": ("test",)},
        label_bytes=2,  # the coarse class, then the fine one
        fingerprint="b55ee37cf5936bf5fa2a8a4b635732a015bbde7560bc0f7b1789147034e5066f",
    ),
}


def find_local_copy(name: str) -> Path | None:
    """Look in $SNAPENS_DATA, then in Keras's dataset cache."""
    release, cache = RELEASES[name], get_cache_directory()
    keras_cache = Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser() / "datasets"
    unpacked = release.other_names[0]
    candidates = [cache / candidate for candidate in (f"{name}.npz", *release.other_names, release.archive)]
    candidates += [keras_cache / f"{unpacked}-target" / unpacked, keras_cache / unpacked]
    return next(filter(Path.exists, candidates), None)


def download_release(name: str) -> Path:
    """Download the Python archive into $SNAPENS_DATA from the first source that works."""
    import pooch

    release, cache, failures = RELEASES[name], get_cache_directory(), []
    cache.mkdir(parents=True, exist_ok=True)
    pooch.get_logger().setLevel("ERROR")
    for source in SOURCES:
        fetcher = pooch.create(cache, source, registry={release.archive: release.sha256}, retry_if_failed=RETRY_COUNT)
        try:
            with FileLock(cache / ".download.lock"):
                return Path(fetcher.fetch(release.archive, downloader=pooch.HTTPDownloader(progressbar=True)))
        except (OSError, ValueError) as error:
            cause = "checksum mismatch" if "hash" in str(error) else type(error).__name__
            failures.append(f"{source}{release.archive} ({cause})")
    raise SnapensError(
        f"Could not download {' or '.join(failures)}. Fetch it manually and save it as {cache / release.archive}, "
        "or set SNAPENS_DATA to the directory that holds it."
    )


class _RestrictedUnpickler(pickle.Unpickler):
    """Rebuilds NumPy arrays and plain containers. It imports and calls nothing that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "_reconstruct": lambda *_: np.empty(0, np.uint8),
            "_frombuffer": lambda buffer, _, shape, order: np.frombuffer(buffer, np.uint8).reshape(shape, order=order),
            "ndarray": None,
            "dtype": lambda *_: np.dtype("u1", copy=True),
        }
        if module.split(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin-1")
        raise ValueError(f"it asks to run {module}.{name}, which CIFAR does not")


def _unpickle_fields(content: bytes) -> dict[str, Any]:
    try:
        fields = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
    except pickle.UnpicklingError as error:
        raise ValueError(error) from error
    return {os.fsdecode(name).removeprefix("fine_"): value for name, value in fields.items()}


def _read_files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()}
    try:
        with tarfile.open(path) as archive:
            return {Path(entry.name).name: file.read() for entry in archive if (file := archive.extractfile(entry))}
    except tarfile.TarError as error:
        raise ValueError("it is not a complete tar archive") from error


def _read_batch(files: dict[str, bytes], name: str, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    if f"{name}.bin" in files:
        records = np.frombuffer(files[f"{name}.bin"], np.uint8).reshape(-1, label_bytes + 3072)
        return records[:, label_bytes:], records[:, label_bytes - 1]
    fields = _unpickle_fields(files[name])
    return fields["data"], np.array(fields["labels"])


def read_official(path: Path, name: str) -> dict[str, np.ndarray]:
    release = RELEASES[name]
    with translate_read_errors(path, f"Delete it, or replace it with {SOURCES[-1]}{release.archive}."):
        files = _read_files(path)
        listed = files.get("batches.meta.txt") or files.get("fine_label_names.txt")
        names = (
            listed.split() if listed else _unpickle_fields(files.get("meta") or files["batches.meta"])["label_names"]
        )
        arrays = {"class_names": np.array(names)}
        for split, parts in release.parts.items():
            pixels, labels = zip(*(_read_batch(files, part, release.label_bytes) for part in parts), strict=True)
            planes = np.concatenate(pixels).reshape(-1, 3, 32, 32)
            arrays[f"x_{split}"] = np.ascontiguousarray(planes.transpose(0, 2, 3, 1))
            arrays[f"y_{split}"] = np.concatenate(labels)
        return arrays
