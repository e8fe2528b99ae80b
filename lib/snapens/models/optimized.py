"""Clones of a network for training: the same weights in the same order, in faster layers."""

from typing import Any

from snapens.backend import find_device, keras, on_tensorflow
from snapens.models import winograd
from snapens.models.storage import assign_weights


class FusedBatchNormalization(keras.layers.BatchNormalization):
    """One TensorFlow kernel in place of Keras's many small operations."""

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        import tensorflow as tf

        is_training = bool(training and self.trainable)
        stored = (None, None) if is_training else (self.moving_mean.value, self.moving_variance.value)
        scale = self.gamma.value if self.scale else tf.ones(self.beta.shape)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs, scale, self.beta.value, *stored, epsilon=self.epsilon, is_training=is_training
        )
        if is_training:
            count = tf.cast(tf.size(inputs) // inputs.shape[-1], tf.float32)
            variance *= (count - 1) / count  # the kernel returns the unbiased variance, and Keras keeps the biased
            self.moving_mean.assign(self.momentum * self.moving_mean + (1 - self.momentum) * mean)
            self.moving_variance.assign(self.momentum * self.moving_variance + (1 - self.momentum) * variance)
        return outputs


class SubsamplingConv2D(keras.layers.Conv2D):
    """A strided 1x1 convolution that drops the skipped pixels first: oneDNN's own gradient is slow on small images."""

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        return keras.ops.conv(inputs[:, :: self.strides[0], :: self.strides[1]], kernel)


def _is_fusable(layer: keras.layers.BatchNormalization) -> bool:
    return len(layer.input.shape) == 4 and layer.axis in (-1, 3) and layer.center


def clone_optimized_model(model: keras.Model, precision: str = "float32") -> keras.Model:
    """On a GPU, XLA and cuDNN fuse and choose kernels themselves, so only the precision changes there."""
    swap = on_tensorflow and not find_device().is_gpu

    def clone_layer(layer: keras.layers.Layer) -> keras.layers.Layer:
        layer_type, config = type(layer), layer.get_config()
        if precision == "bfloat16" and layer is not model.layers[-1] and layer_type is not keras.layers.Rescaling:
            config["dtype"] = "mixed_bfloat16"
        if swap and layer_type is keras.layers.BatchNormalization and _is_fusable(layer):
            layer_type = FusedBatchNormalization
        if swap and layer_type is keras.layers.Conv2D and precision == "float32" and winograd.is_faster(layer):
            layer_type = winograd.WinogradConv2D
        if (
            swap
            and layer_type is keras.layers.Conv2D
            and layer.kernel_size == (1, 1) != layer.strides
            and (layer.input.shape[1] or 0) < 8
        ):
            layer_type = SubsamplingConv2D
        return layer_type.from_config(config)

    optimized_model = keras.models.clone_model(model, clone_function=clone_layer)
    assign_weights(optimized_model, dict(enumerate(model.get_weights())))
    return optimized_model
