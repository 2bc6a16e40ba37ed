"""Full-batch descent on a tanh network: sharpness rises to 2/η and stays there, while the loss goes on falling."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import keras_gd7 as gd7

LEARNING_RATE = 3.0


def problem(rows=300):
    pixels, digits = load_digits(return_X_y=True)
    x = ((pixels - pixels.mean(0)) / (pixels.std(0) + 1))[:rows].astype("float32")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,))])
    for units, activation in [(24, "tanh"), (24, "tanh"), (10, None)]:
        model.add(keras.layers.Dense(units, activation, kernel_initializer=gd7.initializers.He(0.3)))
    model.compile(gd7.optimizers.SGD(LEARNING_RATE), "mse")
    return model, x, np.eye(10, dtype="float32")[digits[:rows]]


def descend(model, x, y, steps, callbacks):
    """Repeating the one batch makes this a single epoch, which is far quicker in Keras than many of one step."""
    model.fit(np.tile(x, (steps, 1)), np.tile(y, (steps, 1)), len(x), shuffle=False, verbose=0, callbacks=callbacks)


def main(picture="edge_of_stability.png", log_dir="logs/edge_of_stability", steps=1000, every=20):
    model, x, y = problem()
    monitor = gd7.callbacks.ConvergenceMonitor(log_dir, (x, y), every=every)
    descend(model, x, y, steps, [monitor])
    records = monitor.records
    figure, (above, below) = plt.subplots(2, sharex=True, layout="constrained")
    above.plot([record.step for record in records], [record.sharpness for record in records], label="λmax")
    above.axhline(2 / LEARNING_RATE, color="black", linestyle="--", label="2/η")
    above.set(ylabel="sharpness", title=f"Verdict: {monitor.verdict}")
    above.legend()
    below.semilogy([record.step for record in records], [record.loss for record in records])
    below.set(xlabel="step", ylabel="loss")
    figure.savefig(picture)
    print("Saved", picture)
    return records


if __name__ == "__main__":
    main()
