"""Three schedules against a constant rate on noisy data, and Adagrad stalling where RMSprop goes on."""

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_gd7 as gd7

ROWS, BATCH_SIZE = 1024, 8


def excess_losses(optimizer, distance, epochs):
    """Linear regression whose true weights are all `distance`. The loss above its least value, by epoch."""
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(ROWS, 10))
    y = distance * x.sum(1, keepdims=True) + np.random.normal(size=(ROWS, 1))
    best, excess = np.linalg.lstsq(x, y, rcond=None)[0], []
    model = keras.Sequential([keras.Input((10,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(optimizer, "mse", steps_per_execution=ROWS // BATCH_SIZE)
    for _ in range(epochs):
        # Once seeded, `fit` draws the same order in every epoch, which would hide the noise.
        order = np.random.permutation(ROWS)
        model.fit(x[order], y[order], BATCH_SIZE, shuffle=False, verbose=0)
        excess.append(np.mean((x @ (model.get_weights()[0] - best)) ** 2))
    return excess


def main(picture="decaying_rates.png", epochs=30):
    steps = epochs * ROWS // BATCH_SIZE
    rates = {
        "constant": 0.05,
        "linear": gd7.schedules.LinearDecay(0.05, steps, 0.0005),
        "power law": gd7.schedules.PowerLawDecay(0.05, 40, 1),
        "exponential": gd7.schedules.ExponentialDecay(0.05, steps, 0.01),
    }
    near = {name: excess_losses(gd7.optimizers.SGD(rate), 1, epochs) for name, rate in rates.items()}
    # Adagrad's steps shrink as 1/√τ, so it covers about 2η√τ. RMSprop covers about ητ.
    far = {name: excess_losses(getattr(gd7.optimizers, name)(0.05), 15, epochs) for name in ("Adagrad", "RMSprop")}

    figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for axes, curves, title in zip(panels, (near, far), ("SGD near the minimum", "A minimum far away"), strict=True):
        for name, excess in curves.items():
            print(f"{title:22} {name:12} final excess loss {excess[-1]:.2g}")
            axes.semilogy(range(1, epochs + 1), excess, label=name)
        axes.set(title=title, xlabel="epoch", ylabel="loss above the least")
        axes.legend()
    figure.savefig(picture)
    print("Saved", picture)
    return {name: excess[-1] for name, excess in (near | far).items()}


if __name__ == "__main__":
    main()
