"""The arguments that a recorder and a monitor share, checked once."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_gd7 import arguments
from keras_gd7.measure.data import refuse_one_shot
from keras_gd7.measure.program import LossFunction

MOST_PROBE_ROWS = 10_000_000


@dataclass
class Options:
    log_dir: Any
    data: Any
    every: int | None
    budget: float
    probe_size: int | None
    batch_size: int | None
    loss_fn: LossFunction | None
    class_weight: Mapping[int, float] | None
    validation_split: float
    optimizer: keras.Optimizer | None
    variables: Sequence[keras.Variable] | None
    seed: int
    #: Whether training is known to form its batches from `data` in its own order.
    in_order: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.log_dir, str | os.PathLike) or not os.fspath(self.log_dir):
            raise ValueError(f'`log_dir` must be a path or URL, such as "logs/run1". Received: {self.log_dir!r}.')
        self.log_dir = os.fspath(self.log_dir)
        if self.data is None:
            raise ValueError("`data` is missing. Pass what you give `fit`, for example `data=(x, y)`.")
        refuse_one_shot(self.data)
        for name in ("every", "probe_size", "batch_size"):
            if getattr(self, name) is not None:
                setattr(self, name, arguments.count(name, getattr(self, name)))
        if (self.probe_size or 0) > MOST_PROBE_ROWS:
            raise ValueError(f"`probe_size` must be at most {MOST_PROBE_ROWS:,}. Received: {self.probe_size}.")
        self.budget = arguments.number(
            "budget", self.budget, "a share of the wall time, above 0 and at most 1", lambda x: 0 < x <= 1, "Try 0.05."
        )
        self.validation_split = arguments.fraction("validation_split", self.validation_split)
        self.seed = arguments.count("seed", self.seed, minimum=0)
        if self.optimizer is not None and not isinstance(self.optimizer, keras.Optimizer):
            raise ValueError(f"`optimizer` must be the optimizer object that trains. Received: {self.optimizer!r}.")
        if self.class_weight is not None and not isinstance(self.class_weight, Mapping):
            raise ValueError(f"`class_weight` must be a dict from class to weight. Received: {self.class_weight!r}.")
