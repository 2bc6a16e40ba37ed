"""The budget, on a simulated clock."""

import math

import pytest

from keras_gd7.recording.pace import BudgetPace, Stopwatch

COSTS = {"core": 0.15, "minibatch": 0.1, "signal": 0.05, "spectrum": 1.0}
GAUGES = list(COSTS)[1:]


def simulate(steps, planned, budget=0.05, step_seconds=0.014, tracing=2.0):
    now = [0.0]
    stopwatch = Stopwatch(lambda: now[0])
    pace, records, turns = BudgetPace(budget, stopwatch), [0], []

    def spend(seconds):
        with stopwatch:
            now[0] += seconds

    spend(tracing + 0.3)
    due, measures = pace.plan(0, 0, planned, COSTS)
    for step in range(1, steps):
        now[0] += step_seconds + (step == 1)
        if step >= due:
            if measures:
                turns += (chosen := pace.gauges(GAUGES, COSTS))
                spend(COSTS["core"] + sum(COSTS[name] for name in chosen))
                records.append(step)
            due, measures = pace.plan(step, records[-1], planned - step, COSTS)
    spend(0.3 + pace.affords_last_spectrum(COSTS) * COSTS["spectrum"])
    return stopwatch.spent / now[0], records, turns


@pytest.mark.parametrize(("steps", "planned"), [(9000, 9000), (9000, math.inf), (9000, 10**6), (100_000, 100_000)])
@pytest.mark.parametrize("budget", [0.05, 0.2])
def test_a_run_of_two_minutes_or_more_spends_most_of_its_budget_and_no_more(steps, planned, budget):
    assert 0.7 * budget < simulate(steps, planned, budget)[0] <= budget


def test_every_gauge_gets_its_turn():
    assert set(simulate(100_000, 100_000)[2]) == set(GAUGES)


def test_a_short_run_still_gets_records_in_between():
    assert len(simulate(2000, 2000)[1]) >= 3
