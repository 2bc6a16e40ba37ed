"""Time and memory of λmax as rows and weights grow: `python -m benchmarks.scaling`. Linux only.

Each size runs in a process of its own. Memory is the rise of the peak over that of a few training steps with Adam.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np

import keras_gd7 as gd7

# Rows, and the width of the two hidden layers.
SIZES = [(12_000, 180), (120_000, 180), (512, 250), (512, 1230), (512, 4620)]


def resident_megabytes(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def measure(rows, width):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x, y = rng.random((rows, 784), "float32"), rng.integers(0, 10, rows)
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x[:512], y[:512], 128, verbose=0)
    training_peak = resident_megabytes("VmHWM")
    hessian = gd7.Hessian(model, (x, y), verbose=0)
    hessian.matvec(np.zeros(hessian.size, "float32"))
    began = time.perf_counter()
    pairs = hessian.eigenpairs()
    seconds = time.perf_counter() - began
    assert pairs.converged
    return [hessian.size, pairs.products, seconds, resident_megabytes("VmHWM") - training_peak]


def main():
    print("| Rows | Weights | Products | ms a product | Extra peak MB |\n|---|---|---|---|---|")
    for rows, width in SIZES:
        command = [sys.executable, "-m", "benchmarks.scaling", str(rows), str(width)]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        weights, products, seconds, megabytes = json.loads(output.splitlines()[-1])
        print(
            f"| {rows:,} | {weights:,} | {products} | {1000 * seconds / products:,.0f} | {megabytes:,.0f} |", flush=True
        )


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:])))) if sys.argv[1:] else main()
