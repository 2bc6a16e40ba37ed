"""One measurement of a model in training: the numbers of every record, then the gauges whose turn it is."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import keras
import numpy as np

from keras_gd7.measure import soundness, survey
from keras_gd7.measure.batches import split
from keras_gd7.measure.layout import Weights
from keras_gd7.measure.minibatch import MinibatchGauge
from keras_gd7.measure.objective import Objective
from keras_gd7.measure.probe import Moment, Probe
from keras_gd7.measure.signal import SignalGauge
from keras_gd7.measure.stepping import Stepping, quotient
from keras_gd7.spectral.krylov import NotFiniteError, UnsoundOperatorError
from keras_gd7.spectral.lanczos import Eigenpairs
from keras_gd7.spectral.tracking import Tracker
from keras_gd7.spectral.vectors import Operator, Vector, dot, norm

_GROUPS = 8


class Before(NamedTuple):
    """The weights one update ago, and the probe's gradient there if it is known."""

    weights: Weights
    gradient: Vector | None = None


class Meter:
    """Measures a model on a probe, again and again.

    Args:
        tol: The relative residual at which a solve stops.
        ratio_tol: If given, a preconditioned solve stops at this one, and the plain sharpness becomes a gauge wherever
            the stability ratio can do without it.

    Attributes:
        gauges: The costlier measurements, by name. Each fills a `Moment`.
        seconds: What `"core"`, one `"product"` and each gauge last cost. Only the pace of measuring depends on it.
        warn: Called with a cause and a message when a measurement fails.
    """

    def __init__(self, probe: Probe, seed: int = 0, tol: float = 0.01, ratio_tol: float | None = None) -> None:
        self.probe = probe
        self.gauges: dict[str, Callable[[Moment], None]] = {
            **({"sharpness": self._sharpness} if ratio_tol else {}),
            "minibatch": MinibatchGauge(probe),
            "signal": SignalGauge(probe),
            "spectrum": functools.partial(survey.survey, probe),
        }
        self.seconds: dict[str, float] = {}
        self.warn: Callable[[str, str], None] = lambda cause, message: None
        self._tolerances = {"sharpness": tol, "stability_ratio": ratio_tol or tol}
        self._plain, self._preconditioned = Tracker(seed), Tracker(seed + 1)
        self._checked = False
        self._unsound: str | None = None
        self._refused_at = 0.0
        self._groups = self._sampling_groups()

    def measure(
        self,
        step: int,
        weights: Weights,
        optimizer: keras.Optimizer | None,
        before: Before | None = None,
        gauges: Collection[str] = (),
    ) -> Moment:
        program = self.probe.program
        moment = self.probe.objective.retrying(lambda: self._measure(step, weights, optimizer, before, gauges))
        if program.largest_pass:
            self.warn("memory", f"memory ran out, so measurements now take {program.largest_pass} rows at a time.")
        if program.largest_pass and self.probe.couples_rows:
            moment.notes.setdefault("record", f"Measured in batches of {program.largest_pass} rows, to fit in memory.")
        return moment

    def _measure(
        self,
        step: int,
        weights: Weights,
        optimizer: keras.Optimizer | None,
        before: Before | None,
        gauges: Collection[str],
    ) -> Moment:
        layout = self.probe.layout
        began = time.perf_counter()
        loss, gradient = self.probe.objective.loss_and_gradient(weights)
        checking = time.perf_counter()
        self._check(weights, loss)
        began += time.perf_counter() - checking
        moment = Moment(step, weights, loss, gradient, None if optimizer is None else Stepping(optimizer, layout))
        self._sizes(moment, before)
        self._rates(moment)
        if not (math.isfinite(loss) and math.isfinite(moment.fields["gradient_norm"])):
            moment.notes["record"] = "The loss or its gradient is not finite, so there is no curvature to measure."
            self._plain.forget()
            self._preconditioned.forget()
        elif self._unsound or not self._checked:
            moment.notes["sharpness"] = self._unsound or "A Hessian product is not finite."
        else:
            self._attempt("sharpness", self._curvature, moment)
        self.seconds["core"] = time.perf_counter() - began
        self.seconds.setdefault("spectrum", survey.COST * self.seconds.get("product", 0.0))
        for name in (name for name in self.gauges if name in gauges):
            if name == "sharpness" and "sharpness" in moment.fields:
                self.seconds.setdefault(
                    name, self.seconds["core"] if moment.stepping and not moment.stepping.ready else 0
                )
                continue
            began, traces = time.perf_counter(), self.probe.program.traces
            self._attempt(name, self.gauges[name], moment)
            # Tracing is paid once, so it says little about the gauge's next turn.
            traced = self.probe.program.traces > traces
            self.seconds[name] = (
                self.seconds.get(name, self.seconds["core"] / 2) if traced else time.perf_counter() - began
            )
        moment.hessian = None
        return moment

    def _check(self, weights: Weights, loss: float) -> None:
        # A saturated start can drown products in rounding, so a refusal is looked at again once the loss has halved.
        if self._checked and not (self._unsound and abs(loss) < self._refused_at / 2):
            return
        try:
            soundness.check(self.probe.objective, weights)
            self._unsound = None
        except NotFiniteError:
            return
        except UnsoundOperatorError as error:
            self._unsound, self._refused_at = str(error), abs(loss)
            self.warn("unsound", f"no curvature is shown. {error}")
        self._checked = True

    def _attempt(self, name: str, gauge: Callable[[Moment], None], moment: Moment) -> None:
        try:
            gauge(moment)
        except NotFiniteError as error:
            moment.notes[name] = f"Not measured: {error}."
        except Exception as error:
            if self.probe.program.backend.is_out_of_memory(error):
                raise
            moment.notes[name] = f"Not measured: {describe(error)}"
            self.warn(name, f"measuring {name} failed at step {moment.step}: {describe(error)}")

    def _by_layer(self, moment: Moment, name: str, values: Collection[float | None]) -> None:
        for layer, value in zip(self.probe.layout.layers, values, strict=True):
            moment.layers[layer][name] = value

    def _sizes(self, moment: Moment, before: Before | None) -> None:
        layout = self.probe.layout
        now = layout.flatten(moment.weights.measured)
        moment.fields.update(loss=moment.loss, gradient_norm=norm(moment.gradient))
        self._by_layer(moment, "gradient_norm", np.sqrt(layout.layer_sums(moment.gradient * moment.gradient)).tolist())
        self._by_layer(moment, "weight_norm", np.sqrt(layout.layer_sums(now * now)).tolist())
        if before is None:
            moment.notes["realised_learning_rate"] = "No single update was seen to end at this step."
            return
        slope = before.gradient
        if slope is None:
            slope = self.probe.objective.loss_and_gradient(before.weights)[1]
        earlier = layout.flatten(before.weights.measured)
        change = now - earlier
        descent, steepness = -layout.layer_sums(change * slope), layout.layer_sums(slope * slope)
        moved, size = layout.layer_sums(change * change), layout.layer_sums(earlier * earlier)
        moment.fields["realised_learning_rate"] = quotient(descent.sum(), steepness.sum())
        moment.fields["relative_update"] = quotient(math.sqrt(moved.sum()), math.sqrt(size.sum()))
        self._by_layer(moment, "realised_learning_rate", list(map(quotient, descent, steepness)))
        self._by_layer(moment, "relative_update", list(map(quotient, np.sqrt(moved), np.sqrt(size))))

    def _rates(self, moment: Moment) -> None:
        stepping = moment.stepping
        if stepping is None:
            return
        overall, by_layer = stepping.effective_rates()
        moment.fields.update(learning_rate=stepping.learning_rate, effective_learning_rate=overall)
        self._by_layer(moment, "effective_learning_rate", by_layer)
        if stepping.ready:
            moment.scale = stepping.scale()
        else:
            moment.notes["effective_learning_rate"] = moment.notes["stability_ratio"] = (
                "This optimizer has no step rule. See `register_step_rule`."
                if stepping.rule is None
                else "An adaptive optimizer has no step size before its first update."
            )

    def _curvature(self, moment: Moment) -> None:
        moment.hessian = self.probe.objective.operator(moment.weights)
        if moment.scale is not None:
            top = self._solve(self._preconditioned, moment.hessian.scaled(moment.scale), moment, "stability_ratio")
        if moment.scale is None or "sharpness" not in self.gauges:
            self._plain_sharpness(moment)
        limit = moment.stepping.limit if moment.stepping else None
        if limit is not None:
            value, residual = (
                (moment.fields["sharpness"], moment.fields["sharpness_residual"])
                if moment.scale is None
                else (float(top.values[0]), float(top.residuals[0]))
            )
            moment.fields.update(
                preconditioned_sharpness=value,
                sharpness_limit=limit if math.isfinite(limit) else None,
                stability_ratio=value / limit,
                stability_ratio_residual=residual / limit,
            )

    def _solve(self, tracker: Tracker, operator: Operator, moment: Moment, field: str) -> Eigenpairs:
        began = time.perf_counter()
        top = tracker.largest(operator, self._tolerances[field])
        self.seconds["product"] = (time.perf_counter() - began) / top.products
        moment.curvature = True
        if not top.converged:
            moment.notes[field] = "The solver ran out of products: this is a lower bound."
        return top

    def _sharpness(self, moment: Moment) -> None:
        if moment.curvature:
            self._plain_sharpness(moment)

    def _plain_sharpness(self, moment: Moment) -> None:
        assert moment.hessian is not None
        top = self._solve(self._plain, moment.hessian, moment, "sharpness")
        moment.top_vector = top.vectors[0]
        moment.fields.update(sharpness=float(top.values[0]), sharpness_residual=float(top.residuals[0]))
        if top.values[0]:
            shares = self.probe.layout.layer_sums(moment.top_vector * moment.top_vector)
            self._by_layer(moment, "curvature_share", shares.tolist())
        self._sampling_error(moment)

    def _sampling_groups(self) -> list[Objective]:
        """Parts of the probe whose spread shows how much another probe would differ."""
        sample = self.probe.sample
        batches = sample.probe
        # Another batch shape costs XLA a compilation, so batches are cut only if there are too few of them.
        if not self.probe.couples_rows and len(batches) < _GROUPS // 2:
            batches = [part for batch in batches for part in split(batch, -(-sample.probe_rows // _GROUPS))]
        return [self.probe.objective_on(batches[start::_GROUPS]) for start in range(min(_GROUPS, len(batches)))]

    def _sampling_error(self, moment: Moment) -> None:
        sample, vector = self.probe.sample, moment.top_vector
        unseen = 1 - sample.probe_rows / sample.rows if sample.rows else 1.0
        if unseen and len(self._groups) < 2:
            moment.notes["sharpness_sampling_error"] = "The probe is one batch. Raise `probe_size` to estimate it."
            return
        error = 0.0
        if unseen:
            # To first order, λ is the mean over rows of uᵀHu.
            values = np.array([dot(vector, group.operator(moment.weights).apply(vector)) for group in self._groups])
            rows = np.array([group.rows for group in self._groups])
            spread = rows @ (values - rows @ values / rows.sum()) ** 2 / (len(rows) - 1)
            error = math.sqrt(unseen * spread / rows.sum())
        moment.fields["sharpness_sampling_error"] = error

    def loss_spread(self, weights: Weights) -> float:
        """The standard deviation of one training batch's loss."""
        sample = self.probe.sample
        losses = [group.loss_and_gradient(weights)[0] for group in self._groups]
        if len(losses) < 2 or sample.batch_size == sample.rows:
            return 0.0
        return float(np.std(losses, ddof=1)) * math.sqrt(sample.probe_rows / len(losses) / sample.batch_size)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
