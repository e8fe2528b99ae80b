"""Every use of private Keras API. pyproject.toml bounds Keras to the versions that these are tested on."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from snapens.backend import keras, on_tensorflow


def list_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return `model` and all nested layers."""
    return model._flatten_layers()


def unwrap_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the optimizer inside a LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def get_learning_rate_source(optimizer: keras.Optimizer) -> Any:
    """Return the variable or the schedule. The public `learning_rate` property evaluates a schedule."""
    return unwrap_optimizer(optimizer)._learning_rate


def get_schedule_counter(optimizer: keras.Optimizer) -> int:
    """Return the step that a schedule receives: the batches so far, without those skipped by loss scaling."""
    return int(unwrap_optimizer(optimizer)._iterations.numpy())


def get_momentum(optimizer: keras.optimizers.SGD, variable: keras.Variable) -> keras.Variable:
    return optimizer.momentums[optimizer._get_variable_index(variable)]


def get_final_weights(model: keras.Model) -> list[keras.Variable]:
    """Return `model.weights` as `fit` would leave them: with use_ema=True, the moving averages replace them."""
    optimizer = unwrap_optimizer(model.optimizer)
    if not optimizer.use_ema:
        return model.weights
    averages = dict(zip(map(id, model.trainable_variables), optimizer._model_variables_moving_average, strict=True))
    return [weight if averages.get(id(weight)) is None else averages[id(weight)] for weight in model.weights]


def set_initial_epoch(model: keras.Model, epoch: int | None) -> None:
    """Make the running `fit` start at `epoch`, as BackupAndRestore does. None restores the default."""
    model._initial_epoch = epoch


def make_learning_rate_setter(model: keras.Model) -> Callable[[np.float32], None]:
    """Return a function that sets the learning rate for the next step of a running `fit`.

    On JAX the variables are detached during an epoch, and reattaching them costs more than a small step. The value
    therefore enters the state on its way into `train_function`. Without a pending value, the wrapper does nothing.
    """
    variable = get_learning_rate_source(model.optimizer)
    if on_tensorflow:
        import tensorflow as tf

        if variable.dtype != "float32" or isinstance(variable.value, tf.distribute.DistributedValues):
            return lambda value: variable.value.assign(float(value))
        handle = variable.value.handle  # the raw operation takes a fifth of the time of `assign`
        return lambda value: tf.raw_ops.AssignVariableOp(resource=handle, value=float(value))
    pending: list[np.float32] = []
    model.make_train_function()
    train_function = getattr(model.train_function, "without_setter", model.train_function)

    def run_step(state: Any, iterator: Any) -> Any:
        if pending:
            state[2][get_index()] = pending.pop()
        return train_function(state, iterator)

    @functools.cache
    def get_index() -> int:
        return [other is variable for other in model.optimizer.variables].index(True)

    def set_learning_rate(value: np.float32) -> None:
        pending[:] = [value]

    model.train_function = run_step
    model.train_function.without_setter = train_function
    return set_learning_rate


@contextmanager
def isolate_step_functions(model: keras.Model) -> Iterator[None]:
    """Trace new step functions within the block. TensorFlow cannot retrace one for arrays of another rank."""
    model.train_function = model.test_function = None
    try:
        yield
    finally:
        model.train_function = model.test_function = None


def is_graph(operation: Any) -> bool:
    """Whether `operation` is a Functional or Sequential model whose call only runs its graph of layers."""
    if type(operation).call is keras.Sequential.call:
        return operation._functional is not None
    return isinstance(operation, keras.Function) and type(operation).call.__qualname__ == "Functional.call"


def get_symbolic_inputs(model: keras.Model) -> Any:
    """Return the input tensors of a model for which `is_graph` holds, nested as the model takes them."""
    return getattr(model, "_functional", model)._inputs_struct


def replay_graph(model: keras.Model, inputs: Any, call_operation: Callable[..., Any]) -> Any:
    """Run the graph of `model` on `inputs`, with `call_operation(operation, *args, **kwargs)` at each node."""
    outputs = getattr(model, "_functional", model)._run_through_graph(inputs, call_fn=call_operation)
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


@contextmanager
def detach_optimizer(model: keras.Model) -> Iterator[None]:
    """Make `model.save` omit the optimizer's state and the compile config, for which it has no option."""
    attributes = {name: vars(model)[name] for name in ("optimizer", "compiled") if name in vars(model)}
    vars(model).update(optimizer=None, compiled=False)
    try:
        yield
    finally:
        vars(model).update(attributes)
