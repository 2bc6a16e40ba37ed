"""Makes a layer's training step fast inside a plain TensorFlow graph, and keeps it differentiable to any order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

# Compiling takes about 0.4 s a shape. Below this many elements the saving a step does not repay it.
_WORTH_COMPILING = 2**18
_LARGEST_LIKELY_BATCH = 256


def with_gradient(forward: Callable[..., Any], backward: Callable[..., Any], inputs: tuple, settings: tuple) -> Any:
    """`forward(*inputs, *settings)`, which returns `(output, statistics)`. No gradient flows through the statistics.

    `backward(upstream, statistics, *inputs, *settings)` gives the gradients of the inputs. It is only a short cut
    for the first derivative: higher ones come from differentiating `forward`.
    """
    if keras.backend.backend() != "tensorflow" or tf.executing_eagerly() or _under_xla():
        return forward(*inputs, *settings)

    @tf.custom_gradient
    def call(*inputs: Any) -> Any:
        output, statistics = _run(forward, inputs, settings)

        @tf.custom_gradient
        def first(upstream: Any, *inputs: Any) -> Any:
            def second(*directions: Any) -> Any:
                with tf.GradientTape() as outer:
                    outer.watch([upstream, *inputs])
                    with tf.GradientTape() as inner:
                        inner.watch(inputs)
                        again, _ = forward(*inputs, *settings)
                    gradients = inner.gradient(again, list(inputs), upstream)
                # Inside a loop's body, a gradient that nothing uses has no direction.
                along = [tf.zeros_like(g) if d is None else d for g, d in zip(gradients, directions, strict=True)]
                return outer.gradient(gradients, [upstream, *inputs], along, unconnected_gradients="zero")

            return _run(backward, (upstream, statistics, *inputs), settings), second

        def gradient(upstream: Any, *_: Any) -> Any:
            return first(tf.ensure_shape(tf.convert_to_tensor(upstream), output.shape), *inputs)

        return (output, statistics), gradient

    return call(*inputs)


def outside_tracing() -> AbstractContextManager:
    """A scope in which operations run at once, even while a function is being traced."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.ensure_compile_time_eval()
    return tf.init_scope() if keras.backend.backend() == "tensorflow" else contextlib.nullcontext()


def _under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def _run(function: Callable[..., Any], tensors: tuple, settings: tuple) -> Any:
    """Runs `function`, compiled if its first tensor is large and can only take a few shapes."""
    tensors = tf.nest.map_structure(tf.stop_gradient, tensors)
    rows, row_size = tensors[0].shape[0], tensors[0].shape[1:].num_elements()

    def plain() -> Any:
        return function(*tensors, *settings)

    def compiled() -> Any:
        specs = tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), tensors)
        return _compile(function, specs, settings)(*tensors)

    # XLA compiles anew for each shape, so never for a length that varies. On a GPU it is Keras's choice to make.
    if not row_size or tf.config.get_visible_devices("GPU"):
        return plain()
    if row_size * (_LARGEST_LIKELY_BATCH if rows is None else rows) < _WORTH_COMPILING:
        return plain()
    if rows is not None:
        return compiled()
    # The batch size may vary at every step. Powers of two are the usual sizes, and there are few of them.
    rows = tf.shape(tensors[0])[0]
    power_of_two = tf.bitwise.bitwise_and(rows, rows - 1) == 0
    return tf.cond(power_of_two & (rows >= max(_WORTH_COMPILING // row_size, 1)), compiled, plain)


@functools.lru_cache(maxsize=256)
def _compile(function: Callable[..., Any], specs: tuple, settings: tuple) -> Any:
    """Cached, so that layers of one shape share one compilation."""
    compiled = tf.function(lambda *tensors: function(*tensors, *settings), jit_compile=True, autograph=False)
    return compiled.get_concrete_function(*specs)
