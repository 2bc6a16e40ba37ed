"""Whether a run has gone wrong, from the judge's loss alone. Nothing here knows a model."""

from __future__ import annotations

import math
from collections.abc import Callable

# One spike is no failure, so trouble has to last for this many checks.
_PATIENCE = 3
# A rise of this many margins does not heal.
_EXPLOSION = 100.0
_COLLAPSED_SKILL = 0.1


class Health:
    """Compares each check with the best loss so far, and with the skill of the last good point.

    Skill costs a pass over the judge's rows, so it is passed as a function, and asked for only when the loss has risen.

    Attributes:
        doubts: The checks in a row that looked bad.
        good: Whether the last check is a point to come back to.
    """

    def __init__(self, loss: float, skill: Callable[[], float]) -> None:
        self._first = self.best = loss
        self._good_skill = skill
        self.doubts = 0
        self.good = True

    def check(self, loss: float, skill: Callable[[], float], last: bool = False) -> str | None:
        """`"diverged"` or `"collapsed"` once the run has failed. At the `last` check there is no time to recover."""
        rise = loss - self.best
        trouble, margin = None, 0.5 * abs(self.best)
        if rise > 0.2 * margin:
            known = self._good_skill()
            margin = max(margin, 0.25 * (self._first - self.best if math.isnan(known) else known))
            if known > 0.2 * abs(self.best) and abs(skill()) < _COLLAPSED_SKILL * known and rise < _EXPLOSION * margin:
                trouble = "collapsed" if loss < 2 * abs(self._first) else "diverged"
            elif rise > margin:
                trouble = "diverged"
        self.good = trouble is None and rise <= 0.25 * margin
        if self.good:
            self.best, self._good_skill = min(self.best, loss), skill
        self.doubts = self.doubts + 1 if trouble else 0
        return trouble if last or self.doubts >= _PATIENCE or rise > _EXPLOSION * margin else None
