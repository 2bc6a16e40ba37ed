"""Fine-tunes a pretrained ResNet-18 on Fashion-MNIST with the default monitor: first its head, then all of it.

`pip install keras-hub huggingface_hub safetensors`, then `python -m benchmarks.pretrained`.
The weights are timm's `resnet18.a1_in1k`, from the Hugging Face hub.
"""

import tempfile
import time

import keras
import numpy as np
from keras.src.backend.common import masking

from benchmarks import workloads
from benchmarks.monitor import TimedMonitor, describe_cost


def as_images(pixels):
    return np.repeat(np.pad(pixels, [(0, 0), (2, 2), (2, 2), (0, 0)]), 3, axis=-1) * 4 - 1.5


def pretrained_backbone():
    # KerasHub 0.32 imports these two from where Keras kept them before 3.16.
    keras.src.backend.get_keras_mask, keras.src.backend.set_keras_mask = masking.get_keras_mask, masking.set_keras_mask
    import keras_hub

    return keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")


def main():
    keras.utils.set_random_seed(0)
    (x, y), (x_test, y_test) = workloads.fashion_mnist()
    x, y, test = as_images(x[:9600]), y[:9600], (as_images(x_test[:1000]), y_test[:1000])
    backbone = pretrained_backbone()
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((32, 32, 3)), backbone, *head])
    print("| Phase | Weights | λmax, first and last | Verdict, findings | Test accuracy | Monitor |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for phase, rate in (("head", 1e-3), ("whole", 3e-4)):
            backbone.trainable = phase == "whole"
            model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
            monitor, began = TimedMonitor(folder, (x, y)), time.perf_counter()
            model.fit(x, y, 32, verbose=0, callbacks=[monitor])
            cost = describe_cost(monitor, time.perf_counter() - began)
            first, last = monitor.records[0], monitor.records[-1]
            sharpness = ", ".join(f"{r.sharpness:.3g} ± {r.sharpness_sampling_error:.2g}" for r in (first, last))
            verdict = ", ".join([monitor.verdict, *(finding.code for finding in monitor.findings)])
            accuracy = model.evaluate(*test, verbose=0)[1]
            print(
                f"| {phase} | {last.setup.weights:,} | {sharpness} | {verdict} | {accuracy:.3f} | {cost} |", flush=True
            )


if __name__ == "__main__":
    main()
