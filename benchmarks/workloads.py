"""The models and data that every benchmark times."""

import gzip
from pathlib import Path

import keras
import numpy as np

# Where Debian's dataset-fashion-mnist package puts it.
SYSTEM_COPY = Path("/usr/share/datasets/fashion-mnist")


def mlp():
    """784-512-512-10 with ReLU, on 28×28×1 images. Uncompiled, logits out."""
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Flatten(),
            keras.layers.Dense(512, activation="relu"),
            keras.layers.Dense(512, activation="relu"),
            keras.layers.Dense(10),
        ],
        name="mlp",
    )


def cnn():
    """Conv 16, pool, conv 32, pool, dense 64, dense 10, on 28×28×1 images. Uncompiled, logits out."""
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(10),
        ],
        name="cnn",
    )


def fashion_mnist():
    """`(x, y), (x_test, y_test)`: float32 images of 28×28×1 in [0, 1], and integer labels."""
    if SYSTEM_COPY.is_dir():
        splits = [(_read(f"{s}-images-idx3", 16), _read(f"{s}-labels-idx1", 8)) for s in ("train", "t10k")]
    else:
        splits = keras.datasets.fashion_mnist.load_data()
    return tuple((x.reshape(-1, 28, 28, 1).astype("float32") / 255, y.astype("int32")) for x, y in splits)


def _read(name, header_bytes):
    with gzip.open(SYSTEM_COPY / f"{name}-ubyte.gz") as file:
        return np.frombuffer(file.read(), np.uint8, offset=header_bytes)
