"""Gauges at the training batch size: batch sharpness and the gradient noise scale."""

from __future__ import annotations

import itertools
import math

import numpy as np

from keras_gd7.measure.probe import Moment, Probe
from keras_gd7.spectral.trace import Estimate
from keras_gd7.spectral.vectors import Vector, dot, unit

_SMOOTHING_STEPS = 20
_GRADIENT_BYTES = 2**30


class MinibatchGauge:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._smoothed: tuple[int, np.ndarray] | None = None

    def __call__(self, moment: Moment) -> None:
        layout = self._probe.layout
        objectives = self._probe.batch_objectives[: max(2, _GRADIENT_BYTES // (4 * layout.size))]
        if not objectives:
            moment.notes["batch_sharpness"] = moment.notes["noise_scale"] = "A training batch is too large to sample."
            return
        gradients = [objective.loss_and_gradient(moment.weights)[1] for objective in objectives]
        if moment.curvature:
            quotients = []
            for objective, gradient in zip(objectives, gradients, strict=True):
                operator = objective.operator(moment.weights)
                operator = operator if moment.scale is None else operator.scaled(moment.scale)
                direction = unit(gradient if moment.scale is None else gradient * moment.scale)
                if dot(direction, direction) > 0.5:
                    quotients.append(dot(direction, operator.apply(direction)))
            self._sharpness(moment, quotients)
        if len(gradients) < 3:
            moment.notes["noise_scale"] = "Gradient noise needs three or more training batches."
            return
        gram = np.zeros((len(gradients),) * 2)
        for i, j in itertools.combinations_with_replacement(range(len(gradients)), 2):
            gram[i, j] = gram[j, i] = dot(gradients[i], gradients[j])
        self._noise(moment, gram)
        self._noise_loss(moment, gradients)

    def _sharpness(self, moment: Moment, quotients: list[float]) -> None:
        if not quotients or not np.isfinite(quotients).all():
            moment.notes["batch_sharpness"] = "The batches' gradients are zero or not finite."
            return
        estimate, sample = Estimate.mean_of(quotients), self._probe.sample
        error = 0.0 if sample.batch_size == sample.rows else estimate.error
        moment.fields.update(batch_sharpness=estimate.value, batch_sharpness_error=None if math.isnan(error) else error)
        stepping = moment.stepping
        if stepping is None or stepping.rule is None or stepping.rule.adaptive or not stepping.learning_rate > 0:
            moment.notes["batch_sharpness_band"] = "Where batch sharpness settles is not known for this optimizer."
        else:
            ends = (2 / stepping.rule.amplification, stepping.rule.threshold)
            moment.fields["batch_sharpness_band"] = tuple(sorted(end / stepping.learning_rate for end in ends))

    def _noise_loss(self, moment: Moment, gradients: list[Vector]) -> None:
        stepping, sample = moment.stepping, self._probe.sample
        if stepping is None or stepping.rule is None or not stepping.ready:
            return
        mean = sum(gradients[1:], gradients[0]) / len(gradients)
        gaps = (gradient - mean if moment.scale is None else (gradient - mean) * moment.scale for gradient in gradients)
        variance = sum(dot(gap, gap) for gap in gaps) / (len(gradients) - 1)
        unseen = 1 - sample.batch_size / sample.rows if sample.rows else 1.0
        moment.fields["noise_loss"] = stepping.learning_rate * stepping.rule.amplification * unseen * variance / 4

    def _noise(self, moment: Moment, gram: np.ndarray) -> None:
        sample = self._probe.sample
        signal, noise = signal_and_noise(gram, sample.batch_size, sample.rows)
        without_one = [np.delete(np.delete(gram, index, 0), index, 1) for index in range(len(gram))]
        jackknife = [signal_and_noise(part, sample.batch_size, sample.rows)[0] for part in without_one]
        now = np.array([signal, noise, math.sqrt((len(gram) - 1) * np.var(jackknife))])
        if not (np.isfinite(now).all() and noise > 0):
            moment.notes["noise_scale"] = "The batches' gradients are equal or not finite."
            return
        if self._smoothed is not None:
            kept = 0.5 * math.exp(-abs(moment.step - self._smoothed[0]) / _SMOOTHING_STEPS)
            now = kept * self._smoothed[1] + (1 - kept) * now
        self._smoothed = moment.step, now
        signal, noise, error = now.tolist()
        uncertain = signal <= 2 * error
        if (divisor := max(signal, 0.0) + 2 * error if uncertain else signal) > 0:
            moment.fields.update(noise_scale=noise / divisor, noise_scale_is_lower_bound=uncertain)


def signal_and_noise(gram: np.ndarray, batch_size: int, rows: int | None) -> tuple[float, float]:
    """Unbiased ‖G‖² and trΣ from the inner products of gradients on disjoint batches."""
    count = len(gram)
    between = (gram.sum() - np.trace(gram)) / (count * (count - 1))
    noise = batch_size * (np.trace(gram) / count - between)
    # Disjoint batches of a finite data set are slightly anticorrelated.
    return (between + noise / rows, noise * (rows - 1) / rows) if rows else (between, noise)
