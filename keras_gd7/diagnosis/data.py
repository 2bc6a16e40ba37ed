"""Causes that lie in the data."""

from __future__ import annotations

import math

from keras_gd7.diagnosis.evidence import Evidence
from tb_plugin.records import Finding


def non_finite_data(run: Evidence) -> Finding | None:
    data = run.data
    if data.non_finite is None:
        return None
    return run.finding(
        "non_finite_data",
        "error",
        None,
        f"The data is not finite: {data.non_finite} ({data.non_finite_rows:,} of the {data.rows_read:,} rows read "
        "have such a value). One update on such a row turns the weights to NaN.",
        "Drop those rows or fill the values, for example with `np.nan_to_num`, and start from fresh weights.",
    )


def unscaled_inputs(run: Evidence) -> Finding | None:
    scale = run.data.inputs
    if scale is None:
        return None
    size = math.hypot(scale.mean, scale.deviation)
    # How far the features are from unit scale, and how far the largest is from the variation in the others.
    overall = 1.0 if scale.normalized_after else max(size, 0.3 / size)
    uneven = min(size, size / scale.typical_deviation) if scale.typical_deviation else 1.0
    distance = max(overall, uneven)
    if distance < 20:
        return None
    # An adaptive optimizer shrugs off a shared scale if something further on keeps the outputs in range.
    absorbed = run.now.setup.adaptive and uneven < 50 and run.level_of(run.start.loss) < 3
    return run.finding(
        "unscaled_inputs",
        _severity(run, certain=distance > 50 and (not absorbed or run.poor(0.3))),
        scale.layer,
        f"Features reach {scale.layer!r} far from unit scale. The largest, {scale.column}, has mean {scale.mean:.3g} "
        f"and standard deviation {scale.deviation:.3g}; the median deviation is {scale.typical_deviation:.3g}.",
        "Standardize them: `norm = gd7.layers.DataNormalization(); norm.adapt(x)`, as the model's first layer.",
    )


def unscaled_targets(run: Evidence) -> Finding | None:
    scale = run.data.targets
    if scale is None:
        return None
    spread = f"The targets have mean {scale.mean:.3g} and standard deviation {scale.deviation:.3g}"
    if scale.out_of_range > 0.2:
        return run.finding(
            "unscaled_targets",
            "warning",
            scale.layer,
            f"{spread}, and {scale.out_of_range:.0%} lie outside the range of the activation of {scale.layer!r}.",
            "Give that layer `activation=None`, or scale the targets into its range.",
        )
    distance = math.hypot(scale.offset, scale.deviation) / max(scale.output_deviation, 1.0)
    drowned = 0 < scale.deviation < 0.01 * min(scale.output_deviation, 1.0) and run.poor(1.0)
    if distance < 20 and not drowned:
        return None
    return run.finding(
        "unscaled_targets",
        _severity(run, certain=distance > 1000),
        scale.layer,
        f"{spread}, while the outputs began {scale.offset:.3g} from that mean and vary by about "
        f"{scale.output_deviation:.2g}.",
        "Train on `(y - y.mean(0)) / y.std(0)`, and undo that on the predictions.",
    )


def unshuffled_data(run: Evidence) -> Finding | None:
    share = run.data.sortedness
    if share is None or share < 0.5:
        return None
    return run.finding(
        "unshuffled_data",
        "warning",
        None,
        f"The batches are not fair samples: {share:.0%} of the targets' variance lies between batches, where "
        "shuffled data has none. Each update undoes those before it.",
        "Pass `shuffle=True` with arrays, or call `dataset.shuffle(number_of_rows)` before `batch`.",
    )


def _severity(run: Evidence, certain: bool) -> str:
    """A doubtful scale is blamed only for a run that goes badly, and no scale for a model that already fits."""
    return "warning" if run.poor(0.5) or (certain and not run.level < 0.05) else "info"
