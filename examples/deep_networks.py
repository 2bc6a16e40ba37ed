"""What initialization and normalization do to a deep network, a small batch and a recurrent cell."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import keras_gd7 as gd7

NORMS = {"batch norm": gd7.layers.BatchNormalization, "layer norm": gd7.layers.LayerNormalization}
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def network(depth, scale=1.0, norm=None, width=128):
    keras.utils.set_random_seed(0)
    stack = [keras.Input((64,))]
    for _ in range(depth):
        dense = keras.layers.Dense(width, kernel_initializer=gd7.initializers.He(scale))
        stack += [dense, *([NORMS[norm]()] if norm else []), keras.layers.ReLU()]
    return keras.Sequential([*stack, keras.layers.Dense(10)])


def sizes_through_depth(model, x, y):
    """The root mean square of each ReLU's output, and of the gradient there. This part needs TensorFlow."""
    import tensorflow as tf

    signals = []
    with tf.GradientTape() as tape:
        for layer in model.layers:
            x = layer(x, training=True)
            signals += [x] * isinstance(layer, keras.layers.ReLU)
        loss = LOSS(y, x)
    return [
        np.sqrt(np.mean(np.square(part, dtype="float64"), (1, 2))) for part in (signals, tape.gradient(loss, signals))
    ]


def sharpness(model, x, y):
    model.compile(loss=LOSS)
    return gd7.Hessian(model, (x, y), verbose=0).eigenpairs().values[0]


def accuracy(model, x, y, batch_size, epochs, rate=2e-3):
    model.compile(gd7.optimizers.Adam(rate), LOSS, steps_per_execution=64)
    model.fit(x[:1280], y[:1280], batch_size, epochs, verbose=0)
    return np.mean(np.argmax(model(x[1280:]), 1) == y[1280:])


class Cell(keras.layers.Layer):
    """A ReLU cell whose weights are a little too large, so that its state grows with time unless it is normalized."""

    state_size = 64

    def __init__(self, norm):
        super().__init__()
        self.mix = keras.layers.Dense(self.state_size, kernel_initializer=gd7.initializers.He(1.5))
        self.norm = NORMS[norm]() if norm else keras.layers.Identity()

    def build(self, input_shape):
        self.mix.build((None, input_shape[-1] + self.state_size))
        self.norm.build((None, self.state_size))

    def call(self, inputs, states):
        state = keras.ops.relu(self.norm(self.mix(keras.ops.concatenate([inputs, states[0]], -1))))
        return state, [state]


def recurrent(norm):
    """Reads a digit four pixels at a time."""
    keras.utils.set_random_seed(0)
    stack = [keras.Input((64,)), keras.layers.Reshape((16, 4)), keras.layers.RNN(Cell(norm))]
    return keras.Sequential([*stack, keras.layers.Dense(10)])


def main(picture="deep_networks.png", batch_sizes=(2, 4, 16, 64), epochs=5):
    x, y = load_digits(return_X_y=True)
    x = ((x - x.mean()) / x.std()).astype("float32")
    figure, ((signal, gradient), (batches, bars)) = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
    results = {}

    for scale, norm in ((0.7, None), (1, None), (1.4, None), (1.4, "batch norm"), (1.4, "layer norm")):
        name = f"He({scale})" + (f", {norm}" if norm else "")
        forward, backward = sizes_through_depth(network(30, scale, norm), x[:128], y[:128])
        signal.semilogy(range(1, 31), forward, label=name)
        gradient.semilogy(range(1, 31), backward)
        results[f"signal at layer 30 over layer 1: {name}"] = forward[-1] / forward[0]
    for norm in (None, "batch norm"):
        results[f"sharpness of 4 layers: He(1.4), {norm or 'plain'}"] = sharpness(
            network(4, 1.4, norm), x[:256], y[:256]
        )
    for norm in NORMS:
        found = [accuracy(network(2, norm=norm, width=64), x, y, size, epochs) for size in batch_sizes]
        batches.semilogx(batch_sizes, found, "o-", label=norm, base=2)
        results |= {f"accuracy at batch size {n}: {norm}": a for n, a in zip(batch_sizes, found, strict=True)}
    for norm in (None, "layer norm"):
        found = accuracy(recurrent(norm), x, y, 32, epochs, 5e-3)
        bars.bar(norm or "plain", found)
        results[f"accuracy of a recurrent cell: {norm or 'plain'}"] = found

    for name, value in results.items():
        print(f"{name:56} {value:.3g}")
    signal.set(title="Size of the signal", xlabel="layer")
    gradient.set(title="Size of the gradient", xlabel="layer")
    batches.set(title="Held-out accuracy as the batch shrinks", xlabel="batch size")
    bars.set(title="Held-out accuracy of a recurrent cell")
    signal.legend()
    batches.legend()
    figure.savefig(picture)
    print("Saved", picture)
    return results


if __name__ == "__main__":
    main()
