"""Features on wild scales: the condition number and convergence, raw and normalized. The patients are generated."""

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_gd7 as gd7


def patients(rows=512):
    """Height in metres and platelets per µL, and a target that depends on both alike."""
    random = np.random.default_rng(0)
    standard = random.normal(size=(rows, 2))
    y = standard.sum(1, keepdims=True) + 0.1 * random.normal(size=(rows, 1))
    return (standard * [0.1, 60_000] + [1.7, 275_000]).astype("float32"), y.astype("float32")


def run(x, y, preprocessing, steps):
    """The Hessian's condition number, and the losses of full-batch descent at the safe rate 1/λmax."""
    model = keras.Sequential([keras.Input((2,)), *preprocessing, keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(loss="mse")
    hessian = gd7.Hessian(model, (x, y), verbose=0)
    # With three weights the matrix can be written out, and its least eigenvalue found in float64.
    values = np.linalg.eigvalsh(np.array([hessian.matvec(unit) for unit in np.eye(hessian.size)], "float64"))
    model.compile(gd7.optimizers.SGD(1 / values[-1]), "mse")
    return values[-1] / values[0], model.fit(x, y, batch_size=len(x), epochs=steps, verbose=0).history["loss"]


def main(picture="wild_scales.png", steps=30):
    x, y = patients()
    normalization = gd7.layers.DataNormalization()
    normalization.adapt(x)
    results = {"raw": run(x, y, [], steps), "normalized": run(x, y, [normalization], steps)}
    figure, axes = plt.subplots(layout="constrained")
    for name, (condition_number, losses) in results.items():
        print(f"{name:12} condition number {condition_number:8.3g}   loss after {steps} steps {losses[-1]:.3f}")
        axes.semilogy(losses, label=f"{name}: condition number {condition_number:.2g}")
    axes.set(xlabel="step", ylabel="mean squared error", title="Height in metres, platelets per µL")
    axes.legend()
    figure.savefig(picture)
    print("Saved", picture)
    return results


if __name__ == "__main__":
    main()
