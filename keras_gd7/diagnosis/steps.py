"""Causes that lie in the size of the steps. Each needs a run that is going badly: a ratio alone is never an alarm."""

from __future__ import annotations

import math

from keras_gd7.diagnosis.evidence import Evidence, reach, rounded
from keras_gd7.diagnosis.network import dead_shares
from tb_plugin.records import Finding, Record

_SMALL_BATCH = 8
# Adaptive methods move each weight by about their rate, so good rates vary little from model to model.
_USUAL_ADAPTIVE_RATE = 0.003


def batch_too_small(run: Evidence) -> Finding | None:
    setup = run.now.setup
    if setup.batch_size is None or setup.batch_size > _SMALL_BATCH or setup.batch_size_estimated:
        return None
    # If the whole data's curvature forbade this rate from the start, a larger batch would not help.
    if (run.start.stability_ratio or 0.0) > 2 or not (evidence := _harm(run)):
        return None
    if setup.adaptive and run.peak_rate > 10 * _USUAL_ADAPTIVE_RATE:
        return None
    return run.finding(
        "batch_too_small",
        "error" if run.blown_up else "warning",
        None,
        f"{evidence}, with batches of only {setup.batch_size}.",
        f"Start again with batch_size=32, or if memory forbids, with a rate of {rounded(run.peak_rate / 10)}.",
    )


def learning_rate_too_high(run: Evidence) -> Finding | None:
    if not (evidence := _harm(run)):
        return None
    rate = run.peak_rate / (10 if run.blown_up or run.level > 0.8 else 4)
    if run.now.setup.adaptive:
        rate = min(rate, 3 * _USUAL_ADAPTIVE_RATE)
    elif reach(run.start) > 0:
        rate = min(rate, 0.5 * (run.start.learning_rate or math.inf) / reach(run.start))
    return run.finding(
        "learning_rate_too_high",
        "error" if run.blown_up else "warning",
        None,
        f"{evidence}, at a learning rate of {run.peak_rate:.3g}.",
        f"Start again with learning_rate={rounded(rate)}, or add `gd7.callbacks.StabilityGuard`.",
    )


def _harm(run: Evidence) -> str | None:
    """What steps that are too large have done to the run, if anything."""
    first, now = run.start.loss, run.now.loss
    if first is None or now is None or not (run.steps and run.peak_rate > 0 and math.isfinite(first)):
        return None
    if run.blown_up:
        return f"The loss went from {first:.3g} to {now:.3g}"
    if not run.poor(0.15):
        return None
    before = dead_shares(run, run.start)
    for name, share in dead_shares(run, run.gauged).items():
        # The more of a layer has died, or the larger the steps, the less harm it takes to blame them.
        harmful = share >= 0.5 if run.level > 0.75 else share >= 0.75 and run.level > 0.4
        harmful |= share >= 0.65 and run.level > 0.3 and reach(run.sampled) > 1
        if harmful and share - before.get(name, 0.0) > 0.4:
            return f"{share:.0%} of the units of {name!r} have died and the loss stays at {now:.3g}"
    growth = _weight_norm(run.now) / (_weight_norm(run.start) or math.nan)
    peak = max(run.course.losses, default=first)
    if run.poor(0.8) and (growth > 5 or peak > 3 * max(first, run.chance or 0.0)) and not reach(run.sampled) < 1e-3:
        return (
            f"The loss rose to {peak:.3g} and stays at {now:.3g}, and the weights' norm is {growth:.2g} times its first"
        )
    # Noise costs nothing until the end, as a schedule or a callback may still lower the rate.
    lasting = run.now.final or (run.level > 0.6 and not run.now.setup.scheduled)
    if lasting and run.noise > (0.3 if run.fall > 0.15 else 0.15):
        return f"The loss bounces around {now:.3g}, and gradient noise accounts for about {run.sampled.noise_loss:.2g}"
    unstable = (run.start.stability_ratio or 0.0) > 1 and reach(run.sampled) > 0.8
    unstable &= run.fall < (0.05 if reach(run.sampled) > 1.2 else -0.05)
    if (run.poor(0.5) and unstable) or (run.poor(0.8) and reach(run.sampled) > 1.5 and not run.fall > 0.05):
        return f"The loss bounces around {now:.3g}, with steps {reach(run.sampled):.2g} times the stable size"
    return None


def _weight_norm(record: Record) -> float:
    return math.hypot(*(layer.weight_norm or 0.0 for layer in record.layers.values()))


def step_size_collapsed(run: Evidence) -> Finding | None:
    if not run.poor(0.25):
        return None
    if run.now.setup.optimizer == "Adagrad":
        return _adagrad_collapsed(run)
    rates, losses = run.course.rates, (run.start.loss, *run.course.losses)
    useful = max((index for index, rate in enumerate(rates) if rate >= 0.05 * run.peak_rate), default=-1)
    if 2 * (useful + 1) > len(rates) or not run.rate < 0.01 * run.peak_rate or not reach(run.sampled) < 0.01:
        return None
    # A rate that was lowered because the loss had stopped falling has done no harm.
    fall = run.level_of(losses[max(useful, 0)]) - run.level_of(losses[useful + 2])
    if not ((fall > 0.1 or run.level > 0.9) and _slopes(run)):
        return None
    step = run.course.steps[max(useful, 0)]
    return run.finding(
        "step_size_collapsed",
        "warning",
        None,
        f"The learning rate fell from {run.peak_rate:.3g} to under 5% of that by step {step}, and is now "
        f"{run.rate:.2g}. The loss stopped at {run.now.loss:.3g} with its gradient still pointing down.",
        f"Hold learning_rate={rounded(run.peak_rate)}, or decay it over the whole run"
        + (f" (`decay_steps={planned}`)." if (planned := run.now.setup.planned_steps) else "."),
    )


