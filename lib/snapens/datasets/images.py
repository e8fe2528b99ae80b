"""Finding and decoding image files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from snapens.errors import SnapensError

SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "__pycache__"}
# Includes photo formats that Pillow may lack, so that such a file raises an error and is not skipped.
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".jp2", ".tga", ".heic", ".heif"}
IntensityRange = tuple[float, float]


def list_visible_entries(directory: Path) -> list[Path]:
    entries = sorted(directory.iterdir(), key=lambda entry: entry.name)
    return [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in SYSTEM_NAMES]


def find_images(path: Path) -> list[Path]:
    """Return the image files at or below `path`, without hidden and system files."""
    if not path.is_dir():
        return [path]
    entries = (entry for entry in list_visible_entries(path) if entry.suffix.lower() in SUFFIXES or entry.is_dir())
    return [image for entry in entries for image in find_images(entry)]


def _composite_image(image: Image.Image) -> Image.Image:
    """Composite on white, or on black if all visible pixels are so light that white would hide them."""
    rgba = image.convert("RGBA")
    visible = np.asarray(rgba.convert("L"))[np.asarray(rgba.getchannel("A")) > 0]
    background = "black" if visible.size and visible.min() > 223 else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, background), rgba)


def _read_image(path: Path, height: int, width: int, mode: str) -> np.ndarray:
    """Return uint8 pixels, or unscaled float32 values for a 16-bit, 32-bit or float image."""
    try:
        with Image.open(path) as opened:
            opened.draft(None, (2 * max(height, width),) * 2)  # a JPEG decodes much faster at a fraction of its size
            image = ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise SnapensError(f"Cannot read the image {path} ({error}). Repair, convert or remove it.") from error
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        if not np.isfinite(values).all():
            raise SnapensError(f"The image {path} holds NaN or infinite values.")
        resized = np.asarray(ImageOps.fit(Image.fromarray(values), (width, height)))
        return np.clip(resized, values.min(), values.max())[..., None]
    if image.has_transparency_data:
        image = _composite_image(image)
    return np.asarray(ImageOps.fit(image.convert(mode), (width, height))).reshape(height, width, -1)


def read_images(
    paths: Sequence[Path], shape: Sequence[int], intensity_range: IntensityRange | None = None
) -> tuple[np.ndarray, IntensityRange | None]:
    """Return upright, centre-cropped images of `shape` on the 0-255 scale, and the intensity range that was used.

    `intensity_range` is the range of 16-bit, 32-bit and float values that maps to 0-255, without rounding. It defaults
    to the range of those images, extended to include 0.
    """
    height, width, channel_count = shape
    pixels, is_deep = np.empty((len(paths), *shape), np.uint8), np.zeros(len(paths), bool)
    for index, path in enumerate(paths):
        image = _read_image(path, height, width, "L" if channel_count == 1 else "RGB")
        is_deep[index] = image.dtype != np.uint8
        pixels = pixels.astype(np.float32, copy=False) if is_deep[index] else pixels
        pixels[index] = image
    if is_deep.any():
        values = pixels[is_deep]
        low, high = intensity_range = intensity_range or (min(float(values.min()), 0), float(values.max()))
        pixels[is_deep] = (values - low) * (255 / (high - low or 1))
    return pixels, intensity_range
