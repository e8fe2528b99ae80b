import hashlib
import os
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_tiny_arrays, write_tiny
from PIL import Image

from snapens import SnapensError
from snapens.datasets import cifar, load_dataset
from snapens.datasets.images import read_images


def test_load_dataset_ignores_file_order(tiny_dataset):
    arrays = make_tiny_arrays()
    data = load_dataset(tiny_dataset, holdout=20)
    other = load_dataset(write_tiny("other.npz", **{name: array[::-1] for name, array in arrays.items()}), holdout=20)
    assert data.fingerprint == other.fingerprint
    for name, split in data.splits.items():
        np.testing.assert_array_equal(split.x[split.order], other.splits[name].x[other.splits[name].order])
        np.testing.assert_array_equal(split.x, arrays["x_test" if name == "test" else "x_train"][split.rows])
    assert sorted([*data.train.rows, *data.splits["holdout"].rows]) == list(range(100))


def test_pixel_statistics_use_training_split(tiny_dataset):
    data = load_dataset(tiny_dataset, holdout=20)
    np.testing.assert_allclose(data.pixel_statistics, [data.train.x.mean((0, 1, 2)), data.train.x.std((0, 1, 2))])


@pytest.mark.parametrize(
    "written", [lambda y: y[:, None], lambda y: np.eye(3)[y], lambda y: y + 1.0, lambda y: np.array(["a", "b", "c"])[y]]
)
def test_load_dataset_accepts_label_forms(tiny_dataset, written):
    arrays = make_tiny_arrays()
    path = write_tiny("other.npz", y_train=written(arrays["y_train"]), y_test=written(arrays["y_test"]))
    np.testing.assert_array_equal(load_dataset(path).train.y, load_dataset(tiny_dataset).train.y)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": np.full((100, 8, 8, 3), np.nan)}, "train inputs hold NaN"),
        ({"y_train": np.arange(99) % 3}, "100 train inputs but 99 train labels"),
        ({"y_test": np.arange(30) % 4}, "test labels hold 3"),
        ({"y_train": np.linspace(0, 2, 100)}, "fractions"),
        ({"y_train": np.zeros(100)}, "at least two classes"),
        ({"x_test": np.zeros((30, 9, 9, 3))}, "shape"),
        ({"x_train": np.zeros((100, 3, 8, 8))}, "channels to the last axis"),
        ({"x_train": np.zeros((100, 64))}, "snapens.fit"),
        ({"y_train": np.array([object()] * 100)}, "Cannot read bad.npz"),
    ],
)
def test_load_dataset_rejects_invalid_arrays(changes, message):
    with pytest.raises(SnapensError, match=message):
        load_dataset(write_tiny("bad.npz", **changes))


def test_load_dataset_names_missing_array():
    np.savez("bad.npz", x_train=np.zeros(3))
    with pytest.raises(SnapensError, match="lacks y_train, x_test, y_test"):
        load_dataset("bad.npz")


def write_image_directory(root=Path("photos")):
    for split in ("Train", "test"):
        for name, colour in (("Cat" if split == "Train" else "cat", "red"), ("dog", "blue")):
            (root / split / name).mkdir(parents=True)
            for number, suffix in enumerate((".png", ".JPG", ".bmp", ".webp", ".tiff")):
                Image.new("RGB", (20 + 9 * number, 30), colour).save(root / split / name / f"{number}{suffix}")
            for junk in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
                (root / split / name / junk).write_text("not an image")
        for junk in (".ipynb_checkpoints", "__MACOSX"):
            (root / split / junk).mkdir()
    return root


def test_load_dataset_reads_image_directory():
    data = load_dataset(str(write_image_directory()), image_size=8)
    assert data.classes.tolist() == ["Cat", "dog"]
    for split in data.splits.values():
        assert split.x.shape == (10, 8, 8, 3)
        np.testing.assert_array_equal(split.x.mean((1, 2)).argmax(1), 2 * split.y)


def test_read_images_applies_exif_alpha_and_range():
    upright = np.zeros((8, 8), np.uint8)
    upright[:4] = 200
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("rotated.png", exif=exif)
    Image.fromarray(upright.astype(np.uint16) * 257).save("deep.png")
    Image.new("RGBA", (8, 8), (9, 9, 9, 0)).save("clear.png")
    rotated, deep, clear = read_images(
        [Path(f"{name}.png") for name in ("rotated", "deep", "clear")], (8, 8, 3), (0, 65535)
    )[0]
    np.testing.assert_array_equal(rotated[..., 1], upright)
    np.testing.assert_allclose(deep[..., 2], upright, atol=1e-4)
    assert (clear == 255).all()


