"""Callbacks for `model.fit`."""

from keras_gd7.callbacks.guard import StabilityGuard
from keras_gd7.callbacks.monitor import ConvergenceMonitor

__all__ = ["ConvergenceMonitor", "StabilityGuard"]
