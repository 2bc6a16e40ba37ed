"""The diagnosis of a model as it stands, before or between runs."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from keras_gd7 import arguments, diagnosis
from keras_gd7.measure import step_rules
from keras_gd7.measure.data import Source
from keras_gd7.measure.inspection import Inspection
from keras_gd7.measure.meter import Meter
from keras_gd7.measure.probe import Probe
from keras_gd7.measure.program import LossFunction, check_model
from keras_gd7.measure.sample import draw
from keras_gd7.measure.training import check_class_weight
from keras_gd7.recording import subject
from tb_plugin.records import Finding


def diagnose(
    model: keras.Model,
    data: Any,
    batch_size: int | None = None,
    *,
    class_weight: Mapping[int, float] | None = None,
    loss_fn: LossFunction | None = None,
) -> list[Finding]:
    """The findings that need no training, the gravest first. Weights, optimizer and random state stay as they are.

    Args:
        model: A compiled model, trained or not.
        data: What you give `fit`. A dataset's order is judged; that of arrays is not, since `fit` shuffles them.
        batch_size: The training batch size. By default the dataset's, or 32.
        class_weight: As in `fit`.
        loss_fn: `loss_fn(model, x, y, sample_weight)`, the objective of a custom `train_step`.
    """
    check_model(model, loss_fn)
    if batch_size is not None:
        batch_size = arguments.count("batch_size", batch_size)
    check_class_weight(class_weight)
    source = Source(data, class_weight=class_weight)
    sample = draw(source, batch_size, None, 0, inspection=Inspection(data, in_order=source.rows is None))
    probe = Probe(model, sample, loss_fn)
    weights = probe.layout.read()
    probe.objective.retrying(lambda: probe.objective.prepare(weights))
    meter = Meter(probe, tol=0.03)
    problems: list[str] = []
    meter.warn = lambda cause, message: problems.append(message)
    optimizer = step_rules.unwrap(getattr(model, "optimizer", None))
    step = 0 if optimizer is None else step_rules.updates(optimizer)
    # A custom `train_step` may train with another optimizer, and leave this one unused.
    optimizer = optimizer if loss_fn is None or step else None
    moment = meter.measure(step, weights, optimizer, gauges=["signal"])
    for problem in problems:
        warnings.warn(f"keras-gd7: {problem}", stacklevel=2)
    record = subject.to_record(moment, model, setup=subject.describe_setup(meter, optimizer))
    return list(diagnosis.assess([dataclasses.replace(record, final=True)])[1])