def test_load_dataset_rejects_corrupt_image_and_oversized_data(monkeypatch, tiny_dataset):
    broken = write_image_directory() / "test/dog/0.png"
    broken.write_bytes(broken.read_bytes()[:50])
    with pytest.raises(SnapensError, match=r"test/dog/0\.png"):
        load_dataset("photos")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=3000))
    for source in ("photos", tiny_dataset):
        with pytest.raises(SnapensError, match="a third of this machine's memory"):
            load_dataset(source)


def write_official_release(name, binary, directory):
    """A few images in the layout of an official release. Returns its unpacked folder, and its arrays."""
    release = cifar.RELEASES[name]
    unpacked = directory / release.other_names[binary]
    unpacked.mkdir(parents=True)
    rng, arrays, fine = np.random.default_rng(0), {}, "fine_" * (name == "cifar100")
    for split, parts in release.parts.items():
        x, y = rng.integers(256, size=(len(parts), 10, 32, 32, 3), dtype=np.uint8), np.arange(10) % 2
        arrays |= {f"x_{split}": np.concatenate(x), f"y_{split}": np.tile(y, len(parts))}
        for part, images in zip(parts, x, strict=True):
            planes = images.transpose(0, 3, 1, 2).reshape(10, -1)
            if binary:
                labels = [1 - y, y][-release.label_bytes :]
                (unpacked / f"{part}.bin").write_bytes(np.column_stack([*labels, planes]).astype(np.uint8).tobytes())
            else:
                fields = {b"data": planes, f"{fine}labels".encode(): y.tolist(), b"coarse_labels": [0] * 10}
                (unpacked / part).write_bytes(pickle.dumps(fields, protocol=2))
    if binary:
        (unpacked / ("fine_label_names.txt" if fine else "batches.meta.txt")).write_text("ant\nbee\n\n")
    else:
        names = {f"{fine}label_names".encode(): [b"ant", b"bee"]}
        (unpacked / ("meta" if fine else "batches.meta")).write_bytes(pickle.dumps(names))
    return unpacked, arrays


def pack_archive(unpacked, archive):
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:gz") as file:
        file.add(unpacked, unpacked.name)
    return archive


@pytest.mark.parametrize("name", cifar.RELEASES)
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_load_dataset_uses_local_cifar_copy(name, binary, packed):
    unpacked, arrays = write_official_release(name, binary, Path("elsewhere" if packed else "cache"))
    if packed:
        pack_archive(
            unpacked, Path("cache") / (cifar.RELEASES[name].other_names[2] if binary else cifar.RELEASES[name].archive)
        )
    data = load_dataset(name)
    assert data.classes.tolist() == ["ant", "bee"]
    np.savez(f"cache/{name}.npz", **arrays)
    assert data.fingerprint == load_dataset(name).fingerprint


def test_cifar_reader_runs_no_pickled_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    unpacked, _ = write_official_release("cifar10", False, Path("cache"))
    (unpacked / "test_batch").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(SnapensError, match="asks to run"):
        load_dataset("cifar10")
    assert not Path("sprung").exists()


@pytest.fixture
def served_archive(monkeypatch, tmp_path):
    release = cifar.RELEASES["cifar10"]
    archive = pack_archive(
        write_official_release("cifar10", False, tmp_path / "source")[0], tmp_path / "site" / release.archive
    )
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=archive.parent))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(
        cifar, "SOURCES", tuple(f"http://127.0.0.1:{server.server_port}/{path}" for path in ("absent/", ""))
    )
    checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
    monkeypatch.setitem(cifar.RELEASES, "cifar10", release._replace(sha256=checksum))
    yield archive
    server.shutdown()
    server.server_close()


def test_cifar_downloads_once(served_archive):
    first = load_dataset("cifar10")
    served_archive.unlink()
    assert len(first.train) == 50
    assert load_dataset("cifar10").fingerprint == first.fingerprint


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 9000)])
def test_cifar_discards_broken_download(served_archive, damage):
    damage(served_archive)
    with pytest.raises(SnapensError, match=r"manually and save it as .*cache/cifar-10-python\.tar\.gz"):
        load_dataset("cifar10")
    assert not [path for path in Path("cache").iterdir() if path.stat().st_size and path.suffix != ".lock"]


def test_cifar_names_truncated_archive():
    os.truncate(
        pack_archive(write_official_release("cifar10", False, Path("source"))[0], Path("cache/cifar-10-python.tar.gz")),
        9000,
    )
    with pytest.raises(SnapensError, match=r"Cannot read .*cifar-10-python\.tar\.gz"):
        load_dataset("cifar10")


