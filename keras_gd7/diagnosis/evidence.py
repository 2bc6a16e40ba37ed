"""What the rules know: a few records of the history, and the symptoms that several rules share."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from functools import cached_property

from tb_plugin.records import Course, DataFacts, Finding, Record, Signal

# Gauges take turns, so a value may be this many records old.
_WINDOW = 32
# Fewer updates than this say little about a run, and a plateau at the start often ends by itself.
_FEWEST_STEPS = 30
_AMPLE_STEPS = 2000


class Evidence:
    """Attributes:
    now: The record being judged.
    start: The first record of this call of `fit`.
    gauged: The latest record with the layers' signal.
    sampled: The latest record with the mini-batch gauges.
    """

    def __init__(self, history: Sequence[Record]) -> None:
        self.now = now = history[-1]
        self.course = now.course or Course(now.step)
        self.steps = now.step - self.course.first_step
        first = bisect.bisect_right(history, self.course.first_step, key=lambda record: record.step) - 1
        self.start = history[max(first, 0)]
        self.recent = history[max(first, len(history) - _WINDOW, 0) :]
        self.previous = history[-2].findings if len(history) > 1 else ()
        self.gauged = self._latest(lambda record: record.signal is not None) or self.start
        self.sampled = self._latest(lambda record: (record.noise_loss, record.batch_sharpness) != (None, None)) or now
        self.data = self.gauged.data or DataFacts()
        self.signal = self.gauged.signal or Signal()
        self._origin = history[0]

    def _latest(self, has: Callable[[Record], bool]) -> Record | None:
        return next(filter(has, reversed(self.recent)), None)

    def finding(self, code: str, severity: str, layer: str | None, message: str, advice: str) -> Finding:
        return Finding(code, severity, self.now.step, layer, message, advice)

    @cached_property
    def chance(self) -> float | None:
        """The loss of a model that has learnt nothing. Where the loss is not a common one, the loss at step 0."""
        origin = self._origin
        if self.data.chance_loss or origin.step or origin.phase != self.now.phase:
            return self.data.chance_loss
        return origin.loss if origin.loss is not None and 0 < origin.loss < math.inf else None

    def level_of(self, loss: float | None) -> float:
        """A loss, less its penalties, as a share of `chance`. NaN, which fails every comparison, if unknown."""
        if loss is None or self.chance is None:
            return math.nan
        return (loss - (self.signal.penalty if self.data.chance_loss else 0.0)) / self.chance

    @cached_property
    def level(self) -> float:
        return self.level_of(self.now.loss)

    @cached_property
    def lost(self) -> bool:
        return self.now.loss is not None and not math.isfinite(self.now.loss)

    @cached_property
    def blown_up(self) -> bool:
        """The loss is far above where it began and stays there. One spike is no failure."""
        if self.lost or self.now.loss is None or self.start.loss is None:
            return self.lost
        ceiling = 10 * max(abs(self.start.loss), self.chance or 1.0)
        tail = self.course.losses[-3:]
        held = self.steps >= _FEWEST_STEPS and len(tail) == 3 and all(not loss <= ceiling for loss in tail)
        return self.now.loss > ceiling and (held or self.now.final or self.now.loss > 1e4 * ceiling)

    @cached_property
    def mature(self) -> bool:
        """Whether enough of the run has passed to call it slow or stuck."""
        planned = self.now.setup.planned_steps
        halfway = planned is not None and 2 * self.steps >= planned - self.course.first_step
        enough = self.now.final or (halfway and self.steps >= 10 * _FEWEST_STEPS) or self.steps >= _AMPLE_STEPS
        return enough and self.steps >= _FEWEST_STEPS

    def poor(self, level: float) -> bool:
        """Whether the run has had its chance, and its loss has not fallen below this share of `chance`."""
        return (self.blown_up and self.steps > 0) or (self.mature and self.level > level)

    @cached_property
    def halves(self) -> tuple[float, float] | None:
        """The mean training loss over the third and the fourth quarter of the run."""
        losses = self.course.losses
        quarter = len(losses) // 4
        if quarter < 2 or not all(map(math.isfinite, losses[-2 * quarter :])):
            return None
        return statistics.fmean(losses[-2 * quarter : -quarter]), statistics.fmean(losses[-quarter:])

    @cached_property
    def fall(self) -> float:
        """The share by which the loss fell from the third quarter to the fourth."""
        return 1 - self.halves[1] / self.halves[0] if self.halves and self.halves[0] > 0 else math.nan

    @cached_property
    def rate(self) -> float:
        return math.nan if self.now.learning_rate is None else self.now.learning_rate

    @cached_property
    def peak_rate(self) -> float:
        rates = (*self.course.rates, self.start.learning_rate, self.now.learning_rate)
        return max((rate for rate in rates if rate is not None and math.isfinite(rate)), default=math.nan)

    @cached_property
    def warming_up(self) -> bool:
        rates = self.course.rates
        return len(rates) > 2 and self.rate > 1.02 * rates[-3] and not self.now.final

    @cached_property
    def noise(self) -> float:
        """The loss that gradient noise keeps up, as a share of `chance`."""
        noise = self.sampled.noise_loss
        return math.nan if noise is None or self.chance is None else noise / self.chance


def reach(record: Record) -> float:
    """The step as a share of the largest that is stable: on the whole data, or along one batch's gradient."""
    setup, rate = record.setup, record.learning_rate
    if record.stability_ratio is None or rate is None:
        return math.nan
    if record.batch_sharpness is None or setup.batch_size == setup.rows:
        return record.stability_ratio
    heavy = setup.momentum_form in ("heavy_ball", "nesterov") and (setup.momentum or 0.0) < 1
    steady = rate / (1 - (setup.momentum or 0.0)) if heavy else rate
    return max(record.stability_ratio, steady * abs(record.batch_sharpness) / 2)


def rounded(value: float) -> str:
    """One significant digit, as a person would choose a rate."""
    return f"{float(f'{value:.0e}'):g}"
