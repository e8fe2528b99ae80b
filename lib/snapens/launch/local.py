"""Parallel jobs on this machine. Each is a thread that waits on its own kernel."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from snapens.launch import kernels
from snapens.launch.jobs import run_job
from snapens.studies import Job

THREAD_LIMITS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def _list_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return parse_gpu_listing(listing)


def parse_gpu_listing(listing: str) -> list[str]:
    """Return the CUDA_VISIBLE_DEVICES value of each device in `nvidia-smi -L`: its MIG slices, or else its index."""
    gpus = re.split(r"^GPU ", listing, flags=re.MULTILINE)[1:]
    return [
        device for index, gpu in enumerate(gpus) for device in re.findall(r"UUID: (MIG-[^)]+)", gpu) or [str(index)]
    ]


def build_worker_environments(workers: int, cpu_count: int, gpus: Sequence[str]) -> list[dict[str, str]]:
    """Return each worker's environment variables: its share of the CPUs, and a GPU in round-robin order."""
    if workers == 1:
        return [{}]
    environments = []
    for worker in range(workers):
        threads = max(len(range(worker, cpu_count, workers)), 1)
        gpu = {"CUDA_VISIBLE_DEVICES": gpus[worker % len(gpus)]} if gpus else {}
        environments.append({**dict.fromkeys(THREAD_LIMITS, str(threads)), **gpu, "SNAPENS_SHARED_SCREEN": "1"})
    return environments


def run_locally(jobs: Sequence[Job], workers: int = 1) -> list[str | None]:
    workers = min(workers, len(jobs))
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    free: SimpleQueue[dict[str, str]] = SimpleQueue()
    for environment in build_worker_environments(workers, cpu_count, _list_gpus() if workers > 1 else []):
        free.put(environment)

    def run_worker(job: Job) -> str | None:
        environment = free.get()
        try:
            return run_job(job, environment)
        finally:
            free.put(environment)

    with ThreadPoolExecutor(workers) as pool:
        try:
            return list(pool.map(run_worker, jobs))
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            kernels.stop_kernels()
            raise
