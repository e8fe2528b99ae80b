"""What a study's run computes with its network: logits, the test error per epoch, and the loss landscape."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from snapens.backend import compile_function, find_device, keras, on_tensorflow
from snapens.ensemblers import fit_serving_weights
from snapens.errors import SnapensError
from snapens.models.averaging import STATISTICS_EXAMPLE_COUNT, WeightAverager
from snapens.models.inference import predict_in_batches
from snapens.predictions import select_true_class, softmax
from snapens.progress import create_progress_bar
from snapens.runs import RunWriter
from snapens.training.batches import Batches

Members = Sequence[list[np.ndarray]]
LINE_COORDINATES = np.linspace(0, 1, 11)
PLANE_COORDINATES = np.linspace(-0.25, 1.25, 7)


class Evaluator:
    """Compiled inference with the current weights of `model`, which maps images to logits."""

    def __init__(self, model: keras.Model, batches: Batches) -> None:
        self.model, self.batches = model, batches
        self._averager = WeightAverager(model)
        self._forward = compile_function(lambda state, x: model.stateless_call(*state, x, training=False)[0])

    def predict_logits(self, x: Any) -> np.ndarray:
        groups = (self.model.trainable_variables, self.model.non_trainable_variables)
        state = [[keras.ops.convert_to_tensor(variable.value) for variable in group] for group in groups]
        pad = find_device().is_gpu or not on_tensorflow
        return predict_in_batches(lambda batch: self._forward(state, batch), x, pad).astype(np.float32)

    def evaluate_test_split(self) -> dict[str, float]:
        """Return the error in percent, and the cross-entropy."""
        test = self.batches.data.splits["test"]
        logits = self.predict_logits(test.x)
        loss = -select_true_class(log_softmax(logits, axis=1), test.y).mean()
        return {"test_error": 100 * float((logits.argmax(axis=1) != test.y).mean()), "test_loss": float(loss)}

    def assign_combination(self, members: Members, coefficients: Sequence[float] | None = None) -> list[np.ndarray]:
        return self._averager.assign_combination(members, self._statistics_batches, coefficients)

    @cached_property
    def _statistics_batches(self) -> list[Any]:
        batch_count = STATISTICS_EXAMPLE_COUNT // self.batches.batch_size + 1
        return [keras.ops.convert_to_tensor(x) for x, _ in islice(self.batches.iterate_epoch(0), batch_count)]


class TestErrorRecorder(keras.callbacks.Callback):
    """Adds the test error and loss to each epoch's logs. Nothing is selected by them."""

    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__()
        self.evaluator = evaluator

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update(self.evaluator.evaluate_test_split())


def write_logits(
    writer: RunWriter,
    members: Members,
    averages: dict[str, list[np.ndarray]],
    evaluator: Evaluator,
    train_evaluator: Evaluator,
) -> None:
    """Store each split's logits in hash order, and the serving weights, which are fitted on `holdout` only."""
    splits = evaluator.batches.data.splits
    networks = {name: [*members, *([] if name == "train" else averages.values())] for name in splits}
    total = sum(len(splits[name]) * len(networks[name]) for name in splits)
    fit_data = None
    with create_progress_bar(f"{writer.directory.name} logits", total) as bar:
        for name, split in splits.items():
            predictor, outputs = train_evaluator if name == "train" else evaluator, []
            x = split.x[split.order]
            for model_weights in networks[name]:
                predictor.model.set_weights(model_weights)
                outputs.append(predictor.predict_logits(x))
                bar.update(len(split))
            logits, labels = np.stack(outputs[: len(members)], axis=1), split.y[split.order]
            if not np.isfinite(logits).all():
                raise SnapensError(f"Training diverged: the {name} logits hold NaN or infinite values. Lower alpha0.")
            arrays = dict(zip(averages, outputs[len(members) :], strict=False))
            writer.write_split(name, {"labels": labels, "rows": split.rows[split.order], **arrays, "logits": logits})
            if name == "holdout":
                fit_data = (softmax(logits), labels)
    writer.write_ensembler(*fit_serving_weights(len(members), fit_data))


def compute_landscape(members: Members, evaluator: Evaluator) -> pd.DataFrame:
    """Evaluate the lines from each member to the last, and the plane through the last three.

    On a line, `u` runs from 0 at member `first` to 1 at the last. On the plane, the third-last, second-last and last
    members lie at (u, v) = (1, 0), (0, 1) and (0, 0).
    """
    count = len(members)
    points = [("line", first, u, 0.0) for first in range(count - 1) for u in LINE_COORDINATES]
    points += [("plane", count - 3, u, v) for u, v in product(PLANE_COORDINATES, repeat=2) if count >= 3]
    rows = []
    for shape, first, u, v in create_progress_bar("landscape", len(points), iterable=points):
        if shape == "line":
            evaluator.assign_combination([members[first], members[-1]], [1 - u, u])
        else:
            evaluator.assign_combination(members[-3:], [u, v, 1 - u - v])
        rows.append({"shape": shape, "first": first + 1, "u": u, "v": v, **evaluator.evaluate_test_split()})
    return pd.DataFrame(rows)
