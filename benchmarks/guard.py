"""Accuracy of `StabilityGuard` and `suggest_learning_rate` against a sweep, or with `--time` the guard's cost."""

import argparse
import contextlib
import io
import math
import shelve
import statistics
import tempfile
import time
from pathlib import Path

import keras
import workloads
from guard_cases import MODELS, OPTIMIZERS, Case

import keras_gd7 as gd7

MULTIPLES = (1, 3, 10, 30, 100, 1000)
SEEDS = {"tuning": 0, "held-out": 10}


def sweep(case, seed):
    """The best constant rate and its accuracy, and that rate's accuracy on two other seeds."""
    accuracy, rate = max((a, rate) for rate in case.rates if not math.isnan(a := case.accuracy(rate, seed)))
    return {"rate": rate, "best": accuracy, "others": [case.accuracy(rate, seed + more) for more in (1, 2)]}


def measure(name, optimizer, seed, cache):
    case, key = Case(name, optimizer), f"{keras.backend.backend()}/{name}/{optimizer}/{seed}"
    if key not in cache:
        cache[key] = sweep(case, seed)
    result = {**cache[key], "guarded": [], "rollbacks": 0}
    # Halfway from always guessing one class to the best is what counts as collapsed.
    result["floor"] = (case.chance + result["best"]) / 2
    guard = gd7.callbacks.StabilityGuard(case.data)
    for multiple in MULTIPLES:
        with contextlib.redirect_stdout(io.StringIO()):
            result["guarded"].append(case.accuracy(multiple * result["rate"], seed, [guard]))
        result["rollbacks"] += sum(intervention.kind == "rollback" for intervention in guard.interventions)
        if multiple == 1:
            result["untouched"] = not guard.interventions
    case.reset(seed)
    result["suggested"] = gd7.suggest_learning_rate(case.model, case.data, case.batch_size)
    result["followed"] = case.accuracy(result["suggested"], seed)
    return result


def within_noise(result):
    """No more than two standard deviations below the mean of three unguarded seeds."""
    seeds = [a for a in (result["best"], *result["others"]) if a >= result["floor"]]
    spread = statistics.stdev(seeds) if len(seeds) > 1 else 0.0
    return result["guarded"][0] >= statistics.mean(seeds) - 2 * spread


def accuracy_tables(group, models, cache):
    multiples = " | ".join(f"{multiple}×" for multiple in MULTIPLES)
    print(f"| Model | Optimizer | Best rate | Best | Other seeds | {multiples} | Suggested | Its accuracy |")
    print("|---" * (7 + len(MULTIPLES)) + "|")
    results = []
    for name in models or MODELS[group]:
        for optimizer in OPTIMIZERS:
            results.append(r := measure(name, optimizer, SEEDS[group], cache))
            others, guarded = (", ".join(f"{a:.3f}" for a in r[key]) for key in ("others", "guarded"))
            cells = [name, optimizer, f"{r['rate']:.2g}", f"{r['best']:.3f}", others, *guarded.split(", ")]
            print(f"| {' | '.join(cells)} | {r['suggested']:.2g} | {r['followed']:.3f} |", flush=True)
    runs = [(accuracy, r) for r in results for accuracy in r["guarded"]]
    counts = {
        "Suggested rate: diverged or collapsed": [not r["followed"] >= r["floor"] for r in results],
        "Suggested rate: within 2 points of the best": [r["followed"] >= r["best"] - 0.02 for r in results],
        "Guard: diverged or collapsed": [not accuracy >= r["floor"] for accuracy, r in runs],
        "Guard: within 3 points of the best": [accuracy >= r["best"] - 0.03 for accuracy, r in runs],
        "Guard at the best rate: within seed noise, or better": [within_noise(r) for r in results],
        "Guard at the best rate: no intervention": [r["untouched"] for r in results],
    }
    print(f"\n| {group.capitalize()} models, {keras.backend.backend()} | Runs | Share |\n|---|---|---|")
    for label, outcomes in counts.items():
        print(f"| {label} | {sum(outcomes)} of {len(outcomes)} | {sum(outcomes) / len(outcomes):.0%} |")
    print(f"\nRollbacks in all: {sum(r['rollbacks'] for r in results)}")


class TimedGuard(gd7.callbacks.StabilityGuard):
    seconds = 0.0


def _timed(hook):
    def timed(self, *arguments, **keywords):
        began = time.perf_counter()
        getattr(gd7.callbacks.StabilityGuard, hook)(self, *arguments, **keywords)
        self.seconds += time.perf_counter() - began

    return timed


for hook in (name for name in vars(gd7.callbacks.StabilityGuard) if name.startswith("on_")):
    setattr(TimedGuard, hook, _timed(hook))


def time_table(seconds):
    """Well-tuned runs. A twin model first finds how many steps fill `seconds`."""
    (x, y), _ = workloads.fashion_mnist()
    print("| Model | Steps | Training | In the guard | More time | Interventions |\n|---|---|---|---|---|---|")
    for build in (workloads.mlp, workloads.cnn):
        keras.utils.set_random_seed(0)
        twin, model = build(), build()
        for each in (twin, model):
            each.compile(keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        for _ in range(2):
            began = time.perf_counter()
            twin.fit(x[:12_800], y[:12_800], 128, verbose=0)
        wanted = 1.1 * seconds * 100 / (time.perf_counter() - began)
        epochs = math.ceil(wanted / (len(x) // 128))
        rows = 128 * int(wanted / epochs)
        guard = TimedGuard((x[:rows], y[:rows]))
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            model.fit(x[:rows], y[:rows], 128, epochs, verbose=0, callbacks=[guard])
        training = time.perf_counter() - began - guard.seconds
        cells = f"{epochs * rows // 128} | {training:.0f} s | {guard.seconds:.1f} s | {guard.seconds / training:.1%}"
        print(f"| {model.name} | {cells} | {', '.join(i.kind for i in guard.interventions) or 'none'} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", choices=MODELS, default="held-out")
    parser.add_argument("--model", action="append", help="only this model of the group; may be repeated")
    parser.add_argument("--cache", type=Path, help="a file that keeps the sweeps between runs")
    parser.add_argument("--time", type=float, nargs="?", const=60.0, metavar="SECONDS", help="the length of each run")
    options = parser.parse_args()
    if options.time:
        time_table(options.time)
        return
    with tempfile.TemporaryDirectory() as folder, shelve.open(str(options.cache or Path(folder, "sweeps"))) as cache:
        accuracy_tables(options.group, options.model, cache)


if __name__ == "__main__":
    main()
