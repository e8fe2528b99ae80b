"""Keras, imported without native log output and configured for the hardware. Other modules import it from here."""

import functools
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from snapens.errors import SnapensError
from snapens.files import get_cache_directory
from snapens.progress import logger

__all__ = ["Device", "compile_function", "find_device", "keras", "on_tensorflow"]

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# TensorFlow disables oneDNN on CPUs without AVX-512, where it still makes convolutions 1.5 to 3 times faster.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# Both backends would otherwise reserve all GPU memory, and jobs could not share a GPU.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """Buffer file descriptor 2, which no log level silences, and replay it only if the block raises."""
    with tempfile.TemporaryFile() as buffer:
        original = os.dup(2)
        os.dup2(buffer.fileno(), 2)
        try:
            yield
        except BaseException:
            buffer.seek(0)
            os.write(original, buffer.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)


def _validate_backend(name: str) -> None:
    if name not in ("tensorflow", "jax"):
        raise SnapensError(f"The Keras backend {name!r} is not supported. Set KERAS_BACKEND to tensorflow or jax.")


_validate_backend(os.environ.get("KERAS_BACKEND") or "tensorflow")  # before Keras fails to import it
with _suppress_native_stderr():
    import keras
_validate_backend(keras.backend.backend())
# TensorFlow warns about retracing when a few models are traced in a row, which is what an ensemble does.
logging.getLogger("tensorflow").addFilter(lambda record: "tf.function retracing" not in record.getMessage())
on_tensorflow = keras.backend.backend() == "tensorflow"


class Device(NamedTuple):
    name: str
    is_gpu: bool
    has_bfloat16: bool

    def resolve_precision(self, requested: str) -> str:
        return requested if requested != "auto" else "bfloat16" if self.has_bfloat16 else "float32"


def _find_gpu() -> Device | None:
    if on_tensorflow:
        import tensorflow as tf

        for gpu in tf.config.get_visible_devices("GPU"):
            details = tf.config.experimental.get_device_details(gpu)
            return Device(details.get("device_name", "GPU"), True, details.get("compute_capability", (0,))[0] >= 8)
    else:
        import jax

        if (gpu := jax.devices()[0]).platform == "gpu":
            return Device(gpu.device_kind, True, str(getattr(gpu, "compute_capability", "")).split(".")[0] not in "567")
    return None


def _describe_cpu() -> Device:
    metadata = {}
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        metadata = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    native = bool({"avx512_bf16", "amx_bf16"} & set(metadata.get("flags", "").split()))
    return Device(f"CPU ({metadata.get('model name', 'unknown')})", False, native and on_tensorflow)


def explain_unused_gpu() -> str | None:
    """Return why an NVIDIA GPU is not used, or None if the machine has none."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20, check=False)
    except (OSError, subprocess.TimeoutExpired):
        vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
        if not any(vendor.read_text().strip() == "0x10de" for vendor in vendors):
            return None
        cause = "its driver is not installed, or does not respond"
    else:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listing.returncode:
            cause = f"its driver does not work ({(listing.stdout or listing.stderr).strip()})"
        elif visible in ("", "-1"):
            cause = f"CUDA_VISIBLE_DEVICES={visible!r} hides it"
        else:
            package = "tensorflow[and-cuda]" if on_tensorflow else "jax[cuda12]"
            cause = f'the CUDA libraries did not load; pip install "{package}"'
    return f"Warning: training on the CPU, although there is an NVIDIA GPU: {cause}."


@functools.cache
def find_device() -> Device:
    with _suppress_native_stderr():
        gpu = _find_gpu()
    if not gpu and (warning := explain_unused_gpu()):
        logger.warning(warning)
    return gpu or _describe_cpu()


def enable_compilation_cache() -> None:
    """On JAX with a GPU, keep executables on disk, unless the user configured a cache. Call it before any operation."""
    if not on_tensorflow and find_device().is_gpu:
        import jax

        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "xla"))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace a function of tensors. TensorFlow uses XLA on a GPU only, since it is slower than oneDNN on a CPU."""
    if on_tensorflow:
        import tensorflow as tf

        return tf.function(function, jit_compile=find_device().is_gpu, autograph=False)
    import jax

    return jax.jit(function)
