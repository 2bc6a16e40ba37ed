"""The time to λmax within 1%, ours beside PyHessian, hessian-eigenthings and curvlinops.

`pip install torch==2.13.0 && pip install ".[peers]"`, then `python -m benchmarks.peers [mlp] [cnn]`.
Every tool gets the same 512 rows, and the same weights from five points of one Adam run, 100 steps apart. Each runs at
the cheapest of its settings that is within 1% at all five points. Times are the median over those points.
"""

import copy
import statistics
import sys
import time
import warnings

import keras
import numpy as np
import pyhessian
import scipy.sparse.linalg
import torch
from curvlinops import HessianLinearOperator
from hessian_eigenthings import HessianOperator, lanczos, supervised_loss

import keras_gd7 as gd7
from benchmarks import workloads
from keras_gd7.spectral.tracking import Tracker

ROWS, POINTS, STEPS_APART = 512, 5, 100
CRITERION = torch.nn.CrossEntropyLoss()


class ChannelsLast(torch.nn.Module):
    def forward(self, images):
        return images.permute(0, 2, 3, 1).flatten(1)


def in_torch(model):
    modules = []
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dense | keras.layers.Conv2D):
            kernel, bias = map(torch.tensor, layer.get_weights())
            dense = kernel.ndim == 2
            module = torch.nn.Linear(*kernel.shape) if dense else torch.nn.Conv2d(*kernel.shape[2:], 3, padding=1)
            module.load_state_dict({"weight": kernel.T if dense else kernel.permute(3, 2, 0, 1), "bias": bias})
            modules += [module, *([torch.nn.ReLU()] if layer.activation is keras.activations.relu else [])]
        else:
            modules.append(ChannelsLast() if isinstance(layer, keras.layers.Flatten) else torch.nn.MaxPool2d(2))
    return torch.nn.Sequential(*modules)


def with_pyhessian(network, batch, tol):
    return pyhessian.hessian(network, CRITERION, data=batch, cuda=False).eigenvalues(tol=tol)[0][0]


def with_eigenthings(network, batch, steps):
    operator = HessianOperator(network, [batch], supervised_loss(CRITERION))
    return float(lanczos(operator, k=1, max_iter=steps, which="LA", seed=0).eigenvalues[0])


def with_curvlinops(network, batch, setting):
    parameters = list(network.parameters())
    operator = HessianLinearOperator(network, CRITERION, parameters, [batch], check_deterministic=False).to_scipy()
    start = np.random.default_rng(0).normal(size=operator.shape[0])
    return scipy.sparse.linalg.eigsh(operator, 1, which="LA", ncv=setting[0], tol=setting[1], v0=start)[0][0]


def cheapest(solve, settings, truths, within=0.01):
    """The first setting that holds 1% at every point, its median time, and its worst error."""
    for setting in settings:
        torch.manual_seed(0)
        seconds, errors = [], []
        for point, truth in enumerate(truths):
            run = solve(point, setting)
            # The other framework's idle threads spin for a moment after their last work.
            time.sleep(0.1)
            began = time.perf_counter()
            errors.append(abs(run() / truth - 1))
            seconds.append(time.perf_counter() - began)
            if errors[-1] > within:
                break
        else:
            return setting, statistics.median(seconds), max(errors)
    return None, np.inf, errors[-1]


def compare(name, x, y):
    keras.utils.set_random_seed(0)
    model = getattr(workloads, name)()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    weights, networks = [], []
    for point in range(POINTS + 1):
        rows = slice(point * 8000, point * 8000 + 128 * STEPS_APART)
        model.fit(x[rows], y[rows], 128, verbose=0)
        weights.append(model.get_weights())
        networks.append(in_torch(model))
    probe = x[-ROWS:], y[-ROWS:]
    batch = torch.tensor(probe[0]).permute(0, 3, 1, 2).contiguous(), torch.tensor(probe[1]).long()

    began = time.perf_counter()
    hessian = gd7.Hessian(model, probe, ROWS, verbose=0)
    hessian.eigenpairs()
    first_call = time.perf_counter() - began
    truths = []
    for values in weights[1:]:
        model.set_weights(values)
        truths.append(hessian.eigenpairs(tol=1e-4).values[0])
    check = with_eigenthings(copy.deepcopy(networks[-1]).double(), (batch[0].double(), batch[1]), 16)
    assert abs(check / truths[-1] - 1) < 1e-3, "PyTorch in float64 disagrees about the true value"

    def cold(point, tol):
        model.set_weights(weights[point + 1])
        return lambda: hessian.eigenpairs(tol=tol).values[0]

    trackers = {}

    def tracked(point, tol):
        def at(values):
            model.set_weights(values)
            return hessian._objective.operator(hessian._layout.read())

        if point == 0:
            trackers[tol] = Tracker(0)
            trackers[tol].largest(at(weights[0]), tol)
        operator = at(weights[point + 1])
        return lambda: trackers[tol].largest(operator, tol).values[0]

    def peer(tool):
        return lambda point, setting: lambda: tool(networks[point + 1], batch, setting)

    results = {
        "PyHessian": cheapest(peer(with_pyhessian), [1e-2, 3e-3, 1e-3, 3e-4, 1e-4], truths),
        "hessian-eigenthings": cheapest(peer(with_eigenthings), range(4, 20), truths),
        "curvlinops": cheapest(peer(with_curvlinops), [(4, 0.1), (6, 0.1), (6, 0.05), (8, 0.05), (8, 0.01)], truths),
    }
    fastest = min(seconds for _, seconds, _ in results.values())
    results |= {
        "PyHessian, default": cheapest(peer(with_pyhessian), [1e-3], truths, within=np.inf),
        "keras-gd7, cold": cheapest(cold, [0.2, 0.1, 0.05, 0.02, 0.01], truths),
        "keras-gd7, cold, default": cheapest(cold, [0.01], truths),
        "keras-gd7, tracked": cheapest(tracked, [0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002], truths),
        "keras-gd7, tracked, default": cheapest(tracked, [0.002], truths, within=np.inf),
    }
    for tool, (setting, seconds, error) in results.items():
        print(f"| {name} | {tool} | {setting} | {1000 * seconds:.0f} | {error:.2%} | {fastest / seconds:.2f} |")
    one_off = first_call - results["keras-gd7, cold, default"][1]
    print(f"| {name} | keras-gd7, one-off tracing and self-check | | {1000 * one_off:.0f} | | |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(
        "| Model | Tool | Setting | ms | Worst error | Times faster than the fastest peer |\n|---|---|---|---|---|---|"
    )
    for name in sys.argv[1:] or ["mlp", "cnn"]:
        compare(name, *workloads.fashion_mnist()[0])
