"""Keras's hooks, mapped onto a recording."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_gd7.callbacks.fit import FitLoop, fit_settings, has_stock_train_step, trains_on
from keras_gd7.measure.program import LossFunction
from keras_gd7.recording.options import Options
from keras_gd7.recording.recording import Recording
from keras_gd7.recording.watch import Watch


class ConvergenceMonitor(Recording, keras.callbacks.Callback):
    """Measures curvature and step sizes during `fit`, diagnoses the run, and writes it all for TensorBoard.

    It does not change training. Bad arguments raise before the first step; after that it only ever warns.

    Args:
        log_dir: A path, or a URL that TensorBoard can write to.
        data: What you give `fit`: `x`, `(x, y)`, `(x, y, sample_weight)`, a `tf.data.Dataset` or a `PyDataset`.
        every: Measures every this many updates, in place of keeping to `budget`.
        budget: The share of the wall time to spend on measuring.
        probe_size: The rows of the fixed random sample that is measured: by default about 256, or two batches.
        batch_size: The training batch size. By default that of `fit`, or of the dataset.
        loss_fn: `loss_fn(model, x, y, sample_weight)`, the objective of a custom `train_step`.
        optimizer: The optimizer that a custom `train_step` uses, if it is not `model.optimizer`.
        variables: The variables which that optimizer trains.
        class_weight: As in `fit`, and by default `fit`'s own.
        validation_split: As in `fit`, and by default `fit`'s own.
        seed: Fixes the probe and the solvers' random vectors.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike,
        data: Any,
        every: int | None = None,
        budget: float = 0.05,
        probe_size: int | None = None,
        batch_size: int | None = None,
        loss_fn: LossFunction | None = None,
        *,
        optimizer: keras.Optimizer | None = None,
        variables: Sequence[keras.Variable] | None = None,
        class_weight: Mapping[int, float] | None = None,
        validation_split: float = 0.0,
        seed: int = 0,
    ) -> None:
        keras.callbacks.Callback.__init__(self)
        options = Options(
            *(data, batch_size, loss_fn, class_weight, validation_split, optimizer, variables, seed),
            *(log_dir, every, budget, probe_size),
        )
        Recording.__init__(self, options)
        self._running: tuple[Watch, FitLoop] | None = None
        self._thread = 0
        self._synchronous = False
        self._epoch = 0
        self._batches_begun = self._batches_counted = 0
        self._batches_a_call = 1

    def __deepcopy__(self, memo: dict) -> ConvergenceMonitor:
        # KerasTuner copies callbacks for each trial. The data is shared, as a dataset cannot be copied.
        twin = copy.copy(self)
        twin._running = None
        Recording.__init__(twin, self._options)
        return twin

    def on_train_begin(self, logs: Any = None) -> None:
        # The data is read now, before training's own threads start on it.
        self._running, self._thread, self._epoch = None, threading.get_ident(), 0
        self._synchronous = False
        self._batches_a_call = self.model.steps_per_execution
        known = fit_settings(self.model, self._options.data, vars(self._options))
        self._prepare(self.model, self.params.get("steps"), **known)

    def _begin(self) -> tuple[Watch, FitLoop]:
        """As late as possible, so that a checkpoint or rate that another callback sets is in place."""
        if self._running is None:
            given, stock = self._options.loss_fn is not None, has_stock_train_step(self.model)
            matches = trains_on(self.model, self._options.data) if stock and not given else None
            if matches and self._options.class_weight:
                matches = None
            loop = FitLoop(self, self._epoch, given or stock, matches)
            self._running = self._start(self.model, loop, resumed=self._epoch > 0), loop
        return self._running

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        self._batches_begun = self._batches_counted = 0
        if self._running:
            self._running[0].release()
            self._running[1].begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin()
        self._count(batch, None)
        self._batches_begun = min(batch + self._batches_a_call, self.params.get("steps") or 2**62)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        _, loop = self._begin()
        loss = _number((logs or {}).get("loss"))
        loop.log(loss)
        # Keras may call this on a pool thread while training goes on. The next synchronous hook then catches up.
        if threading.get_ident() == self._thread:
            self._synchronous = True
            self._count(self._batches_begun, loss)
            if self._batches_begun == self.params.get("steps"):
                self._end_epoch()

    def _count(self, batches: int, loss: float | None) -> None:
        if batches > self._batches_counted:
            new, self._batches_counted = batches - self._batches_counted, batches
            self._begin()[0].advance(new, loss)

    def _end_epoch(self) -> None:
        if self._running:
            watch, loop = self._running
            # Data of unknown length begins one batch more than it has.
            batches = self._batches_counted if self._synchronous else self._batches_begun
            if not self.model.stop_training:
                loop.set_epoch_length(batches)
            self._count(batches, None)
            watch.hold()
            loop.end_epoch()

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_epoch()
        if self._running and (loss := _number((logs or {}).get("val_loss"))) is not None:
            self._running[1].validation_loss = loss

    def on_train_end(self, logs: Any = None) -> None:
        self._begin()[0].finish()
        self._running = None
        if self.params.get("verbose"):
            self._summarize()


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None