def _adagrad_collapsed(run: Evidence) -> Finding | None:
    # Keras starts the sum at 0.1. While that start rules it, the rate was too low all along.
    effective = run.now.effective_learning_rate
    if effective is None or not _is_slow(run) or math.isclose(effective, run.rate / math.sqrt(0.1), rel_tol=0.1):
        return None
    return run.finding(
        "step_size_collapsed",
        "warning",
        None,
        f"Adagrad's growing sum has shrunk the steps to {reach(run.sampled):.2%} of what the curvature allows, with "
        f"the loss still at {run.now.loss:.3g}.",
        f"Use learning_rate={rounded(10 * run.peak_rate)}, or RMSprop or Adam, which forget old gradients.",
    )


def learning_rate_too_low(run: Evidence) -> Finding | None:
    if not _is_slow(run):
        return None
    share = _peak_reach(run)
    # Curvature grows as training gets going, so the advice takes only part of the room.
    rate = run.peak_rate * min(max(0.1 / share, 3), 1000)
    if run.now.setup.adaptive:
        rate = min(rate, max(_USUAL_ADAPTIVE_RATE, 4 * run.peak_rate))
    return run.finding(
        "learning_rate_too_low",
        "warning",
        None,
        f"In {run.steps:,} steps the loss went from {run.start.loss:.3g} to {run.now.loss:.3g} and has not settled. "
        f"A rate of {run.peak_rate:.3g} takes {100 * share:.2g}% of the step that curvature and noise allow.",
        f"Use learning_rate={rounded(rate)}.",
    )


def _peak_reach(run: Evidence) -> float:
    """The step at the run's highest rate, as a share of what curvature and noise allow."""
    record = run.sampled
    if not (record.learning_rate and record.loss):
        return math.nan
    # A loss with kinks, such as the absolute error, has little curvature. Noise is what limits its rate.
    return max(reach(record), 5 * (record.noise_loss or 0.0) / abs(record.loss)) * run.peak_rate / record.learning_rate


def _bounces(run: Evidence) -> bool:
    """Whether full-batch steps gain far less than the gradient promises, as they do across a kink."""
    now = run.now
    if now.setup.batch_size != now.setup.rows or not (run.halves and now.effective_learning_rate and now.gradient_norm):
        return False
    promised = now.effective_learning_rate * now.gradient_norm**2 * run.steps / 4
    return run.halves[0] - run.halves[1] < 0.1 * promised


def _is_slow(run: Evidence) -> bool:
    # Steps that are still to come are as good as a larger rate.
    planned = 0 if run.now.final else (run.now.setup.planned_steps or 0) - run.course.first_step
    share = _peak_reach(run) * max(1.0, planned / max(run.steps, 1))
    if run.warming_up or _bounces(run) or not (run.poor(0.2) and 0 < share < 0.5):
        return False
    began = run.level_of(run.start.loss)
    if share < 0.2 and began > 0.8 and run.level > (0.75 if share < 0.01 else 0.8) and _slopes(run):
        return True
    # Loss falls about evenly in the logarithm of time, and a larger rate buys time.
    pace = run.level * run.fall if began - run.level > 0.1 else 0.0
    # A run that ends in full descent, with next to no noise, had room whatever its sharpness has risen to.
    cut_short = run.now.final and pace > 0.028 and run.noise < 0.02 * run.level
    return cut_short or (share < 0.2 and pace * math.log(0.5 / share) > 0.05)


def _slopes(run: Evidence) -> bool:
    """Whether the whole data's gradient can be told from zero."""
    if run.sampled.noise_scale is not None and not run.sampled.noise_scale_is_lower_bound:
        return True
    first, now = run.start.gradient_norm, run.now.gradient_norm
    if run.now.setup.probe_rows != run.now.setup.rows:
        return run.level > 0.97 or run.fall > 0.02
    return bool(first and now and now > 0.2 * first) or run.fall > 2e-4


def ill_conditioned(run: Evidence) -> Finding | None:
    now, setup = run.now, run.now.setup
    plain = setup.adaptive is False and not setup.momentum
    if not (plain and run.poor(0.01) and 0.2 <= (now.stability_ratio or 0.0) < 1.2 and run.fall > 0.005):
        return None
    # In a valley the gradient has left the steep direction, and noise is not what holds the loss up.
    along = run.sampled.batch_sharpness if setup.batch_size == setup.rows else None
    if along is None or now.sharpness is None or not abs(along) < 0.05 * now.sharpness:
        return None
    return run.finding(
        "ill_conditioned",
        "warning" if run.level > 0.3 and run.level * run.fall > 0.008 else "info",
        None,
        f"The loss creeps along a narrow valley: the curvature is {now.sharpness:.3g} across it, which caps the "
        f"rate, and {along:.2g} along the gradient.",
        "Give the optimizer momentum=0.9 at the same rate, or decorrelate the inputs.",
    )
