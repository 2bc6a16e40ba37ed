"""The only package that imports TensorFlow or JAX."""

from __future__ import annotations

import importlib
from typing import Any

import keras


def current() -> Any:
    """The module, `tensorflow` or `jax`, that differentiates and compiles for the active Keras backend."""
    name = keras.backend.backend()
    if name not in ("tensorflow", "jax"):
        raise NotImplementedError(
            f"keras-gd7 measures curvature on the tensorflow and jax backends only, and Keras is using {name}. "
            "Set KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax before importing Keras."
        )
    return importlib.import_module(f"keras_gd7.backend.{name}")
