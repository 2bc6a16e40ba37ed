"""One stretch of training, such as a call of `fit`, from its first record to its last."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

import keras

from keras_gd7.measure import step_rules
from keras_gd7.measure.layout import Weights
from keras_gd7.measure.meter import Before, Meter, describe
from keras_gd7.measure.probe import Moment
from keras_gd7.recording import subject
from keras_gd7.recording.announcer import Announcer
from keras_gd7.recording.course import CourseKeeper
from keras_gd7.recording.journal import journal_of
from keras_gd7.recording.log import Log
from keras_gd7.recording.pace import BudgetPace, FixedPace, Stopwatch
from tb_plugin.records import Intervention, Record

# Loss scaling may skip this many updates while it finds its scale.
_SKIPPED_UPDATES = 40
_IDLE = (
    "the optimizer's step count does not advance, so it is not the one that trains, and no rate or verdict is given. "
    "Pass the one that does as `optimizer=`, with its `variables=` and `loss_fn=`."
)
_ADVICE = (
    "Pass the training data and its sample weights as `data`; for a custom `train_step`, pass its objective as "
    "`loss_fn(model, x, y, sample_weight)`."
)


class Trainer(Protocol):
    """What a watch needs from the loop that it watches."""

    #: Whether the loop is known to minimize the measured objective, as long as the data is the same.
    trusted: bool
    #: Whether objective and data are known to be the same, or known to differ. If `None`, the losses are compared.
    matches: bool | None
    #: The batches that the loop will run in all, and in an epoch, if known.
    planned_batches: int | None
    steps_per_epoch: int | None

    def synchronize(self) -> None:
        """Makes the model's variables current."""

    def take_training_loss(self) -> float | None:
        """The mean loss since the last call."""

    def take_stretch(self) -> tuple[float, float]:
        """The total and count behind the mean loss since the last call."""

    def take_validation_loss(self) -> float | None: ...

    def first_loss(self) -> float | None:
        """The mean loss so far, asked for after the first call of the training function."""


