"""State that a layer saves and trains with, but keeps out of `weights` so that `set_weights` from stock fits."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np


class WithBookkeeping(keras.layers.Layer):
    """One extra variable. It is in `variables`, which is what JAX threads through a step and what files hold."""

    _books: Any = None

    def _add_books(self, shape: tuple[int, ...], dtype: str) -> None:
        self._books = self.add_weight(
            name="bookkeeping", shape=shape, dtype=dtype, initializer="zeros", trainable=False, autocast=False
        )

    @property
    def weights(self) -> list[Any]:
        return [weight for weight in super().weights if weight is not self._books]

    def load_own_variables(self, store: Any) -> None:
        saved = {key: store[key] for key in store.keys()}  # noqa: SIM118  (Keras's store is not iterable)
        if self._books is not None and len(saved) == len(self.weights):  # The stock layer wrote the file.
            saved[str(len(saved))] = np.zeros(self._books.shape, self._books.dtype)
        super().load_own_variables(saved)
