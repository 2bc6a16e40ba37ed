"""One word for how optimization is going."""

from __future__ import annotations

from collections.abc import Sequence

from keras_gd7.diagnosis.evidence import Evidence, reach
from tb_plugin.records import Finding


def verdict(run: Evidence, findings: Sequence[Finding]) -> str:
    now, start = run.now, run.start
    if run.blown_up:
        return "diverging"
    if now.loss is None or start.loss is None or not run.steps:
        return "unknown"
    codes = {finding.code for finding in findings if finding.severity != "info"}
    if "step_size_collapsed" in codes or (run.poor(0.9) and not run.fall > 0.02):
        return "stalled" if codes or run.data.chance_loss else "unknown"
    # A healthy word needs a loss that has come down, now or in an earlier fit.
    troubled = "learning_rate_too_high" in codes or (run.poor(0.9) and "learning_rate_too_low" not in codes)
    if troubled or not (now.loss < start.loss or run.level < 0.8):
        return "unknown"
    if (now.stability_ratio or 0.0) >= 0.8:
        return "edge_of_stability"
    mini_batch = now.setup.batch_size != now.setup.rows
    noisy = reach(run.sampled) > 0.5 or (run.sampled.noise_loss or 0.0) > 0.25 * abs(now.loss)
    return "noise_limited" if mini_batch and noisy else "stable"
