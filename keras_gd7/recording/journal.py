"""What a guard has done to an optimizer. The guard writes it and a monitor reads it, so neither knows the other."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

import keras

from keras_gd7.measure import step_rules
from tb_plugin.records import Intervention


@dataclass
class Journal:
    #: Updates that were rolled back, which `optimizer.iterations` no longer counts.
    undone_updates: int = 0
    #: Each `step` is `optimizer.iterations + undone_updates` at that time.
    interventions: list[Intervention] = field(default_factory=list)


_JOURNALS: weakref.WeakKeyDictionary[keras.Optimizer, Journal] = weakref.WeakKeyDictionary()


def journal_of(optimizer: keras.Optimizer) -> Journal:
    return _JOURNALS.setdefault(step_rules.unwrap(optimizer), Journal())
