"""Which rate to train at, from the outcomes of trials. Nothing here knows a model."""

from __future__ import annotations

import math
from collections.abc import Callable

from keras_gd7.control.trials import Outcome

Trial = Callable[[float], Outcome]

_STRIDE = math.sqrt(10)
_MOST_TRIALS = 16


def ceiling(trial: Trial, asked: float, critical: float, start: Outcome) -> float:
    """`asked`, unless a lower rate does clearly better."""
    tried = {asked: trial(asked)}
    rate = asked
    while len(tried) < _MOST_TRIALS and rate > critical / 30:
        higher, rate = tried[rate], rate / _STRIDE
        tried[rate] = trial(rate)
        if higher.loss < min(tried[rate].loss, start.loss) and rate < 10 * critical:
            break
    best = min(tried, key=lambda rate: tried[rate].loss)
    tolerance = max(0.1 * abs(tried[best].loss), 0.1 * start.skill)
    return asked if tried[asked].loss <= tried[best].loss + tolerance else best


def best_rate(trial: Trial, critical: float, start: Outcome) -> float | None:
    tried = {critical * _STRIDE**power: None for power in range(-4, 4)}
    outcomes = {rate: trial(rate) for rate in tried}
    best = min(outcomes, key=lambda rate: outcomes[rate].loss)
    return best if math.isfinite(outcomes[best].loss) else None
