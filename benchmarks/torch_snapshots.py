"""Run in .venv-torch: `python torch_snapshots.py TASK.npz NETWORK RATE EPOCHS` trains torchensemble's two snapshots.

It saves their probabilities as members.npy, and prints its seconds. It gets our shifts, flips and smoothing.
"""

import logging
import sys
import time
from contextlib import redirect_stdout

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch_baselines import SGD, build_network
from torchensemble import SnapshotEnsembleClassifier

BATCH, MAX_TRANSLATION = 128, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class SmallNetwork(nn.Module):
    """cnn-8-16, whose whitening comes with the task."""

    def __init__(self, kernel: np.ndarray, bias: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("kernel", torch.tensor(kernel).permute(3, 2, 0, 1).contiguous())
        self.register_buffer("bias", torch.tensor(bias))
        self.body = nn.Sequential()
        for inputs, outputs in ((24, 48), (48, 48), (48, 128), (128, 128), (128, 256), (256, 256)):
            pooling = [nn.MaxPool2d(2)] * (inputs != outputs)
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            self.body.extend([convolution, *pooling, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True)])
        self.head = nn.Linear(256, 10, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        whitened = functional.conv2d(x, self.kernel, self.bias).relu()
        return self.head(self.body(whitened).amax((2, 3)) / 8)


def scale_pixels(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.permute(0, 3, 1, 2) / 128 - 1  # which leaves them channels-last


def make_augmented_loader(x: np.ndarray, y: np.ndarray) -> torch.utils.data.DataLoader:
    padded = torch.tensor(
        np.pad(x, [(0, 0), (MAX_TRANSLATION, MAX_TRANSLATION), (MAX_TRANSLATION, MAX_TRANSLATION), (0, 0)], "reflect"),
        device=DEVICE,
    )
    labels, offsets = torch.tensor(y, device=DEVICE).long(), torch.arange(32, device=DEVICE)

    def make_batch(indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = torch.tensor(indices).to(DEVICE, non_blocking=True)
        rows, columns = offsets + torch.randint(2 * MAX_TRANSLATION + 1, (2, BATCH, 1), device=DEVICE)
        columns = torch.where(torch.rand(BATCH, 1, device=DEVICE) < 0.5, columns.flip(1), columns)
        return scale_pixels(padded[chosen[:, None, None], rows[:, :, None], columns[:, None]]), labels[chosen]

    return torch.utils.data.DataLoader(range(len(y)), BATCH, shuffle=True, drop_last=True, collate_fn=make_batch)


if __name__ == "__main__":
    logging.disable()
    torch.manual_seed(0)
    task, network, learning_rate, epochs = np.load(sys.argv[1]), sys.argv[2], float(sys.argv[3]), int(sys.argv[4])
    model = SmallNetwork(task["kernel"], task["bias"]) if network == "cnn-8-16" else build_network(network)
    ensemble = SnapshotEnsembleClassifier(
        estimator=model.to(memory_format=torch.channels_last), n_estimators=2, cuda=DEVICE == "cuda"
    )
    ensemble.set_optimizer("SGD", **{**SGD, "lr": learning_rate})
    ensemble.set_criterion(nn.CrossEntropyLoss(label_smoothing=0.2))
    batches, start = make_augmented_loader(task["x"], task["y"]), time.perf_counter()
    with redirect_stdout(sys.stderr):
        ensemble.fit(batches, epochs=epochs, save_model=False)
    print(time.perf_counter() - start)
    with torch.no_grad():
        parts = torch.tensor(task["scored"], device=DEVICE).split(BATCH)
        logits = [torch.cat([member.eval()(scale_pixels(part)) for part in parts]) for member in ensemble.estimators_]
    np.save("members.npy", torch.stack(logits, 1).softmax(2).cpu())
