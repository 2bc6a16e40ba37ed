"""Keras's hooks, and a hand-written loop's calls, mapped onto a pilot."""

from __future__ import annotations

import copy
import dataclasses
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_gd7 import arguments, keras_internals
from keras_gd7.callbacks.fit import fit_settings, has_stock_train_step, reset_metrics
from keras_gd7.control.ground import Task
from keras_gd7.control.pilot import Pilot, Rig
from keras_gd7.control.throttle import refuse_fixed_schedule
from keras_gd7.measure.program import LossFunction
from tb_plugin.records import Intervention


class StabilityGuard(keras.callbacks.Callback):
    """Keeps a run from diverging or collapsing. It is the only part of keras-gd7 that changes training.

    It lowers a rate that short trial runs show to be clearly too high, and warms up to it as the curvature allows. If
    the run still fails, it restores the last good weights, optimizer state and batch-norm statistics, and goes on at a
    lower rate. Where a lower rate cannot help, it stops training on the last good weights and says why.

    Without `fit`, call `start` before the first update, `step` after each, and `close` at the end.

    Args:
        data: What you give `fit`: `x`, `(x, y)`, `(x, y, sample_weight)`, a `tf.data.Dataset` or a `PyDataset`.
        batch_size: The training batch size. By default that of `fit`, or of the dataset.
        loss_fn: `loss_fn(model, x, y, sample_weight)`, the objective of a custom `train_step` or loop.
        optimizer: The optimizer that trains, if it is not `model.optimizer`.
        variables: The variables which that optimizer trains.
        class_weight: As in `fit`, and by default `fit`'s own.
        validation_split: As in `fit`, and by default `fit`'s own.
        seed: Fixes the rows that are drawn from `data`.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        loss_fn: LossFunction | None = None,
        optimizer: keras.Optimizer | None = None,
        variables: Sequence[keras.Variable] | None = None,
        class_weight: Mapping[int, float] | None = None,
        validation_split: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._task = Task(data, batch_size, loss_fn, class_weight, validation_split, optimizer, variables, seed)
        self._forget()

    def _forget(self) -> None:
        self._rig: Rig | None = None
        self._rig_made_for: tuple[Any, ...] = ()
        self._pilot: Pilot | None = None
        self._running: Pilot | None = None

    def __deepcopy__(self, memo: dict) -> StabilityGuard:
        # KerasTuner copies callbacks for each trial. The data is shared, as a dataset cannot be copied.
        twin = copy.copy(self)
        twin._forget()
        return twin

    @property
    def interventions(self) -> list[Intervention]:
        """What the guard has done in the current run, oldest first. A new model or optimizer starts a new run."""
        return list(self._pilot.interventions) if self._pilot else []

    def start(self, model: keras.Model, steps: int | None = None) -> None:
        """Begins to guard a hand-written loop. `steps` is the number of `step` calls to come, if known."""
        steps = None if steps is None else arguments.count("steps", steps)
        self._prepare(model)
        self._begin(steps, trusted=True)

    def step(self) -> bool:
        """Call after each update, outside any compiled function. False means that the loop should stop."""
        if self._running is None:
            raise ValueError("The guard is not running. Call `guard.start(model)` before the first update.")
        self._running.advance(1, lambda: None)
        if self._running.stopped:
            self._running.pause(last=True)
        elif self._running.throttle.share < 1:
            self._running.throttle.follow()
        return not self._running.stopped

    def close(self) -> None:
        """Checks the last weights of a hand-written loop, and rolls them back if they have failed."""
        if self._running is not None:
            self._running.pause(last=True)
            self._running.end()
            self._running = None

    def _prepare(self, model: keras.Model, steps_per_epoch: int | None = None, **known: Any) -> None:
        """Draws the rows and traces the loss, or raises. `known` replaces arguments that the loop knows better."""
        self._running = None
        known = {name: value for name, value in known.items() if hasattr(self._task, name)}
        optimizer = self._task.optimizer_of(model)
        refuse_fixed_schedule(optimizer)

        def subjects() -> list[Any]:
            return [model, optimizer, keras_internals.compile_marker(model), *model.trainable_variables]

        if self._rig_made_for[:2] != (list(map(id, subjects())), known):
            self._rig = Rig(model, dataclasses.replace(self._task, **known), steps_per_epoch)
            # The objects are kept so that no other object can take their ids.
            self._rig_made_for = (list(map(id, subjects())), known, subjects())

    def _begin(self, planned_batches: int | None, trusted: bool) -> Pilot:
        assert self._rig is not None
        if self._pilot is None or not self._pilot.continues(self._rig):
            self._pilot = Pilot(self._rig, trusted)
        self._running = self._pilot
        self._pilot.begin(self._rig, planned_batches)
        return self._pilot

    def on_train_begin(self, logs: Any = None) -> None:
        self._thread, self._synchronous = threading.get_ident(), False
        self._batches_a_call = self.model.steps_per_execution
        self._set_between_batches = False
        self._trusted = self._task.loss_fn is not None or has_stock_train_step(self.model)
        self._prepare(
            self.model, self.params.get("steps"), **fit_settings(self.model, self._task.data, vars(self._task))
        )
        if not self._trusted:
            warnings.warn(
                "keras-gd7: the model has its own `train_step`, so the guard acts on NaN and infinity only. Pass the "
                "objective as `loss_fn(model, x, y, sample_weight)` to have it guard against more.",
                stacklevel=2,
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epochs_left = (self.params.get("epochs") or epoch + 1) - epoch
        self._calls = self._batches_begun = self._batches_counted = 0
        self._metrics_spoilt = False
        self._results_before_reset: dict[str, Any] = {}

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        steps = self.params.get("steps")
        # As late as possible, so that a checkpoint or rate that another callback sets is in place.
        pilot = self._running or self._begin(steps and steps * self._epochs_left, self._trusted)
        self._count(pilot, batch)
        if self._calls == 0 or (pilot.throttle.share < 1 and (self._calls == 1 or self._set_between_batches)):
            self._synchronize()
            changed = pilot.throttle.follow(new_epoch=self._calls == 0)
            self._set_between_batches |= changed and self._calls > 0
        if self._metrics_spoilt and not pilot.stopped:
            # The epoch's running means would stay NaN, or far too high.
            self._metrics_spoilt = False
            self._results_before_reset = self.model.get_metrics_result()
            reset_metrics(self.model)
        self._calls += 1
        self._batches_begun = min(batch + self._batches_a_call, steps or 2**62)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._results_before_reset = {}
        # Keras may call this on a pool thread while training goes on. The next synchronous hook then catches up.
        if self._running and threading.get_ident() == self._thread:
            self._synchronous = True
            self._count(self._running, self._batches_begun)
            if self._batches_begun == self.params.get("steps") or self._running.stopped:
                self._end_epoch()

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_epoch()
        # Data of unknown length may end right after a reset, and empty metrics read as a loss of 0.
        if logs and not self.params.get("steps"):
            logs.update(self._results_before_reset)

    def on_train_end(self, logs: Any = None) -> None:
        if self._running:
            self._synchronize()
            self._running.end()
            self._running = None

    def _synchronize(self) -> None:
        self.model  # noqa: B018

    def _count(self, pilot: Pilot, batches: int) -> None:
        if batches > self._batches_counted:
            new, self._batches_counted, known = batches - self._batches_counted, batches, len(pilot.interventions)
            pilot.advance(new, self._synchronize)
            self._metrics_spoilt |= len(pilot.interventions) > known
        if pilot.stopped:
            self.model.stop_training = True

    def _end_epoch(self) -> None:
        if pilot := self._running:
            # Data of unknown length begins one batch more than it has.
            self._count(pilot, self._batches_counted if self._synchronous else self._batches_begun)
            pilot.pause(last=self.model.stop_training or self._epochs_left == 1)
            self._count(pilot, 0)
