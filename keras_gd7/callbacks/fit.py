"""What a callback can learn about the `fit` that calls it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_gd7 import keras_internals
from keras_gd7.measure.batches import arrays_of
from keras_gd7.measure.data import Source

_METRIC_RESETS: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()


def fit_settings(model: keras.Model, data: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `batch_size`, `class_weight` and `validation_split` of the running `fit`, where `given` leaves them open."""
    fit = keras_internals.running_fit_arguments(model)
    known: dict[str, Any] = {}
    if fit.get("class_weight") and not given["class_weight"]:
        known["class_weight"] = fit["class_weight"]
    fit_rows, our_rows = _rows(fit.get("x")), _rows(data[0] if isinstance(data, tuple) and data else data)
    if fit.get("x") is data if fit_rows is None else our_rows is not None and fit.get("shuffle") in (False, "batch"):
        known["in_order"] = True
    if fit_rows is None:
        return known
    if given["batch_size"] is None:
        known["batch_size"] = fit["batch_size"] or math.ceil(fit_rows / (fit["steps_per_epoch"] or fit_rows / 32))
    split = fit["validation_split"]
    if split and not given["validation_split"] and our_rows and math.floor(our_rows * (1.0 - split)) == fit_rows:
        known["validation_split"] = split
    return known


def _rows(x: Any) -> int | None:
    if isinstance(x, list) and x and np.isscalar(keras.tree.flatten(x[0])[0]):
        return len(x)
    shape = getattr(keras.tree.flatten(x)[0], "shape", None) if x is not None else None
    return int(shape[0]) if shape is not None and len(shape) else None


def trains_on(model: keras.Model, data: Any) -> bool | None:
    """Whether the running `fit` trains on `data`: `False` if only it has sample weights, `None` if that is unclear."""
    fit = keras_internals.running_fit_arguments(model)
    if _rows(fit.get("x")) is None:
        return True if fit.get("x") is data else None
    parts = (*(data if isinstance(data, tuple) else (data,)), None, None)[:3]
    if fit["sample_weight"] is not None and parts[2] is None and _rows(parts[0]) is not None:
        return False
    theirs = fit["x"], fit["y"], fit["sample_weight"]
    if all(ours is other for ours, other in zip(parts, theirs, strict=True)):
        return True
    # `validation_split` leaves `fit` with slices of what it was given.
    if not fit["validation_split"] or _rows(parts[0]) is None:
        return None
    heads = [arrays_of(Source(rows).take(slice(min(32, _rows(fit["x"]) or 0)))) for rows in (parts, theirs)]
    return (len(heads[0]) == len(heads[1]) and all(map(np.array_equal, *heads))) or None


def has_stock_train_step(model: keras.Model) -> bool:
    methods = [getattr(model, name) for name in ("train_step", "compute_loss_and_updates") if hasattr(model, name)]
    return all(getattr(method, "__module__", "").startswith("keras.src.backend.") for method in methods)


def metric_resets(model: keras.Model) -> int:
    return _METRIC_RESETS.get(model, 0)


def reset_metrics(model: keras.Model) -> None:
    """In the middle of an epoch, in a way that a `FitLoop` notices."""
    model.reset_metrics()
    _METRIC_RESETS[model] = metric_resets(model) + 1


class FitLoop:
    """The state of a running `fit`, as a `Watch` asks for it.

    Keras reports the loss as a running mean over the epoch. Its metric's total and count give the mean of any stretch.
    """

    def __init__(
        self, callback: keras.callbacks.Callback, first_epoch: int, trusted: bool, matches: bool | None
    ) -> None:
        self.trusted = trusted
        self.matches = matches
        self.validation_loss: float | None = None
        self._callback = callback
        self._epochs = (callback.params.get("epochs") or 0) - first_epoch
        self.steps_per_epoch: int | None = None
        self.planned_batches: int | None = None
        self.set_epoch_length(callback.params.get("steps"))
        self._logged: float | None = None
        self._logged_sums = np.zeros(2)
        self._carried = np.zeros(2)
        self._stretch = np.zeros(2)
        self._mark: np.ndarray | None = np.zeros(2)
        self._resets = metric_resets(callback.model)

    def set_epoch_length(self, batches: int | None) -> None:
        if batches and self.steps_per_epoch is None and self._epochs > 0:
            self.steps_per_epoch, self.planned_batches = int(batches), int(batches) * self._epochs

    def synchronize(self) -> None:
        self._callback.model  # noqa: B018

    def log(self, loss: float | None) -> None:
        if loss is not None:
            self._logged = loss
            self._logged_sums = self._logged_sums + (loss, 1)  # noqa: RUF005

    def begin_epoch(self) -> None:
        self._mark, self._logged_sums = np.zeros(2), np.zeros(2)
        self._resets = metric_resets(self._callback.model)

    def end_epoch(self) -> None:
        """Call before validation resets the metrics."""
        self._collect()
        self._mark = None

    def first_loss(self) -> float | None:
        total, count = self._sums()
        return float(total / count) if count else None

    def take_training_loss(self) -> float | None:
        self._collect()
        (total, count), self._carried = self._carried, np.zeros(2)
        return float(total / count) if count else None

    def take_stretch(self) -> tuple[float, float]:
        self._collect()
        (total, count), self._stretch = self._stretch, np.zeros(2)
        return float(total), float(count)

    def take_validation_loss(self) -> float | None:
        loss, self.validation_loss = self.validation_loss, None
        return loss

    def _collect(self) -> None:
        if self._mark is None:
            return
        sums = self._sums()
        # Someone reset the metrics; and after a NaN, the epoch's total says nothing about later batches.
        known, self._resets = self._resets, metric_resets(self._callback.model)
        mark = self._mark if sums[1] >= self._mark[1] and known == self._resets else np.zeros(2)
        if math.isfinite(mark[0]) and sums[1] > mark[1]:
            self._carried = self._carried + sums - mark
            self._stretch = self._stretch + sums - mark
        self._mark = sums

    def _sums(self) -> np.ndarray:
        """The total and count behind the reported loss, in this epoch."""
        metrics = [metric for metric in self._callback.model.metrics if type(metric) is keras.metrics.Mean]
        for metric in sorted(metrics, key=lambda metric: metric.name != "loss"):
            total, count = float(metric.total.numpy()), float(metric.count.numpy())
            reported = self._logged is not None and count and math.isclose(total / count, self._logged, rel_tol=1e-5)
            if count and (metric.name == "loss" or reported):
                return np.array([total, count])
        # A custom `train_step` may report each batch's own loss.
        return self._logged_sums
