"""A model bound to rows that judge its weights, and rows that trial steps train on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gd7.measure.batches import Batch, count_bytes, count_rows, take
from keras_gd7.measure.data import Source
from keras_gd7.measure.layout import Weights
from keras_gd7.measure.objective import Objective
from keras_gd7.measure.probe import Probe
from keras_gd7.measure.program import check_model
from keras_gd7.measure.sample import draw
from keras_gd7.measure.training import Training

_JUDGED_ROWS = 256
_MOST_JUDGED_BATCHES = 8
_FEWEST_HELD_OUT_ROWS = 64
_POOL_ROWS = 40_000
_POOL_BYTES = 2**27


class Task(Training):
    """Training whose learning rate is to be set, which takes exactly one optimizer."""

    def optimizer_of(self, model: keras.Model) -> keras.Optimizer:
        check_model(model, self.loss_fn)
        optimizer = self.optimizer or getattr(model, "optimizer", None)
        if optimizer is None:
            raise ValueError("The model has no optimizer. Compile it with one, or pass it as `optimizer`.")
        if hasattr(optimizer, "optimizers"):
            raise ValueError(
                f"{type(optimizer).__name__} has several learning rates. Pass one of its optimizers as `optimizer`, "
                "with the `variables` that it trains."
            )
        return optimizer


class Ground:
    """Nothing here writes to the model. Raises `ValueError` if the data does not fit it.

    Attributes:
        judge: The loss on a fixed sample. Trials do not train on it, unless the data has few rows or batches.
        lessons: One objective for each of a trial's `updates`, or fewer that it goes through again.
    """

    def __init__(
        self, model: keras.Model, task: Task, updates: int, accumulation: int, steps: int | None = None
    ) -> None:
        self.source = Source(task.data, class_weight=task.class_weight, validation_split=task.validation_split)
        first = next(iter(self.source))
        size = task.batch_size or count_rows(first)
        affordable = min(_POOL_ROWS, _POOL_BYTES * count_rows(first) // max(count_bytes(first), 1))
        rows = max(min((updates * accumulation + _MOST_JUDGED_BATCHES) * size, affordable), min(4 * size, _POOL_ROWS))
        sample = draw(self.source, task.batch_size, rows, task.seed, steps)
        pool = sample.probe
        # A short last batch would be a noisier step than training takes.
        pool = pool[:-1] if len(pool) > 1 and count_rows(pool[-1]) < count_rows(pool[0]) else pool
        judged = pool[: min(math.ceil(_JUDGED_ROWS / sample.batch_size), _MOST_JUDGED_BATCHES)]
        if len(pool) // 4 * sample.batch_size >= _FEWEST_HELD_OUT_ROWS:
            judged = judged[: len(pool) // 4]
            pool = pool[len(judged) :]
        self._probe = Probe(model, replace(sample, probe=judged, batches=[]), task.loss_fn, task.variables)
        self.program, self.layout, self.judge = self._probe.program, self._probe.layout, self._probe.objective
        self.devices = self.program.devices
        self.judged_batches = len(judged)
        starts = range(0, max(len(pool) - accumulation, 0) + 1, accumulation)
        self.lessons = [self._probe.objective_on(pool[start : start + accumulation]) for start in starts]
        self._mismatched = self._with_mismatched_targets(judged, task.seed)
        self.judge.retrying(lambda: self.judge.prepare(self.layout.read()))

    def _with_mismatched_targets(self, batches: Sequence[Batch], seed: int) -> Objective | None:
        if batches[0][1] is None or count_rows(batches[0]) < 2:
            return None
        rng = np.random.default_rng(seed)
        mixed = [(batch[0], *take(batch, rng.permutation(count_rows(batch)))[1:]) for batch in batches]
        return self._probe.objective_on(mixed)

    def loss(self, weights: Weights) -> float:
        return self.judge.retrying(lambda: self.judge.loss(weights))

    def skill(self, weights: Weights, loss: float) -> float:
        """How much the loss rises when rows get each other's targets: 0 if the model ignores its inputs.

        NaN where there are no targets to exchange.
        """
        if (mismatched := self._mismatched) is None:
            return math.nan
        return mismatched.retrying(lambda: mismatched.loss(weights)) - loss

    def moved(self, weights: Weights, direction: Any, length: float) -> Weights:
        return self.layout.moved(weights, direction * ops.convert_to_tensor(np.asarray(length, self.layout.dtype)))
