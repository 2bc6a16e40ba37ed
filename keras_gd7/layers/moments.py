"""Mean and variance of a stream of arrays, in one pass and in float64."""

from __future__ import annotations

from typing import Any

import numpy as np


class Moments:
    """Merges batches by Chan, Golub and LeVeque's update, around the first value seen.

    That origin makes the variance of a constant exactly 0. Arrays are `(values, features)`.
    """

    def __init__(self) -> None:
        self.count: Any = 0
        self._origin: Any = np.nan
        self._offset: Any = 0.0
        self._squares: Any = 0.0

    def add(self, values: np.ndarray, kept: np.ndarray | None = None) -> None:
        """Adds the `values` that `kept`, of the same shape, marks; all of them by default."""
        if not len(values):
            return
        where: Any = True if kept is None else kept
        count = len(values) if kept is None else kept.sum(0)
        first = values[0] if kept is None else values[kept.argmax(0), np.arange(values.shape[1])]
        self._origin = np.where(self.count == 0, first.astype(np.float64), self._origin)
        shifted = np.subtract(values, self._origin, out=np.zeros(values.shape), where=where)
        offset = shifted.sum(0) / np.maximum(count, 1)
        np.subtract(shifted, offset, out=shifted, where=where)
        gap, share = offset - self._offset, count / np.maximum(self.count + count, 1)
        self._squares = self._squares + np.einsum("ij,ij->j", shifted, shifted) + gap**2 * self.count * share
        self._offset = self._offset + gap * share
        self.count = self.count + count

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._offset

    @property
    def variance(self) -> np.ndarray:
        return self._squares / np.maximum(self.count, 1)


def by_feature(array: np.ndarray, feature_axes: tuple[int, ...]) -> np.ndarray:
    """`array` as `(values, features)`, where the features are the positions on `feature_axes`."""
    features = int(np.prod([array.shape[axis] for axis in feature_axes]))
    return np.moveaxis(array, feature_axes, range(-len(feature_axes), 0)).reshape(-1, features)