class Watch:
    """Once built, nothing here raises: a failure becomes one warning and a record that says why."""

    def __init__(
        self,
        meter: Meter,
        optimizer: keras.Optimizer | None,
        trainer: Trainer,
        log: Log,
        announcer: Announcer,
        stopwatch: Stopwatch,
        pace: FixedPace | BudgetPace,
    ) -> None:
        self._meter, self._trainer, self._log = meter, trainer, log
        self._announcer, self._stopwatch, self._pace = announcer, stopwatch, pace
        self._program = meter.probe.program
        self._optimizer = step_rules.unwrap(optimizer)
        self._journal = journal_of(optimizer) if optimizer is not None else None
        self._reported = len(self._interventions)
        self._accumulation = getattr(self._optimizer, "gradient_accumulation_steps", None) or 1
        self._patience = self._accumulation * (1 if self._optimizer is optimizer else _SKIPPED_UPDATES)
        self._batches = 0
        self._wake = 1
        self._idle = optimizer is None
        self._mismatch: str | None = None
        self._loss_checked = False
        self._alarm_above = math.inf
        self._alarmed = False
        self._before: tuple[tuple[int, int], Before] | None = None
        self._held: tuple[tuple[int, int], Weights] | None = None
        self._first: Moment | None = None
        self._first_step = self._measured = self._due = self._step()
        self._committed = False
        self._course = CourseKeeper(self._first_step)
        meter.warn = announcer.warn

    @property
    def _interventions(self) -> Sequence[Intervention]:
        return self._journal.interventions if self._journal else ()

    def _step(self) -> int:
        if self._idle or self._journal is None:
            return (self._first_step if self._batches else self._log.run.offset) + self._batches
        return step_rules.updates(self._optimizer) + self._journal.undone_updates + self._log.run.offset

    def begin(self) -> None:
        """The first record is measured now, and kept back until the first update has confirmed its premises."""
        with self._ours():
            self._first = self._measure(self._first_step, self._read(), self._diagnostic_gauges())
            if self._first is not None and math.isfinite(self._first.loss):
                self._alarm_above = 10 * abs(self._first.loss) + 1
            self._plan(self._first_step)
            if self._first is not None:
                self._before = self._key(self._first_step), Before(self._first.weights, self._first.gradient)

    def advance(self, batches: int, loss: float | None = None) -> None:
        """After `batches` more batches. Between measurements this reads only the loss and rate, ever more rarely."""
        self._batches += batches
        alarm = loss is not None and not loss <= self._alarm_above and not self._program.devices.several_workers
        urgent = (alarm and not self._alarmed) or len(self._interventions) > self._reported + 20
        self._alarmed = alarm if loss is not None else self._alarmed
        if self._batches >= self._course.due:
            with self._ours():
                self._end_stretch()
        if self._batches >= self._wake or urgent:
            with self._ours():
                self._act(urgent, batches)

    def _end_stretch(self) -> None:
        self._trainer.synchronize()
        rate = math.nan if self._idle else step_rules.learning_rate(self._optimizer)
        self._course.add(self._batches, self._step(), *self._trainer.take_stretch(), rate)

    def _act(self, urgent: bool, batches: int) -> None:
        self._wake = self._batches + 1
        self._trainer.synchronize()
        self._check_loss(batches)
        urgent = urgent and not self._mismatch
        if not self._settle_first(final=False):
            return
        step, planned = self._step(), self._trainer.planned_batches or math.inf
        if self._batches == planned:
            return
        if step > self._measured and (urgent or (self._committed and step >= self._due)):
            self._record(step, self._read(), self._pace.gauges(self._meter.gauges, self._meter.seconds))
        if step >= self._due or urgent:
            self._plan(step)
        # The realised rate needs the weights from one update before a record.
        near_end = planned - self._batches <= self._accumulation
        if (self._committed and step == self._due - 1) or near_end:
            if self._before is None or self._before[0] != self._key(step):
                self._before = self._key(step), Before(self._read())
        else:
            self._before = None
        wait = (self._due - 2 - step) * self._accumulation + 1
        self._wake = self._batches + int(max(1, min(wait, planned - self._accumulation - self._batches)))

    def _plan(self, step: int) -> None:
        remaining = ((self._trainer.planned_batches or math.inf) - self._batches) / self._accumulation
        plan = self._pace.plan(step, self._measured, remaining, self._meter.seconds)
        due, committed = self._program.devices.chiefs(plan)
        self._due, self._committed = int(due), bool(committed)

    def hold(self) -> None:
        """Keeps the weights as trained, because a callback or a moving average may replace them before `finish`."""
        key = self._batches, len(self._interventions)
        if self._held is None or self._held[0] != key:
            with self._ours():
                self._trainer.synchronize()
                self._held = key, self._read()

    def release(self) -> None:
        self._held = None

    def finish(self) -> None:
        self.hold()
        with self._ours():
            self._settle_first(final=True)
            step = self._step()
            news = len(self._interventions) > self._reported
            if self._held is not None and (step > self._measured or news):
                spectrum = ["spectrum"] if self._pace.affords_last_spectrum(self._meter.seconds) else []
                self._record(step, self._held[1], [*self._diagnostic_gauges(), *spectrum], final=True)
        self._held = self._before = None
        self._log.close()

    def _diagnostic_gauges(self) -> list[str]:
        return [name for name in self._meter.gauges if name != "spectrum"]

    def _check_loss(self, batches: int) -> None:
        """The first batch is trained on at the first record's weights, so the two losses must agree."""
        if self._loss_checked or self._first is None:
            return
        self._loss_checked = True
        first, reported = self._first, self._trainer.first_loss()
        if self._trainer.matches is not None:
            if not self._trainer.matches:
                self._mismatch = f"`fit` has sample weights and `data` has none, so no curvature is given. {_ADVICE}"
        elif reported is None:
            if not self._trainer.trusted:
                self._mismatch = f"training reports no `loss`, so what it minimizes is not known. {_ADVICE}"
        elif (batches == 1 or not self._trainer.trusted) and not self._explains(first, reported, batches):
            self._mismatch = (
                f"training reports a loss of {reported:.4g} where the measured objective has {first.loss:.4g}, so "
                f"they differ, and no curvature or verdict is given. {_ADVICE}"
            )
        if self._mismatch:
            self._announcer.warn("mismatch", self._mismatch)

    def _explains(self, first: Moment, reported: float, batches: int) -> bool:
        if batches > 1:
            # The report is a mean over several updates, so it may lie anywhere between the two ends.
            low, high = sorted([first.loss, self._meter.probe.objective.loss_and_gradient(self._read())[0]])
            return subject.explains(self._meter, first.weights, min(max(reported, low), high), reported)
        return subject.explains(self._meter, first.weights, first.loss, reported)

    def _settle_first(self, final: bool) -> bool:
        """Files the first record once it is clear whether the optimizer advances."""
        stuck = not self._idle and self._step() == self._first_step
        if stuck and self._batches >= self._patience:
            self._idle = True
            self._announcer.warn("idle", _IDLE)
        elif stuck and not final:
            return False
        first, self._first = self._first, None
        known = self._log.records[-1] if self._log.records else None
        repeats = (
            first and known and (known.step, known.phase, known.loss) == (first.step, self._log.run.phase, first.loss)
        )
        if first is not None and not repeats:
            self._file(first, with_losses=False)
        return True

    def _key(self, step: int) -> tuple[int, int]:
        """Weights at the same step differ if a guard rolled back in between."""
        return step, self._journal.undone_updates if self._journal else 0

    def _read(self) -> Weights:
        return self._meter.probe.layout.read()

    def _record(self, step: int, weights: Weights, gauges: Sequence[str], final: bool = False) -> None:
        self._measured = step
        moment = self._measure(step, weights, [] if self._mismatch else gauges)
        self._before = None
        if moment is not None:
            self._before = self._key(step), Before(weights, moment.gradient)
            self._file(moment, final=final)

    def _measure(self, step: int, weights: Weights, gauges: Sequence[str]) -> Moment | None:
        before = self._before[1] if self._before and self._before[0] == self._key(step - 1) else None
        try:
            return self._meter.measure(step, weights, None if self._idle else self._optimizer, before, gauges)
        except Exception as error:
            why = f"the measurement at step {step} failed, and training goes on. {describe(error)}"
            self._announcer.warn("measurement", why)
            context = self._context(with_losses=self._batches > 0)
            self._log.add(Record(step, time.time(), notes={"record": _sentence(why)}, **context), judged=False)
            return None

    def _file(self, moment: Moment, with_losses: bool = True, final: bool = False) -> None:
        if self._mismatch:
            subject.withhold_objective(moment, _sentence(self._mismatch))
        elif not math.isfinite(moment.loss):
            self._announcer.warn("not finite", f"the loss is {moment.loss} at step {moment.step}. Training goes on.")
        if self._idle:
            subject.withhold_rates(moment, _sentence(_IDLE))
        record = subject.to_record(moment, self._program.model, final=final, **self._context(with_losses))
        self._log.add(record, judged=not (self._mismatch or self._idle))

    def _context(self, with_losses: bool) -> dict:
        planned, offset = self._trainer.planned_batches, self._log.run.offset
        context = {
            "phase": self._log.run.phase,
            "cost": self._stopwatch.spent / (self._stopwatch.spent + self._stopwatch.training),
            "setup": subject.describe_setup(
                self._meter,
                None if self._idle else self._optimizer,
                planned_steps=planned and self._first_step + planned // self._accumulation,
                steps_per_epoch=self._trainer.steps_per_epoch,
            ),
        }
        if with_losses:
            news, self._reported = self._interventions[self._reported :], len(self._interventions)
            context.update(
                training_loss=self._trainer.take_training_loss(),
                course=self._course.course(),
                validation_loss=self._trainer.take_validation_loss(),
                interventions=tuple(_shifted(intervention, offset) for intervention in news),
            )
        return context

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        with self._stopwatch:
            try:
                yield
            except Exception as error:
                self._announcer.warn("monitor", f"monitoring failed, and training goes on. {describe(error)}")


def _shifted(intervention: Intervention, offset: int) -> Intervention:
    restored = None if intervention.restored_step is None else intervention.restored_step + offset
    return dataclasses.replace(intervention, step=intervention.step + offset, restored_step=restored)


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
