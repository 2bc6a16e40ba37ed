"""Gradient descent and its variants (Bishop and Bishop, sections 7.2 and 7.3)."""

from keras_gd7.optimizers.adagrad import Adagrad
from keras_gd7.optimizers.adam import Adam
from keras_gd7.optimizers.rmsprop import RMSprop
from keras_gd7.optimizers.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "RMSprop"]
