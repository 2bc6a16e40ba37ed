"""A run that trains badly, what the monitor says about it, the cure, and an export. Then TensorBoard."""

import argparse
import contextlib
import threading
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tensorboard import program

import keras_gd7 as gd7

BATCH_SIZE = 32


def make_model(learning_rate):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(64, "relu", kernel_initializer=gd7.initializers.He(), name="hidden_1"),
            keras.layers.Dense(64, "relu", kernel_initializer=gd7.initializers.He(), name="hidden_2"),
            keras.layers.Dense(10, "softmax", name="digit"),
        ]
    )
    model.compile(gd7.optimizers.SGD(learning_rate, momentum=0.9), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


def train(log_dir, learning_rate, training, test, epochs):
    print(f"\n=== {log_dir.name}: learning_rate={learning_rate:g} ===")
    model = make_model(learning_rate)
    # Without `every`, the monitor keeps to 5% of the wall time, which in a run this short is very few records.
    monitor = gd7.callbacks.ConvergenceMonitor(log_dir, data=training, every=15)
    history = model.fit(*training, BATCH_SIZE, epochs, verbose=0, validation_data=test, callbacks=[monitor])
    print(f"Verdict: {monitor.verdict}. Test accuracy: {history.history['val_acc'][-1]:.3f}.")
    return model


def export(model, folder, x):
    model.export(str(folder), verbose=False)
    served = tf.saved_model.load(str(folder))
    np.testing.assert_allclose(served.serve(x), model.predict(x, verbose=0), atol=1e-5)
    print(f"\nExported a SavedModel to {folder}. Loaded back, it gives the same predictions.")


def serve(logs):
    board = program.TensorBoard()
    board.configure(logdir=str(logs), host="127.0.0.1")
    print(f"Open {board.launch()}#convergence  (Ctrl+C stops TensorBoard)", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-serve", action="store_true", help="do not start TensorBoard")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for logs/ and serving/")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    logs = options.output / "logs"

    pixels, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split((pixels / 16).astype("float32"), digits, random_state=0)
    train(logs / "broken", 1.0, (x, y), (x_test, y_test), options.epochs)
    rate = gd7.suggest_learning_rate(make_model(1.0), (x, y), BATCH_SIZE)
    model = train(logs / "cured", rate, (x, y), (x_test, y_test), options.epochs)
    export(model, options.output / "serving" / "1", x_test)
    if options.no_serve:
        print(f"To see the charts: tensorboard --logdir {logs}")
    else:
        serve(logs)


if __name__ == "__main__":
    main()