def test_cifar_download_retries(served_archive, monkeypatch):
    requests, original = [], SimpleHTTPRequestHandler.do_GET

    def fail_first_request(handler):
        requests.append(handler.path)
        return handler.send_error(503) if len(requests) == 1 else original(handler)

    monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", fail_first_request)
    monkeypatch.setattr(cifar, "SOURCES", cifar.SOURCES[1:])
    monkeypatch.setattr(cifar, "RETRY_COUNT", 1)
    assert (len(load_dataset("cifar10").train), len(requests)) == (50, 2)


def test_cifar_comes_from_keras_cache():
    _, arrays = write_official_release("cifar100", False, Path("keras/datasets/cifar-100-python-target"))
    np.testing.assert_array_equal(load_dataset("cifar100").train.x, arrays["x_train"])


def test_dataset_order_matches_run_order(reference_run, tiny_dataset):
    for name, split in load_dataset(tiny_dataset).splits.items():
        np.testing.assert_array_equal(split.x, make_tiny_arrays()[f"x_{name}"])
        np.testing.assert_array_equal(split.y, reference_run.labels(name))
        np.testing.assert_array_equal(split.order, reference_run.split(name)["rows"])


def write_class_directories(root, class_names=("a", "b"), count=10, seed=0, make_pixels=None, suffix="png"):
    rng = np.random.default_rng(seed)
    for name in class_names:
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            pixels = make_pixels(name) if make_pixels else rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(Path(root, name, f"{index}.{suffix}"))


@pytest.mark.parametrize(
    ("suffix", "dtype", "maximum"), [("png", "uint16", 4032), ("tif", "int32", 252), ("tif", "float32", 1)]
)
def test_deep_images_share_one_scale(suffix, dtype, maximum):
    ramp = np.arange(64).reshape(8, 8) / 63

    def make_pixels(name):
        return (ramp * maximum * (0.5 if name == "a" else 1) + 1e-6 * (maximum > 1)).astype(dtype)

    for split in ("train", "test"):
        write_class_directories(f"scans/{split}", make_pixels=make_pixels, suffix=suffix)
    data = load_dataset("scans", image_size=8)
    assert data.describe_data()["intensity_range"] == (0, maximum)
    np.testing.assert_allclose(data.splits["test"].x[[0, -1], ..., 0], [127.5 * ramp, 255 * ramp], atol=1e-3)
    np.testing.assert_array_equal(
        read_images([Path(f"scans/test/a/0.{suffix}")], (8, 8, 3), data.intensity_range)[0][0], data.train.x[0]
    )


@pytest.mark.parametrize(("level", "background"), [(255, 0), (0, 255)])
def test_transparent_image_keeps_its_shape(level, background):
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[2:6, 2:6] = (level, level, level, 255)
    Image.fromarray(pixels).save("icon.png")
    image = read_images([Path("icon.png")], (8, 8, 1))[0][0, ..., 0]
    assert (image[4, 4], image[0, 0]) == (level, background)


def test_validation_directory_is_test_split_only_without_test(capfd):
    write_class_directories("set/train", ("caf\u00e9", "tea"))
    write_class_directories("set/Valid", ("cafe\u0301", "tea"), count=6, seed=1)
    assert np.bincount(load_dataset("set").splits["test"].y).tolist() == [6, 6]
    write_class_directories("set/test", ("caf\u00e9", "tea"), count=7, seed=2)
    assert len(load_dataset("set").splits["test"]) == 14
    assert "Valid is not used" in "".join(capfd.readouterr())


def test_class_directories_are_split_by_seed(capfd):
    write_class_directories("set", count=30)
    data = load_dataset("set", image_size=8)
    assert [np.bincount(split.y).tolist() for split in data.splits.values()] == [[24, 24], [6, 6]]
    assert len(np.unique(np.concatenate([split.x for split in data.splits.values()]), axis=0)) == 60
    assert "12 of 60 images, drawn with seed 0" in "".join(capfd.readouterr())
    Path("set/a/0.png").rename("set/a/z.png")
    assert load_dataset("set", image_size=8).fingerprint == data.fingerprint


@pytest.mark.parametrize("name", ["digits", "cifar-10"])
def test_local_directory_is_not_replaced_by_builtin_dataset(name, run_command):
    write_class_directories(name, count=30)
    assert f"Pass ./{name}" in run_command("run", "--dry-run", "-p", "dataset", name)[2]
    assert len(load_dataset(f"./{name}").train) == 48


def test_load_dataset_rejects_mismatched_or_repeated_test_split():
    arrays = make_tiny_arrays()
    with pytest.raises(SnapensError, match="different scales"):
        load_dataset(write_tiny("scaled.npz", x_train=arrays["x_train"] / 255))
    with pytest.raises(SnapensError, match="30 of its 30 distinct images"):
        load_dataset(write_tiny("copied.npz", x_test=arrays["x_train"][:30]))
