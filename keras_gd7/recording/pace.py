"""When to measure, and which of the costlier gauges to include."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

# The part of the budget that is planned for. The rest absorbs misjudged costs.
_PLANNED = 0.85
# What the gauges may spend together, for each second of the measurement that every record has.
_GAUGE_SHARE = 0.3
# One-off costs, such as tracing, are paid back within this much training.
_PAYBACK_SECONDS = 110.0
# A shorter run cannot pay them back, and would be left with two records.
_SHORT_RUN_SECONDS = 60.0
_SPECTRUM_TURN = 10
# Sharpness is the chart that people look for, so where it costs this little it is in every record.
_TRIFLE_SECONDS = 0.04


class Stopwatch:
    """Divides the wall time into ours and the user's."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._began = clock()
        self._spent = 0.0
        self._entered: float | None = None

    def __enter__(self) -> None:
        self._entered = self._clock()

    def __exit__(self, *exception: object) -> None:
        self._spent, self._entered = self.spent, None

    @property
    def spent(self) -> float:
        return self._spent + (0.0 if self._entered is None else self._clock() - self._entered)

    @property
    def training(self) -> float:
        return self._clock() - self._began - self.spent


class FixedPace:
    """A record at each multiple of `every`, whatever it costs. Nothing depends on the clock."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._records = 0

    def plan(self, step: int, measured: int, remaining: float, seconds: Mapping[str, float]) -> tuple[int, bool]:
        """The next step at which to act, and whether to measure there or only to plan again."""
        return (step // self._every + 1) * self._every, True

    def gauges(self, names: Collection[str], seconds: Mapping[str, float]) -> list[str]:
        self._records += 1
        cheap = [name for name in names if name != "spectrum"]
        return [cheap[self._records % len(cheap)], *(["spectrum"] if self._records % _SPECTRUM_TURN == 0 else [])]

    def affords_last_spectrum(self, seconds: Mapping[str, float]) -> bool:
        return True


class BudgetPace:
    """Spreads `budget` of the wall time over the run, counting tracing and the last record too."""

    def __init__(self, budget: float, stopwatch: Stopwatch) -> None:
        self._share = _PLANNED * budget / (1 - _PLANNED * budget)
        self._stopwatch = stopwatch
        self._mark: tuple[int, float] | None = None
        self._credit: dict[str, float] = defaultdict(float)
        self._first_step: int | None = None

    def plan(self, step: int, measured: int, remaining: float, seconds: Mapping[str, float]) -> tuple[int, bool]:
        trained = self._stopwatch.training
        if self._first_step is None:
            self._first_step = step
        if self._mark is None or step <= self._mark[0]:
            # The first step pays for tracing, so timing starts after it.
            self._mark = (step, trained) if step > self._first_step else None
            return step + 1, False
        step_seconds = max((trained - self._mark[1]) / (step - self._mark[0]), 1e-9)
        ahead = remaining * step_seconds
        horizon = max(min(ahead, max(_PAYBACK_SECONDS - trained, 20.0)), step_seconds)
        last_record = sum(cost for name, cost in seconds.items() if name != "spectrum")
        if self._spectrum_fits(seconds, trained + (ahead if math.isfinite(ahead) else horizon)):
            last_record += seconds.get("spectrum", 0.0)
        allowance = self._share * (trained + horizon) - self._stopwatch.spent - last_record
        rate = min(allowance / horizon, 1.2 * self._share)
        if trained + ahead < _SHORT_RUN_SECONDS:
            rate = max(rate, self._share / 2)
        cost = (1 + _GAUGE_SHARE) * seconds.get("core", 0.0)
        due = measured + cost / rate / step_seconds if rate > 0 else math.inf
        # The time of a step is trusted only as far ahead as it has been watched.
        trusted = step + (step - self._first_step)
        return (max(step + 1, math.ceil(due)), True) if due <= trusted else (trusted, False)

    def gauges(self, names: Collection[str], seconds: Mapping[str, float]) -> list[str]:
        chosen = []
        for name in names:
            self._credit[name] += _GAUGE_SHARE * seconds.get("core", 0.0) / len(names)
            if name == "sharpness" and seconds.get(name, 0.0) < _TRIFLE_SECONDS:
                chosen.append(name)
            elif self._credit[name] >= seconds.get(name, 0.0):
                self._credit[name] -= seconds.get(name, 0.0)
                chosen.append(name)
        return chosen

    def affords_last_spectrum(self, seconds: Mapping[str, float]) -> bool:
        return self._spectrum_fits(seconds, self._stopwatch.training)

    def _spectrum_fits(self, seconds: Mapping[str, float], run_seconds: float) -> bool:
        return seconds.get("spectrum", 0.0) <= max(1.0, self._share * run_seconds / 4)
