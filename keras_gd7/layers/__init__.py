"""Normalization of data, batches and layers (Bishop and Bishop, section 7.4)."""

from keras_gd7.layers.batch_normalization import BatchNormalization
from keras_gd7.layers.data_normalization import DataNormalization
from keras_gd7.layers.layer_normalization import LayerNormalization

__all__ = ["BatchNormalization", "DataNormalization", "LayerNormalization"]
