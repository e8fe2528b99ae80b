"""PyTorch baselines: `python torch_baselines.py ARCHITECTURE STEPS BASELINE...` prints milliseconds per step as JSON.

They get ready-made tensors on the device, with no augmentation and no checkpoints, which favours them. After the
warm-up the script prints "ready" and reads a line, so that several processes can compile at once and be timed in turn.
"""

import json
import logging
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torchensemble import SnapshotEnsembleClassifier

SGD = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 5e-4}
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
Batch = tuple[torch.Tensor, torch.Tensor]
Trainer = Callable[[list[Batch]], object]


def make_preactivation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = make_preactivation(inputs)
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            make_preactivation(outputs),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        activated = self.activate(x)
        return self.residual(activated) + (x if self.shortcut is None else self.shortcut(activated))


class DenseLayer(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, super().forward(x)], 1)


def build_network(architecture: str) -> nn.Module:
    family, depth, width = (int(part) if part.isdecimal() else part for part in architecture.split("-"))
    layers, channels = [nn.Conv2d(3, 16, 3, 1, 1, bias=False)], 16
    for stage in range(3):
        if family == "wrn":
            for block in range((depth - 4) // 6):
                layers.append(WideBlock(channels, channels := 16 * width * 2**stage, 2 if stage and not block else 1))
            continue
        if stage:
            layers += [make_preactivation(channels), nn.Conv2d(channels, channels, 1, bias=False), nn.AvgPool2d(2)]
        for _ in range((depth - 4) // 3):
            layers.append(DenseLayer(make_preactivation(channels), nn.Conv2d(channels, width, 3, 1, 1, bias=False)))
            channels += width
    head = [make_preactivation(channels), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]
    return nn.Sequential(*layers, *head).to(DEVICE)


def make_loop(model: nn.Module, sample: Batch, tuned: bool, compiled: bool) -> Trainer:
    model = model.to(memory_format=torch.channels_last) if tuned else model
    optimizer = torch.optim.SGD(model.parameters(), **SGD, fused=tuned or None)
    forward = torch.compile(model) if compiled else model
    has_bfloat16 = ON_GPU or any(flag in Path("/proc/cpuinfo").read_text() for flag in ("avx512_bf16", "amx_bf16"))

    def run_step(images: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=tuned and has_bfloat16, cache_enabled=False):
            loss = functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()

    if not (compiled and ON_GPU):
        return lambda batches: [run_step(*batch) for batch in batches]
    buffers, graph, stream = [tensor.clone() for tensor in sample], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step(*buffers)
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        run_step(*buffers)

    def replay_graph(batches: list[Batch]) -> None:
        for batch in batches:
            for buffer, tensor in zip(buffers, batch, strict=True):
                buffer.copy_(tensor)
            graph.replay()

    return replay_graph


def make_torchensemble(model: nn.Module) -> Trainer:
    def fit_ensemble(batches: list[Batch]) -> None:
        ensemble = SnapshotEnsembleClassifier(estimator=model, n_estimators=1, cuda=ON_GPU)
        ensemble.set_optimizer("SGD", **SGD)
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        ensemble.fit(loader, epochs=1, save_model=False)

    return fit_ensemble


def prepare_baseline(name: str, architecture: str, step_count: int) -> Callable[[], float]:
    """Warm up "usual", "channels-last", "best" or "torchensemble", and return a function that times it."""
    batch_size, tuned = 64 if architecture.startswith("densenet") else 128, name in ("channels-last", "best")
    layout = torch.channels_last if tuned else torch.contiguous_format
    images = torch.randn(step_count * batch_size, 3, 32, 32, device=DEVICE).contiguous(memory_format=layout)
    labels = torch.arange(len(images), device=DEVICE) % 10
    batches = list(zip(images.split(batch_size), labels.split(batch_size), strict=True))
    model = build_network(architecture)
    train = (
        make_torchensemble(model) if name == "torchensemble" else make_loop(model, batches[0], tuned, name == "best")
    )

    def time_steps(batches: list[Batch] = batches) -> float:
        start = time.perf_counter()
        train(batches)
        if ON_GPU:
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start) / len(batches)

    time_steps(batches[:2])
    return time_steps


if __name__ == "__main__":
    logging.disable()
    torch.backends.cudnn.benchmark = True
    with redirect_stdout(sys.stderr):
        timers = {name: prepare_baseline(name, sys.argv[1], int(sys.argv[2])) for name in sys.argv[3:]}
    print("ready", flush=True)
    sys.stdin.readline()
    with redirect_stdout(sys.stderr):
        milliseconds = {name: min(timer() for _ in range(1 + ON_GPU)) for name, timer in timers.items()}
    print(json.dumps(milliseconds), flush=True)
