"""Small models on real data, each compiled once and trained again and again from a seed."""

import functools
import math

import keras
import numpy as np
import workloads
from keras import layers
from sklearn import datasets

# The maker, and the lowest of the sweep's nine rates as a power of √10.
OPTIMIZERS = {
    "sgd": (keras.optimizers.SGD, -5),
    "momentum": (functools.partial(keras.optimizers.SGD, momentum=0.9), -7),
    "rmsprop": (keras.optimizers.RMSprop, -8),
    "adam": (keras.optimizers.Adam, -8),
}


@functools.cache
def load(name):
    """`(x, y), (x_test, y_test)`. Fashion-MNIST is cut to 6,400 and 4,000 images of 14×14."""
    if name == "fashion":
        parts = zip(workloads.fashion_mnist(), (6400, 4000), strict=True)
        return tuple((x[:rows].reshape(-1, 14, 2, 14, 2).mean((2, 4)), y[:rows]) for (x, y), rows in parts)
    x, y = {"digits": datasets.load_digits, "cancer": datasets.load_breast_cancer}[name](return_X_y=True)
    x = x.reshape(-1, 8, 8) / 16 if name == "digits" else (x - x.mean(0)) / x.std(0)
    order = np.random.default_rng(0).permutation(len(x))
    return tuple((x[rows].astype("float32"), y[rows]) for rows in np.split(order, [1024 if name == "digits" else 320]))


def mlp(*widths, activation="relu", norm=False):
    def body(x):
        x = layers.Flatten()(x)
        for width in widths:
            x = layers.Dense(width)(x)
            x = layers.Activation(activation)(layers.BatchNormalization(momentum=0.9)(x) if norm else x)
        return x

    return body


def cnn(*filters, norm=False):
    def body(x):
        x = layers.Reshape((*x.shape[1:], 1))(x)
        for count in filters:
            x = layers.Conv2D(count, 3, strides=2, padding="same")(x)
            x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x) if norm else x)
        return layers.Flatten()(x)

    return body


def attention(width):
    def body(x):
        x = layers.Dense(width)(x)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, width // 2)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(2 * width, "relu")(x)))
        return layers.Flatten()(x)

    return body


# Body, data, batch size, epochs. The guard's constants were chosen on the first group only.
MODELS = {
    "tuning": {
        "mlp, digits": (mlp(64, 64), "digits", 32, 15),
        "batch-norm mlp, fashion": (mlp(48, 48, norm=True), "fashion", 64, 6),
        "cnn, fashion": (cnn(6, 12), "fashion", 32, 3),
        "gru, digits": (lambda x: layers.GRU(24)(x), "digits", 32, 15),
        "full-batch tanh mlp, digits": (mlp(24, activation="tanh"), "digits", 1024, 150),
    },
    "held-out": {
        "deep mlp, fashion": (mlp(64, 48, 48, 48), "fashion", 128, 12),
        "batch-norm cnn, digits": (cnn(8, 16, norm=True), "digits", 64, 25),
        "cnn, digits": (cnn(12, 24), "digits", 32, 15),
        "lstm, fashion": (lambda x: layers.LSTM(20)(x), "fashion", 32, 3),
        "attention, fashion": (attention(12), "fashion", 32, 3),
        "full-batch mlp, cancer": (mlp(32, 32), "cancer", 320, 150),
    },
}


class Case:
    def __init__(self, model, optimizer):
        self._body, data, self.batch_size, self._epochs = {**MODELS["tuning"], **MODELS["held-out"]}[model]
        self.data, self._test = load(data)
        self.chance = float(np.bincount(self._test[1]).max() / len(self._test[1]))
        make, lowest = OPTIMIZERS[optimizer]
        self.rates = [10 ** (power / 2) for power in range(lowest, lowest + 9)]
        self.model = self._build()
        self.model.compile(make(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        self.model.optimizer.build(self.model.trainable_variables)
        self._fresh = [variable.numpy() for variable in self.model.optimizer.variables]
        self._starts = {}

    def _build(self):
        inputs = keras.Input(self.data[0].shape[1:])
        return keras.Model(inputs, layers.Dense(int(self.data[1].max()) + 1)(self._body(inputs)))

    def reset(self, seed):
        if seed not in self._starts:
            keras.utils.set_random_seed(seed)
            self._starts[seed] = self._build().get_weights()
        self.model.set_weights(self._starts[seed])
        self.model.optimizer.set_weights(self._fresh)
        keras.utils.set_random_seed(seed)

    def accuracy(self, rate, seed, callbacks=()):
        """On the test rows after training. NaN if the outputs are not finite."""
        self.reset(seed)
        self.model.optimizer.learning_rate = rate
        self.model.fit(*self.data, self.batch_size, self._epochs, verbose=0, callbacks=list(callbacks))
        logits = self.model.predict_on_batch(self._test[0])
        return float(np.mean(logits.argmax(-1) == self._test[1])) if np.isfinite(logits).all() else math.nan
