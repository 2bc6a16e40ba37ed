"""Each example runs, at a small size, and shows what its first line says."""

import runpy
from pathlib import Path

import matplotlib
import numpy as np
import pytest

matplotlib.use("agg")
pytestmark = pytest.mark.tensorflow_only


@pytest.fixture
def run(tmp_path):
    def run(name, **sizes):
        picture = tmp_path / "picture.png"
        results = runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py")["main"](picture, **sizes)
        assert matplotlib.pyplot.imread(picture).std() > 0.05
        matplotlib.pyplot.close("all")
        return results

    return run


def test_batch_sizes(run):
    whole, mini, single, unshuffled = run("batch_sizes", epochs=2).values()
    assert 3 * max(mini, single) < min(whole, unshuffled)


def test_gradient_cost(run):
    values, conjugate, momentum = run("gradient_cost", sizes=(4, 16)).values()
    assert values[1] > 4 * values[0]
    assert values[1] > 20 * max(conjugate[1], momentum[1])


def test_narrow_valley(run):
    measured, predicted = np.transpose(list(run("narrow_valley").values()))
    np.testing.assert_allclose(measured, predicted, rtol=1e-3)


def test_decaying_rates(run):
    excess = run("decaying_rates", epochs=6)
    assert 20 * max(excess["linear"], excess["power law"], excess["exponential"]) < excess["constant"]
    assert excess["Adagrad"] > 1000 * excess["RMSprop"]


def test_random_starts(run):
    test_accuracies, chosen, escaped = run("random_starts", starts=3, epochs=5)
    assert test_accuracies[chosen] > test_accuracies.mean()
    assert escaped[1] > 0.5
    assert escaped[64] == 0


def test_deep_networks(run):
    results = run("deep_networks", batch_sizes=(2,), epochs=2)
    vanishing, steady, exploding, *normalized = (value for name, value in results.items() if name.startswith("signal"))
    assert vanishing < 1e-3 < 1e3 < exploding
    assert all(0.3 < growth < 3 for growth in (steady, *normalized))
    plain, batch_normalized = (value for name, value in results.items() if name.startswith("sharpness"))
    assert plain > 10 * batch_normalized
    assert results["accuracy at batch size 2: layer norm"] > results["accuracy at batch size 2: batch norm"] + 0.03
    assert results["accuracy of a recurrent cell: layer norm"] > results["accuracy of a recurrent cell: plain"] + 0.1


def test_wild_scales(run):
    (raw_condition, raw_losses), (condition, losses) = run("wild_scales", steps=5).values()
    assert raw_condition > 1e12
    assert condition < 1.2
    assert losses[-1] < raw_losses[-1] / 100
