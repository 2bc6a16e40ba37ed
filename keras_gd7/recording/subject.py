"""The model and optimizer being watched, and the records that describe them."""

from __future__ import annotations

import math
import time
from typing import Any

import keras

from keras_gd7 import keras_internals
from keras_gd7.measure import step_rules
from keras_gd7.measure.layout import Weights, architecture, named_layers
from keras_gd7.measure.meter import Meter
from keras_gd7.measure.probe import Moment
from tb_plugin.records import LayerRecord, Record, Setup

# The size of an update is true whatever objective led to it.
_OBJECTIVE_FREE = ("learning_rate", "effective_learning_rate", "relative_update", "weight_norm")
_RATE_FIELDS = (
    "learning_rate",
    "effective_learning_rate",
    "preconditioned_sharpness",
    "sharpness_limit",
    "stability_ratio",
    "stability_ratio_residual",
    "batch_sharpness_band",
)


def describe_setup(meter: Meter, optimizer: keras.Optimizer | None, **more: Any) -> Setup:
    model, sample = meter.probe.program.model, meter.probe.sample
    if optimizer is not None:
        optimizer = step_rules.unwrap(optimizer)
        more.update(optimizer=type(optimizer).__name__, scheduled=keras_internals.has_schedule(optimizer))
        if rule := step_rules.step_rule(optimizer):
            more.update(momentum_form=rule.momentum_form, momentum=rule.momentum, adaptive=rule.adaptive)
    return Setup(
        model=model.name,
        batch_size=sample.batch_size,
        batch_size_estimated=sample.batch_size_estimated,
        rows=sample.rows,
        probe_rows=sample.probe_rows,
        probe_partial=sample.partial,
        weights=meter.probe.layout.size,
        architecture=architecture(model),
        **more,
    )


def to_record(moment: Moment, model: keras.Model, **more: Any) -> Record:
    order = {name: position for position, name in enumerate(named_layers(model))}
    names = sorted(moment.layers, key=lambda name: order.get(name, -1))
    layers = {name: LayerRecord(**moment.layers[name]) for name in names}
    return Record(moment.step, time.time(), **{**moment.fields, **more}, layers=layers, notes=dict(moment.notes))


def withhold_objective(moment: Moment, why: str) -> None:
    """Drops all that was measured on an objective that turned out not to be the one in training."""
    moment.fields = {name: value for name, value in moment.fields.items() if name in _OBJECTIVE_FREE}
    for name, values in moment.layers.items():
        moment.layers[name] = {field: value for field, value in values.items() if field in _OBJECTIVE_FREE}
    moment.notes = {"record": why}


def withhold_rates(moment: Moment, why: str) -> None:
    """Drops all that rests on an optimizer that turned out not to be the one in training."""
    for values in (moment.fields, *moment.layers.values()):
        for name in _RATE_FIELDS:
            values.pop(name, None)
    moment.notes.update(learning_rate=why, effective_learning_rate=why, stability_ratio=why)


def explains(meter: Meter, weights: Weights, probe_loss: float, reported: float) -> bool:
    """Whether the loss that training reports for one batch at `weights` can be that of the measured objective."""
    if not (math.isfinite(probe_loss) and math.isfinite(reported)):
        return True
    slack = 0.15 * max(abs(probe_loss), abs(reported)) + 1e-6
    if abs(reported - probe_loss) <= slack:
        return True
    # Unshuffled data starts with a batch that is no fair sample.
    first = meter.probe.objective_on([meter.probe.sample.first]).loss_and_gradient(weights)[0]
    slack += 5 * meter.loss_spread(weights)
    return not min(abs(reported - probe_loss), abs(reported - first)) > slack
