"""Causes that lie in the layers and their weights."""

from __future__ import annotations

import math

from keras_gd7.diagnosis.evidence import Evidence
from tb_plugin.records import Finding, LayerRecord, Record, Signal

_HE = "`kernel_initializer=gd7.initializers.He()`"


def weights_not_updated(run: Evidence) -> Finding | None:
    signal = run.signal
    if signal.left_out:
        return run.finding(
            "weights_not_updated",
            "warning",
            signal.left_out[0],
            f"The optimizer does not update {_names(signal.left_out)} ({signal.idle_share:.0%} of the trainable "
            "weights), as happens when layers are unfrozen after `compile`.",
            "Call `model.compile(...)` again, with a new optimizer, after changing `trainable`.",
        )
    # Dead units and underflow stop a gradient too.
    blocked = any(layer.dead_share == 1 for layer in run.gauged.layers.values()) or _shrinkage(run.gauged) < 1e-8
    if not signal.cut_off or blocked:
        return None
    return run.finding(
        "weights_not_updated",
        "warning" if signal.idle_share > 0.1 or run.poor(0.5) else "info",
        signal.cut_off[0],
        f"No gradient reaches {_names(signal.cut_off)} ({signal.idle_share:.0%} of the trainable weights), at these "
        "weights or at others.",
        "Remove the `stop_gradient`, rounding or `argmax` on the way to the loss, or use the layer's output. If this "
        "is meant, set `trainable=False`.",
    )


def symmetric_units(run: Evidence) -> Finding | None:
    for name, layer in run.gauged.layers.items():
        share = min(layer.duplicate_share or 0.0, run.start.layers.get(name, LayerRecord()).duplicate_share or 0.0)
        # Outputs of absent classes look alike, and a zero layer on a side branch waits for its first gradient.
        sure = run.signal.chain or bool(layer.weight_norm and layer.gradient_norm) or run.poor(0.5)
        if share >= 0.5 and sure and name != run.signal.last_layer:
            return run.finding(
                "symmetric_units",
                "warning",
                name,
                f"{share:.0%} of the units of {name!r} repeat another in weights and in gradient, so they stay copies.",
                f"Start from random weights, not constants: {_HE}.",
            )
    return None


def dead_shares(run: Evidence, record: Record) -> dict[str, float]:
    """By layer. A frozen backbone and the output do not count."""
    names, first, last = list(record.layers), run.signal.first_layer, run.signal.last_layer
    hidden = names[names.index(first) : names.index(last)] if first in names and last in names else []
    return {name: record.layers[name].dead_share or 0.0 for name in hidden}


def _dead_layer(run: Evidence, record: Record) -> tuple[str, float] | None:
    return next(((name, share) for name, share in dead_shares(run, record).items() if share >= 0.85), None)


def dead_units(run: Evidence) -> Finding | None:
    dead = _dead_layer(run, run.gauged)
    if dead is None:
        return None
    name, share = dead
    from_the_start = _dead_layer(run, run.start) is not None
    harmful = run.poor(0.5) or (from_the_start and run.signal.chain and not run.level < 0.5)
    return run.finding(
        "dead_units",
        "warning" if harmful else "info",
        name,
        f"{share:.0%} of the units of {name!r} are inactive or saturated on every row, and get no gradient.",
        f'Start it from {_HE} and zero biases, or use `activation="leaky_relu"`.',
    )


def _shrinkage(record: Record) -> float:
    signal = record.signal or Signal()
    if signal.depth < 3 or not signal.first_spread or signal.last_spread is None:
        return math.nan
    # No signal at all is underflow, unless a layer starts at zero on purpose.
    hidden = (layer for name, layer in record.layers.items() if name != signal.last_layer)
    if not signal.last_spread and any(layer.weight_norm == 0 for layer in hidden):
        return math.nan
    return signal.last_spread / min(signal.first_spread, 1.0)


def _growth(signal: Signal) -> float:
    if signal.depth < 3 or not signal.first_spread or signal.last_spread is None:
        return math.nan
    spread = math.inf if math.isnan(signal.last_spread) else signal.last_spread
    return spread / max(signal.first_spread, 1.0)


