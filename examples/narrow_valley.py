"""Optimizers in a narrow valley: their paths, measured against predicted convergence, and the realised rate."""

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_gd7 as gd7

CURVATURES = np.array([1.0, 50.0])
RATE, MOMENTUM = 0.025, 0.6


def descend(optimizer, gradient, steps):
    """The weights before and after each step."""
    w = keras.Variable([-4.0, 0.6])
    path = [w.numpy()]
    for step in range(steps):
        optimizer.apply([keras.ops.array(gradient(path[-1], step), "float32")], [w])
        path.append(w.numpy())
    return np.array(path, "float64")


def predicted_shrinkage(sgd):
    """Along each eigenvector, (w, Δw) is multiplied by a 2×2 matrix. The slowest of their modes rules."""
    mu, radii = sgd.momentum, []
    for a in RATE * CURVATURES:
        first_row = [1 - (1 + mu) * a, mu * mu] if sgd.nesterov else [1 - a, mu]
        radii.append(np.abs(np.linalg.eigvals([first_row, [-a, mu]])).max())
    return max(radii)


def realised_rates(path, gradients):
    """−Δwᵀg/‖g‖² for each step."""
    return -(np.diff(path, axis=0) * gradients).sum(1) / (gradients**2).sum(1)


def main(picture="narrow_valley.png", steps=80):
    optimizers = {
        "plain": gd7.optimizers.SGD(RATE),
        "momentum": gd7.optimizers.SGD(RATE, MOMENTUM),
        "Nesterov": gd7.optimizers.SGD(RATE, MOMENTUM, nesterov=True),
        "Adagrad": gd7.optimizers.Adagrad(0.4),
        "RMSprop": gd7.optimizers.RMSprop(0.06),
        "Adam": gd7.optimizers.Adam(0.15),
    }
    figure, panels = plt.subplot_mosaic(np.reshape([*optimizers, "loss", "rate"], (4, 2)), figsize=(11, 10))
    grid, results = np.meshgrid(np.linspace(-4.5, 1.5), np.linspace(-0.8, 0.8)), {}
    for index, (name, optimizer) in enumerate(optimizers.items()):
        path = descend(optimizer, lambda w, _: CURVATURES * w, steps)
        panels[name].contour(*grid, np.sqrt(np.tensordot(CURVATURES, np.square(grid), 1)), 12, colors="0.8")
        panels[name].plot(*path.T, ".-", color=f"C{index}", linewidth=0.8)
        panels[name].set_title(name)
        panels["loss"].semilogy(path**2 @ CURVATURES / 2, label=name)
        if isinstance(optimizer, gd7.optimizers.SGD):
            measured = (np.linalg.norm(path[-1]) / np.linalg.norm(path[-21])) ** (1 / 20)
            results[name] = measured, predicted_shrinkage(optimizer)
        if name == "momentum":
            panels["rate"].plot(realised_rates(path, CURVATURES * path[:-1]), "C1", label="in the valley")

    for name, sign, formula in (("steady slope", 1, "η/(1−μ)"), ("flipping slope", -1, "η/(1+μ)")):
        gradients = np.outer(float(sign) ** np.arange(steps), [1, 1])
        path = descend(gd7.optimizers.SGD(RATE, MOMENTUM), lambda _, step, g=gradients: g[step], steps)
        rates = realised_rates(path, gradients)
        results[name] = rates[-1], RATE / (1 - sign * MOMENTUM)
        panels["rate"].plot(rates, "k-" if sign > 0 else "k--", linewidth=0.8, label=f"{name}, tends to {formula}")

    print(f"{'':40} measured  predicted")
    for name, (measured, predicted) in results.items():
        quantity = "realised rate" if "slope" in name else "shrinkage a step"
        print(f"{name + ', ' + quantity:40} {measured:8.4f} {predicted:10.4f}")
    panels["loss"].set(xlabel="step", title="Loss")
    panels["rate"].set(xlabel="step", title="Momentum's realised rate")
    panels["loss"].legend(ncols=2)
    panels["rate"].legend()
    figure.tight_layout()
    figure.savefig(picture)
    print("Saved", picture)
    return results


if __name__ == "__main__":
    main()
