"""Small models on real data. Thresholds are set on `tuning` and `retuning`, and reported on `held_out`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
import sklearn.datasets
from keras import layers

from benchmarks import workloads


@functools.cache
def _fashion():
    (x, y), _ = workloads.fashion_mnist()
    return x[:4000].reshape(-1, 14, 2, 14, 2).mean((2, 4)), y[:4000]


def _standardized(values):
    return (values - values.mean(0)) / values.std(0)


@functools.cache
def load(name):
    """`(x, y)` in a fixed random order. A name is a data set, then any number of forms: `"digits flat noisy"`."""
    source, *forms = name.split()
    if source == "fashion":
        x, y = _fashion()
    else:
        x, y = getattr(sklearn.datasets, f"load_{source}")(return_X_y=True)
        x = x.reshape(-1, 8, 8) / 16 if source == "digits" else _standardized(x)
    if source == "diabetes":
        y = _standardized(y[:, None])
    rng = np.random.default_rng(0)
    for form in forms:
        x, y = _FORMS[form](x, y, rng)
    order = rng.permutation(len(x))
    return tuple(part[order].astype("float32" if part.dtype.kind == "f" else "int32") for part in (x, y))


def _levels(x):
    return np.minimum(x.reshape(len(x), -1) * 3, 2).astype(int)


def _entangled(x, y, rng):
    """Every feature is mostly one shared factor, as the readings of a spectrometer are."""
    return _standardized(0.05 * x + rng.standard_normal((len(x), 1))), y


_FORMS = {
    "flat": lambda x, y, rng: (x.reshape(len(x), -1), y),
    "image": lambda x, y, rng: (x[..., None], y),
    "raw": lambda x, y, rng: (np.round(255 * x), y),
    "small": lambda x, y, rng: (x[:640], y[:640]),
    "one_hot": lambda x, y, rng: (np.eye(3)[_levels(x)].reshape(len(x), -1), y),
    "sparse": lambda x, y, rng: (x * (x > np.quantile(x, 0.9)) * 0.5, y),
    "ids": lambda x, y, rng: (_levels(x) + 3 * np.arange(x[0].size), y),
    "noisy": lambda x, y, rng: (x, np.where(rng.random(len(y)) < 0.4, rng.permutation(y), y)),
    # The brightness of the lower half, from the upper half.
    "half": lambda x, y, rng: (x[:, : x.shape[1] // 2], _standardized(x[:, x.shape[1] // 2 :].mean((1, 2))[:, None])),
    "label": lambda x, y, rng: (x, _standardized(y[:, None].astype(float))),
    "entangled": _entangled,
}


def mlp(*widths, activation="relu", head="glorot_uniform", before=(), **options):
    def body(x, outputs):
        for make in before:
            x = make()(x)
        for width in widths:
            x = layers.Dense(width, activation, **options)(x)
        return layers.Dense(outputs, kernel_initializer=head, use_bias=options.get("use_bias", True))(x)

    return body


def cnn(x, outputs):
    x = layers.Conv2D(8, 3, strides=2, padding="same", activation="relu")(x)
    x = layers.Conv2D(16, 3, strides=2, padding="same", activation="relu")(x)
    return layers.Dense(outputs)(layers.Flatten()(x))


def pooling_cnn(x, outputs):
    x = layers.MaxPooling2D()(layers.Conv2D(8, 3, activation="relu")(x))
    return layers.Dense(outputs)(layers.Dense(32, "relu")(layers.Flatten()(x)))


def batch_norm(momentum, depth=2, width=32):
    def body(x, outputs):
        for _ in range(depth):
            x = layers.ReLU()(layers.BatchNormalization(momentum=momentum)(layers.Dense(width, use_bias=False)(x)))
        return layers.Dense(outputs)(x)

    return body


def recurrent(kind):
    return lambda x, outputs: layers.Dense(outputs)(kind(24, unroll=True)(x))


def attention(x, outputs):
    x = layers.Dense(16)(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    return layers.Dense(outputs)(layers.Flatten()(x))


def pre_norm_attention(x, outputs):
    x = layers.Dense(16)(x)
    normalized = layers.LayerNormalization()(x)
    return layers.Dense(outputs)(layers.Flatten()(x + layers.MultiHeadAttention(1, 16)(normalized, normalized)))


def residual(x, outputs):
    x = layers.Dense(32)(x)
    for _ in range(3):
        x = x + layers.Dense(32, kernel_initializer="zeros")(layers.Dense(32, "relu")(x))
    return layers.Dense(outputs, kernel_initializer="zeros")(x)


def frozen_backbone(x, outputs):
    x = layers.Dense(256, "relu", kernel_initializer="he_normal", trainable=False)(x)
    return layers.Dense(outputs)(layers.Dropout(0.1)(x))


def narrow_neck(cut):
    """Its first two layers must learn. With `cut`, no gradient reaches them."""

    def body(x, outputs):
        x = layers.Dense(6, "tanh")(layers.Dense(32, "relu")(x))
        return layers.Dense(outputs)(layers.Lambda(keras.ops.stop_gradient)(x) if cut else x)

    return body


def embedding(x, outputs):
    return layers.Dense(outputs)(layers.Flatten()(layers.Embedding(600, 2)(x)))


@dataclass(frozen=True)
class Task:
    data: str
    body: Callable
    loss: str = "labels"
    #: `None` is the full batch.
    batch_size: int | None = 64
    steps: int = 300
    #: The optimizers that are swept, and the faults that are planted at each one's best rate.
    optimizers: tuple[str, ...] = ("sgd", "momentum", "rmsprop", "adam")
    faults: tuple[str, ...] = ()
    #: An odd model that is swept near its best rate only.
    odd: bool = False

    def build(self, body=None):
        x, y = load(self.data)
        inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
        return keras.Model(inputs, (body or self.body)(inputs, int(y.max()) + 1 if self.loss == "labels" else 1))

    def loss_function(self):
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True) if self.loss == "labels" else self.loss


TWO = ("sgd", "adam")
ANY = ("pixels", "nan_input", "early_decay", "warm_up", "decay_to_zero", "converged", "watched")
RELU = (*ANY, "constant", "negative_bias")
TABLE = (*RELU, "one_column", "zeros")
REGRESSION = ("large_targets", "offset_targets", "nan_target")
DEEP = ("small_weights", "large_weights", "watched")


def _odd(data, body):
    return Task(data, body, optimizers=TWO, odd=True, faults=("watched",))


def _both(images, table):
    """The kinds of task that both splits have, each on its own data."""
    flat = f"{images} flat"
    return {
        "mlp": Task(flat, mlp(48, 32), faults=(*TABLE, "sorted", "tiny_batch", "adagrad")),
        "cnn": Task(f"{images} image", cnn, faults=(*RELU, "sorted")),
        "batch norm": Task(flat, batch_norm(0.9), faults=("one_column", "slow_statistics", "sorted", *ANY[1:])),
        "attention": Task(images, attention, optimizers=("momentum", "adam"), faults=ANY),
        "deep": Task(flat, mlp(*[24] * 8, kernel_initializer="he_normal"), optimizers=TWO, faults=DEEP),
        "valley": Task(f"{table} entangled", mlp(), "mse", None, optimizers=("sgd", "momentum", "adam")),
        "noisy labels": _odd(f"{flat} noisy", mlp(32)),
    }


def _odd_tasks(images):
    return {
        "neck": Task(f"{images} flat", narrow_neck(False), optimizers=TWO, odd=True, faults=("cut_off", "unfrozen")),
        "linear": Task(
            f"{images} flat", mlp(16, activation=None, use_bias=False), optimizers=TWO, odd=True, faults=("origin",)
        ),
        "zero head": _odd(f"{images} flat", mlp(48, head="zeros")),
        "zero residual": _odd(f"{images} flat", residual),
        "frozen backbone": _odd(f"{images} flat", frozen_backbone),
        "one-hot": _odd(f"{images} one_hot", mlp(32)),
        "sparse": _odd(f"{images} flat sparse", mlp(32)),
        "ids": _odd(f"{images} ids", embedding),
        "rescaling": _odd(f"{images} flat raw", mlp(32, before=[functools.partial(layers.Rescaling, 1 / 255)])),
    }


SPLITS = {
    "tuning": {
        **_both("digits", "diabetes"),
        "recurrent": Task("digits", recurrent(layers.SimpleRNN), optimizers=TWO, faults=ANY),
        "mse": Task("diabetes", mlp(16), "mse", None, 150, faults=(*REGRESSION, "one_column", "watched")),
        "mae": Task("fashion half flat", mlp(32), "mae", faults=(*REGRESSION, *TABLE, "tiny_batch")),
    },
    "retuning": {
        **_both("fashion", "breast_cancer label"),
        "recurrent": Task("digits", recurrent(layers.GRU), optimizers=("momentum", "rmsprop"), faults=ANY),
        **_odd_tasks("fashion"),
        "full batch": Task("digits flat small", mlp(32, activation="tanh"), batch_size=None, steps=150, faults=ANY),
        "mse": Task("digits flat label", mlp(48, 24), "mse", faults=(*REGRESSION, *TABLE, "tiny_batch")),
        "huber": Task("fashion half flat", mlp(24, 24), "huber", optimizers=TWO, faults=(*REGRESSION, *RELU)),
        "mae": Task("diabetes", mlp(16), "mae", steps=150, optimizers=TWO, faults=(*REGRESSION, "watched")),
    },
    "held_out": {
        "mlp": Task(
            "fashion flat", mlp(64, 32, 32), batch_size=128, faults=(*TABLE, "sorted", "tiny_batch", "adagrad")
        ),
        "cnn": Task("digits image", pooling_cnn, optimizers=("momentum", "rmsprop"), faults=(*RELU, "sorted")),
        "batch norm": Task("digits flat", batch_norm(0.9, 1, 64), faults=("one_column", "slow_single", *ANY[1:])),
        "attention": Task("digits", pre_norm_attention, optimizers=("adam",), faults=ANY),
        "recurrent": Task("digits", recurrent(layers.LSTM), optimizers=("adam",), faults=ANY),
        "deep": Task("digits flat", mlp(*[32] * 6, kernel_initializer="he_normal"), optimizers=TWO, faults=DEEP),
        "full batch": Task("fashion flat small", mlp(24, activation="elu"), "labels", None, 150, TWO, ANY),
        "mse": Task("fashion half flat", mlp(32, 16), "mse", optimizers=TWO, faults=(*REGRESSION, *RELU, "tiny_batch")),
        "huber": Task("digits flat label", mlp(64), "huber", optimizers=("momentum", "rmsprop"), faults=REGRESSION),
        "mae": Task("digits flat label", mlp(32, 32), "mae", optimizers=TWO, faults=(*REGRESSION, "watched")),
        "valley": Task("wine label entangled", mlp(), "mse", None, optimizers=("sgd", "momentum")),
        "noisy labels": _odd("digits flat noisy", mlp(24, 24)),
        **_odd_tasks("digits"),
    },
}
