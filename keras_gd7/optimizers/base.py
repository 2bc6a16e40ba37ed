"""What the four optimizers share: the rate and its factor, state, and the way from gradients to an update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_gd7 import arguments

_RATE_ADVICE = "Try 1e-3 for an adaptive optimizer and 1e-2 for SGD, or pass a schedule."


class Optimizer(keras.optimizers.Optimizer):
    """Base of our optimizers. A subclass names its state and writes `update_rule`.

    Attributes:
        rate_factor: A saved scalar variable that multiplies the rate or schedule.
        scheduled: Whether the rate under the factor is a schedule.
    """

    #: Attributes that `build` fills, each with one array of zeros for every trainable variable.
    state_names: tuple[str, ...] = ()

    def __init__(self, learning_rate: Any, **kwargs: Any) -> None:
        if not callable(learning_rate):
            learning_rate = arguments.positive("learning_rate", learning_rate, _RATE_ADVICE)
        super().__init__(learning_rate=learning_rate, **kwargs)
        self._scheduled = callable(learning_rate)
        self.rate_factor = self.add_variable(
            (), "ones", dtype=keras.config.floatx(), aggregation="only_first_replica", name="rate_factor"
        )

    def update_rule(self, gradient: Any, state: Sequence[Any], rate: Any, step: Any) -> tuple[Any, Sequence[Any]]:
        """The change of one variable, and its new state. `step` is τ, from 1. All are tensors of one dtype."""
        raise NotImplementedError

    @property
    def scheduled(self) -> bool:
        return self._scheduled

    @property
    def learning_rate(self) -> Any:
        """The rate of the next update: the rate or schedule, times `rate_factor`."""
        return ops.cast(super().learning_rate, self.rate_factor.dtype) * self.rate_factor.value

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        if self.scheduled and not callable(rate):
            self.rate_factor.assign(rate / ops.cast(super().learning_rate, self.rate_factor.dtype))
        else:
            keras.optimizers.Optimizer.learning_rate.fset(self, rate)
            self._scheduled = callable(rate)
            self.rate_factor.assign(1.0)

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        for name in self.state_names:
            setattr(self, name, self.add_optimizer_variables(variables, name))

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        state = [getattr(self, name)[self._get_variable_index(variable)] for name in self.state_names]
        gradient, rate, step = (ops.cast(x, variable.dtype) for x in (gradient, learning_rate, self.iterations + 1))
        change, new_state = self.update_rule(gradient, [slot.value for slot in state], rate, step)
        for slot, value in zip(state, new_state, strict=True):
            self.assign(slot, value)
        self.assign_add(variable, change)
