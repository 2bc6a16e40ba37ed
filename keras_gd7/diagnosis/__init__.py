"""Records in, a verdict and findings out. Everything here is a pure function. See docs/diagnosis.md."""

from __future__ import annotations

from collections.abc import Sequence

from keras_gd7.diagnosis import data, network, steps
from keras_gd7.diagnosis.evidence import Evidence
from keras_gd7.diagnosis.verdict import verdict
from tb_plugin.records import SEVERITIES, Finding, Record

# Causes that are seen directly. Each is reported whatever else is wrong.
_OBSERVED = (
    data.non_finite_data,
    data.unscaled_inputs,
    data.unscaled_targets,
    data.unshuffled_data,
    network.weights_not_updated,
    network.stale_batch_statistics,
)
# Causes that are inferred from symptoms. Any warning before one of these explains those symptoms, and silences it.
_INFERRED = (
    network.saddle_point,
    network.symmetric_units,
    network.exploding_gradients,
    network.vanishing_gradients,
    steps.batch_too_small,
    steps.learning_rate_too_high,
    network.dead_units,
    steps.step_size_collapsed,
    steps.learning_rate_too_low,
    steps.ill_conditioned,
)


def assess(history: Sequence[Record]) -> tuple[str, tuple[Finding, ...]]:
    """The verdict and open findings at the last record, the gravest first. Earlier records carry theirs already."""
    run = Evidence(history)
    findings = [finding for rule in _OBSERVED if (finding := rule(run))]
    for rule in _INFERRED:
        if any(finding.severity != "info" for finding in findings):
            break
        if finding := rule(run):
            findings.append(finding)
    findings.sort(key=lambda finding: -SEVERITIES.index(finding.severity))
    # A finding keeps the step and the evidence with which it opened.
    opened = {_identity(finding): finding for finding in run.previous}
    return verdict(run, findings), tuple(opened.get(_identity(finding), finding) for finding in findings)


def _identity(finding: Finding) -> tuple:
    return finding.code, finding.severity, finding.layer, finding.advice
