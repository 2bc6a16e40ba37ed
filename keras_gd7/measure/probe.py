"""A model bound to a sample of its data, and what the gauges of one measurement share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_gd7 import keras_internals
from keras_gd7.measure.batches import Batch, split
from keras_gd7.measure.layout import Weights
from keras_gd7.measure.objective import Objective
from keras_gd7.measure.program import LossFunction, LossProgram
from keras_gd7.measure.sample import Sample
from keras_gd7.measure.stepping import Stepping
from keras_gd7.spectral.vectors import Operator, Vector


def batch_norm_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers through which one row's loss depends on the others in its batch."""
    return [
        layer for layer in keras_internals.all_layers(model) if hasattr(layer, "moving_variance") and layer.trainable
    ]


class Probe:
    """Raises `ValueError` if the sample does not fit the model."""

    def __init__(
        self,
        model: keras.Model,
        sample: Sample,
        loss_fn: LossFunction | None = None,
        variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        self.sample = sample
        self.program = LossProgram(model, sample.probe[0], loss_fn, variables)
        self.layout = self.program.layout
        norms = batch_norm_layers(model)
        stateful = any(getattr(layer, "stateful", False) for layer in keras_internals.all_layers(model))
        fixed_rows = any(tensor.shape[0] for tensor in getattr(model, "inputs", None) or ())
        self.couples_rows = bool(norms) or loss_fn is not None or stateful or fixed_rows
        # Each replica normalizes its own part of a batch, unless the layers are synchronized.
        parts = 1 if any(getattr(layer, "synchronized", False) for layer in norms) else self.program.devices.replicas
        self._pass_rows = -(-sample.batch_size // parts)
        self.objective = self.objective_on(sample.probe)
        self.batch_objectives = [self.objective_on([batch]) for batch in sample.batches]

    def objective_on(self, batches: Sequence[Batch]) -> Objective:
        passes = [part for batch in batches for part in split(batch, self._pass_rows)]
        return Objective(self.program, passes, summed_rows=self.sample.batch_size)


@dataclass
class Moment:
    """One measurement in the making. Gauges read the first fields and fill the last three.

    Attributes:
        stepping: `None` if the optimizer is not the one that trains these weights.
        scale: D, for which D·H·D is the preconditioned Hessian. `None` stands for the identity.
        hessian: The probe's, while the measurement lasts. Its products share their forward pass.
        curvature: Whether Hessian products passed their self-check and may be used.
        fields: Values for the `Record`, by field name. `layers` and `notes` are as in the `Record`.
    """

    step: int
    weights: Weights
    loss: float
    gradient: Vector
    stepping: Stepping | None
    scale: Vector | None = None
    curvature: bool = False
    hessian: Operator | None = None
    top_vector: Vector | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    notes: dict[str, str] = field(default_factory=dict)
