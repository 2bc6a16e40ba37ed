"""One monitored run on one device and on several, at the same global batch. Without GPUs it splits the CPU in two."""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_gd7 as gd7


def run(strategy, log_dir, x, y):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = [keras.layers.Dense(32, "tanh"), gd7.layers.BatchNormalization(synchronized=True)]
        model = keras.Sequential([keras.Input((64,)), *layers, keras.layers.Dense(10, "softmax")])
        model.compile(gd7.optimizers.SGD(0.05, momentum=0.9), "sparse_categorical_crossentropy")
    monitor = gd7.callbacks.ConvergenceMonitor(log_dir, (x, y), every=16)
    model.fit(x, y, batch_size=64, epochs=2, shuffle=False, verbose=0, callbacks=[monitor])
    return monitor.records


def main():
    devices = None
    if len(tf.config.list_physical_devices("GPU")) < 2:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        devices = ["CPU:0", "CPU:1"]
    pixels, digits = load_digits(return_X_y=True)
    x, y = pixels[:1536] / 16, digits[:1536]
    alone = run(tf.distribute.get_strategy(), "logs/one_device", x, y)
    mirrored = run(tf.distribute.MirroredStrategy(devices), "logs/mirrored", x, y)
    print("step  loss: one device  mirrored  sharpness: one device  mirrored")
    for one, many in zip(alone, mirrored, strict=True):
        print(f"{one.step:4} {one.loss:17.5f} {many.loss:9.5f} {one.sharpness:22.5f} {many.sharpness:9.5f}")


if __name__ == "__main__":
    main()
