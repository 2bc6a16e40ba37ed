"""The cost of reaching a quadratic's minimum with and without gradients, as the weights grow in number.

A quadratic in W weights has about W²/2 coefficients. A value of the loss reveals one number and a gradient W of them,
at about the same cost.
"""

import keras
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
import scipy.stats

import keras_gd7 as gd7

CONDITION_NUMBER = 100
GOAL = 1e-6


def momentum_descent(loss_and_gradient, start):
    """With the rate and momentum that are best for this condition number."""
    root = np.sqrt(CONDITION_NUMBER)
    optimizer = gd7.optimizers.SGD(4 / (1 + root) ** 2, momentum=((root - 1) / (root + 1)) ** 2)
    w = keras.Variable(start, dtype="float32")
    for _ in range(1000):
        optimizer.apply([keras.ops.array(loss_and_gradient(w.numpy())[1], "float32")], [w])


METHODS = {
    "values only (Powell)": lambda f, start: scipy.optimize.minimize(lambda w: f(w)[0], start, method="Powell"),
    "gradients (conjugate)": lambda f, start: scipy.optimize.minimize(f, start, jac=True, method="CG"),
    "gradients (momentum)": momentum_descent,
}


def evaluations(method, weights):
    """How many evaluations bring the loss to `GOAL` times its first value."""
    rotation = scipy.stats.ortho_group.rvs(weights, random_state=0)
    hessian = rotation * np.geomspace(1, CONDITION_NUMBER, weights) @ rotation.T
    losses = []

    def loss_and_gradient(w):
        losses.append(w @ hessian @ w / 2)
        if losses[-1] < GOAL * losses[0]:
            raise StopIteration
        return losses[-1], hessian @ w

    try:
        method(loss_and_gradient, rotation.sum(1))
    except StopIteration:
        return len(losses)
    return np.nan


def main(picture="gradient_cost.png", sizes=(2, 4, 8, 16, 32, 64)):
    costs = {name: [evaluations(method, size) for size in sizes] for name, method in METHODS.items()}
    figure, axes = plt.subplots(layout="constrained")
    print(f"{'weights':24}", *(f"{size:7}" for size in sizes))
    for name, counts in costs.items():
        print(f"{name:24}", *(f"{count:7}" for count in counts))
        axes.loglog(sizes, counts, "o-", label=name)
    axes.set(xlabel="weights", ylabel="evaluations", title="Cost of cutting a quadratic loss a millionfold")
    axes.set_xticks(sizes, sizes)
    axes.set_xticks([], minor=True)
    axes.legend()
    figure.savefig(picture)
    print("Saved", picture)
    return costs


if __name__ == "__main__":
    main()