def _gradient_ratio(record: Record, signal: Signal) -> float:
    """The first kernel's gradient over the last one's."""
    first, last = (record.layers.get(name or "", LayerRecord()) for name in (signal.first_layer, signal.last_layer))
    return first.gradient_norm / last.gradient_norm if first.gradient_norm and last.gradient_norm else math.nan


def vanishing_gradients(run: Evidence) -> Finding | None:
    """Judged at the first weights and again now, since training often restores a weak signal."""
    first = run.start.signal or Signal()
    shrinkage = max(_shrinkage(run.start), _shrinkage(run.gauged))
    if not shrinkage < 0.03 or not run.level_of(run.start.loss) > 0.8 or _dead_layer(run, run.start):
        return None
    certain = shrinkage < (1e-5 if run.now.setup.adaptive else 1e-3)
    return run.finding(
        "vanishing_gradients",
        "warning" if certain or run.poor(0.8) else "info",
        first.first_layer,
        f"The signal fades through {first.depth} layers: rows differ by {first.first_spread:.2g} at "
        f"{first.first_layer!r} and by {run.signal.last_spread:.2g} at {first.last_layer!r}, so gradients are tiny.",
        f"Use ReLU with {_HE}, or add `gd7.layers.BatchNormalization()` or skip connections.",
    )


def exploding_gradients(run: Evidence) -> Finding | None:
    """Judged at the first weights, because too high a rate blows the signal up as well."""
    first = run.start.signal or Signal()
    growth, ratio = _growth(first), _gradient_ratio(run.start, first)
    if run.level < 0.5 or not (growth > 30 or ratio > 1000):
        return None
    evidence = (
        f"The signal grows through {first.depth} layers: rows differ by {first.first_spread:.2g} at "
        f"{first.first_layer!r} and by {first.last_spread:.2g} at {first.last_layer!r}."
        if growth > 30
        else f"The gradient grows {ratio:.2g} times on its way back from {first.last_layer!r} to {first.first_layer!r}."
    )
    certain = growth > 30 and not run.level_of(run.start.loss) < 20
    return run.finding(
        "exploding_gradients",
        "warning" if certain or run.poor(0.8) else "info",
        first.last_layer if growth > 30 else first.first_layer,
        evidence,
        f"Start from smaller weights ({_HE}), or add normalization layers and give the optimizer `clipnorm=1.0`.",
    )


def stale_batch_statistics(run: Evidence) -> Finding | None:
    record = run.gauged
    training, inference = run.level_of(record.loss), run.level_of(record.inference_loss)
    # Moving averages lag in every young run, which matters only if it ends that way.
    settled = run.now.final or run.steps >= 2000
    if not (run.signal.batch_norm and settled and training < 0.8 and inference > max(2 * training, training + 0.2)):
        return None
    return run.finding(
        "stale_batch_statistics",
        "warning",
        run.signal.batch_norm,
        f"On the same rows the loss is {record.loss:.3g} in training and {record.inference_loss:.3g} in inference: "
        "batch norm's moving averages do not fit the weights.",
        "Call `gd7.recalibrate(model, x)` before predicting, or give those layers `momentum=0.9`.",
    )


def saddle_point(run: Evidence) -> Finding | None:
    record = run.gauged
    lowest, largest = record.lowest_curvature, record.sharpness
    if lowest is None or largest is None or not lowest < -max(0.01 * abs(largest), 1e-4 * abs(record.loss or 0.0)):
        return None
    # Equal units that have drifted onto a saddle are still the cause.
    if run.level < 0.8 or (run.start.lowest_curvature is None and symmetric_units(run)):
        return None
    return run.finding(
        "saddle_point",
        # Any gradient at all grows exponentially along the way down.
        "warning" if not record.gradient_norm or run.poor(0.8) else "info",
        None,
        f"The gradient is {record.gradient_norm:.2g}, yet the loss curves down (an eigenvalue of {lowest:.2g} or "
        "less): the weights sit on a saddle, as they do when factors of a product all start at zero.",
        f"Start from random weights: {_HE}, or the layer's default initializer.",
    )


def _names(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names[:3])) + (" and more" if len(names) > 3 else "")
