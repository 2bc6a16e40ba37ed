"""The arguments that say what is trained on, which the monitor and the guard share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_gd7 import arguments
from keras_gd7.measure.data import refuse_one_shot
from keras_gd7.measure.program import LossFunction


@dataclass
class Training:
    data: Any
    batch_size: int | None
    loss_fn: LossFunction | None
    class_weight: Mapping[int, float] | None
    validation_split: float
    optimizer: keras.Optimizer | None
    variables: Sequence[keras.Variable] | None
    seed: int

    def __post_init__(self) -> None:
        if self.data is None:
            raise ValueError("`data` is missing. Pass what you give `fit`, for example `data=(x, y)`.")
        refuse_one_shot(self.data)
        if self.batch_size is not None:
            self.batch_size = arguments.count("batch_size", self.batch_size)
        self.validation_split = arguments.fraction("validation_split", self.validation_split)
        self.seed = arguments.count("seed", self.seed, minimum=0)
        if self.optimizer is not None and not isinstance(self.optimizer, keras.Optimizer):
            raise ValueError(f"`optimizer` must be the optimizer object that trains. Received: {self.optimizer!r}.")
        check_class_weight(self.class_weight)


def check_class_weight(class_weight: Any) -> None:
    if class_weight is not None and not isinstance(class_weight, Mapping):
        raise ValueError(f"`class_weight` must be a dict from class to weight. Received: {class_weight!r}.")
