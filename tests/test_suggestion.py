import random

import keras
import numpy as np
import pytest

import keras_gd7 as gd7
from tests.control.problems import LEAST_LOSS, LIMIT, X, Y, everything, fit, linear, linear_loss, network


@pytest.mark.parametrize("scale", [1e-2, 1e3])
def test_the_rate_is_stable_and_fast_at_any_scale_of_the_inputs(scale):
    model, data = linear(keras.optimizers.SGD(7.0)), (scale * X, Y)
    rate = gd7.suggest_learning_rate(model, data, 64, trial_steps=30)
    assert type(rate) is float and LIMIT / 20 < rate * scale**2 < LIMIT
    model.optimizer.learning_rate = rate
    fit(model, [], 1, (np.tile(data[0], (40, 1)), np.tile(Y, (40, 1))), 64)
    model.set_weights([scale * model.get_weights()[0]])
    assert linear_loss(model) == pytest.approx(LEAST_LOSS, rel=0.03)


def test_weights_optimizer_and_random_state_stay_as_they_were():
    class NoConfig(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01

    model = network(keras.optimizers.Adam(NoConfig()), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1))
    fit(model, [], 1)

    def state():
        values = [*everything(model), *(variable.numpy() for variable in model.variables), np.random.get_state()[1]]
        return [value.tolist() for value in values], random.getstate(), float(model.optimizer.learning_rate)

    before = state()
    assert gd7.suggest_learning_rate(model, (X, Y), 8, trial_steps=10) > 0
    assert state() == before


def test_what_no_rate_can_train_is_named():
    model, x = linear(keras.optimizers.SGD()), X.copy()
    x[7, 1] = np.inf
    with pytest.raises(ValueError, match="inputs hold inf at row 7, column 1"):
        gd7.suggest_learning_rate(model, (x, Y), 8)
    with pytest.raises(ValueError, match="gradient is zero"):
        gd7.suggest_learning_rate(model, (0 * X, Y), 8)
    with pytest.raises(ValueError, match="`trial_steps` must be"):
        gd7.suggest_learning_rate(model, (X, Y), 8, trial_steps=2)
    with pytest.raises(ValueError, match="not compiled"):
        gd7.suggest_learning_rate(keras.Sequential([keras.layers.Dense(1)]), (X, Y), 8)
