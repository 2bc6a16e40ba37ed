"""Shows why a Keras network does or does not converge."""

from keras_gd7 import optimizers, schedules

__all__ = ["optimizers", "schedules"]
