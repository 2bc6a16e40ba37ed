"""What a `Recorder` and a `ConvergenceMonitor` have in common: their results, and how a watch is set up."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras

from keras_gd7 import keras_internals
from keras_gd7.measure import step_rules
from keras_gd7.measure.data import Source
from keras_gd7.measure.inspection import Inspection
from keras_gd7.measure.meter import Meter
from keras_gd7.measure.probe import Probe
from keras_gd7.measure.program import check_model
from keras_gd7.measure.sample import draw
from keras_gd7.recording.announcer import Announcer
from keras_gd7.recording.journal import journal_of
from keras_gd7.recording.log import Log
from keras_gd7.recording.options import Options
from keras_gd7.recording.pace import BudgetPace, FixedPace, Stopwatch
from keras_gd7.recording.runs import run_for
from keras_gd7.recording.watch import Trainer, Watch
from tb_plugin.records import Finding, Record

# The relative residual at which a solve stops. The chance of settling on a close runner-up is proportional to it.
_TOLERANCE = 0.002
# For the stability ratio of a sampled probe on a budget, whose sampling error is larger still.
_ROUGH_TOLERANCE = 0.05


class Recording:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._announcer = Announcer()
        self._stopwatch = Stopwatch()
        self._log: Log | None = None
        self._meter: Meter | None = None
        self._meter_made_for: list[Any] = []

    @property
    def records(self) -> list[Record]:
        """What this object has recorded of the current run, oldest first."""
        return list(self._log.records) if self._log else []

    @property
    def verdict(self) -> str:
        """How optimization is going at the last record. It does not judge overfitting."""
        return self._log.records[-1].verdict if self._log and self._log.records else "unknown"

    @property
    def findings(self) -> list[Finding]:
        """The findings that are still open."""
        return list(self._log.records[-1].findings) if self._log and self._log.records else []

    @property
    def log_dir(self) -> str:
        """The current run's folder: the `log_dir` given, or a numbered run inside it."""
        return self._log.run.log_dir if self._log else self._options.log_dir

    def report(self) -> Any:
        """The dashboard for this run, which a notebook shows inline."""
        from tb_plugin.page import NotebookReport

        return NotebookReport({self.log_dir: self._log.run.history if self._log else []})

    def _optimizer_of(self, model: keras.Model) -> keras.Optimizer | None:
        return self._options.optimizer or getattr(model, "optimizer", None)

    def _prepare(self, model: keras.Model, steps: int | None = None, **known: Any) -> None:
        """Draws the probe and traces the loss, or raises. `known` replaces options that the loop knows better."""
        self._stopwatch = Stopwatch()
        options = dataclasses.replace(self._options, **known)
        check_model(model, options.loss_fn)
        objects = [model, keras_internals.compile_marker(model), *model.trainable_variables]
        made_for = [[id(thing) for thing in objects], known, steps]
        if self._meter is not None and made_for == self._meter_made_for[:-1]:
            return
        with self._stopwatch:
            source = Source(options.data, class_weight=options.class_weight, validation_split=options.validation_split)
            inspection = Inspection(options.data, options.in_order)
            sample = draw(source, options.batch_size, options.probe_size, options.seed, steps, inspection)
            probe = Probe(model, sample, options.loss_fn, options.variables)
            try:
                probe.objective.retrying(lambda: probe.objective.prepare(probe.layout.read()))
            except MemoryError as error:
                self._announcer.warn("measurement", f"nothing can be measured, and training goes on: {error}.")
            exact = options.every or options.probe_size or sample.probe_rows == sample.rows
            self._meter = Meter(probe, options.seed, _TOLERANCE, None if exact else _ROUGH_TOLERANCE)
        # The objects are kept so that no other object can take their ids.
        objects = [model, keras_internals.compile_marker(model), *model.trainable_variables]
        self._meter_made_for = [[id(thing) for thing in objects], known, steps, objects]

    def _start(self, model: keras.Model, trainer: Trainer, resumed: bool = False) -> Watch:
        """Opens the run and takes the first record. `resumed` says that training does not start from its beginning."""
        assert self._meter is not None
        optimizer, every = self._optimizer_of(model), self._options.every
        with self._stopwatch:
            updates = 0
            if optimizer is not None:
                updates = step_rules.updates(step_rules.unwrap(optimizer)) + journal_of(optimizer).undone_updates
            resumed = resumed or updates > 0
            run = run_for(model, self._options.log_dir, updates, resumed)
            run.enter((keras_internals.compile_marker(model), optimizer), updates, resumed)
            is_chief = self._meter.probe.program.devices.is_chief
            if self._log is None or self._log.run is not run or self._log.records[-1:] != run.history[-1:]:
                self._announcer = Announcer() if self._log else self._announcer
                self._log = Log(run, self._announcer, writes=is_chief)
            self._announcer.silent = not is_chief
            self._log.open()
            # Only the chief can read the log, and every worker must count the same steps.
            run.offset = int(self._meter.probe.program.devices.chiefs([run.offset])[0])
            pace = FixedPace(every) if every else BudgetPace(self._options.budget, self._stopwatch)
            watch = Watch(self._meter, optimizer, trainer, self._log, self._announcer, self._stopwatch, pace)
        watch.begin()
        return watch

    def _summarize(self) -> None:
        if self._log and self._log.records:
            self._announcer.summary(self._log.records[-1], self.log_dir)
