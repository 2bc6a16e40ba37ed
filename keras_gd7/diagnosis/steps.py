"""Causes that lie in the size of the steps. Each needs a run that is going badly: a ratio alone is never an alarm."""

from __future__ import annotations

from keras_gd7.diagnosis.evidence import Evidence, reach, rounded
from keras_gd7.diagnosis.network import dead_layer
from tb_plugin.records import Finding


def learning_rate_too_high(run: Evidence) -> Finding | None:
    if not run.steps or not run.peak_rate > 0 or not abs(run.start.loss or 0.0) < float("inf"):
        return None
    if run.blown_up:
        severity, evidence = "error", f"The loss went from {run.start.loss:.3g} to {run.now.loss:.3g}"
    elif run.poor(0.8) and (dead := dead_layer(run, run.gauged)) and not dead_layer(run, run.start):
        severity, evidence = "warning", f"{dead[1]:.0%} of the units of {dead[0]!r} died"
    else:
        return None
    return run.finding(
        "learning_rate_too_high",
        severity,
        None,
        f"{evidence} at a learning rate of {run.peak_rate:.3g}.",
        f"Start again with learning_rate={rounded(run.peak_rate / 10)}.",
    )


def learning_rate_too_low(run: Evidence) -> Finding | None:
    if not (run.poor(0.5) and reach(run.sampled) < 0.02) or run.warming_up or run.rate < run.peak_rate:
        return None
    return run.finding(
        "learning_rate_too_low",
        "warning",
        None,
        f"Steps are {reach(run.sampled):.1%} of what the curvature allows, and the loss is still {run.now.loss:.3g}.",
        f"Use learning_rate={rounded(run.peak_rate * 10)}.",
    )
