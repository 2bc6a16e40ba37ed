"""Records in, a verdict and findings out. Everything here is a pure function."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tb_plugin.records import Finding, Record


def assess(history: Sequence[Record]) -> tuple[str, tuple[Finding, ...]]:
    """The verdict and open findings at the last record. Earlier records carry theirs already."""
    loss = history[-1].loss
    return "diverging" if loss is not None and not math.isfinite(loss) else "unknown", ()
