"""The gauge of the whole spectrum and the loss surface, all from one Krylov basis."""

from __future__ import annotations

import numpy as np

from keras_gd7.measure import geometry
from keras_gd7.measure.probe import Moment, Probe
from keras_gd7.spectral.krylov import Krylov
from keras_gd7.spectral.trace import trace_beyond
from keras_gd7.spectral.vectors import Operator, norm, unit
from tb_plugin.records import Spectrum, Surface

_STEPS = 32
_TRACE_PROBES = 8
_POINTS = 9
_BASIS_BYTES = 2**30
#: The cost in Hessian products, of which one is about five evaluations of the loss.
COST = _STEPS + _TRACE_PROBES + 3 + _POINTS**2 // 5


def survey(probe: Probe, moment: Moment) -> None:
    operator = moment.hessian
    if operator is None or not moment.curvature:
        return
    if operator.vector_bytes * _STEPS > _BASIS_BYTES:
        moment.notes["spectrum"] = "The spectrum would need over 1 GiB during training. Use `Hessian` afterwards."
        return
    rng = np.random.default_rng(moment.step)
    krylov = Krylov(operator, [unit(operator.random_signs(rng))], rng)
    while krylov.done < min(_STEPS, operator.size):
        krylov.grow()
    values, coordinates, residuals = krylov.ritz()
    residuals = np.maximum(residuals, operator.rounding / 10 * np.abs(values).max())
    trace = trace_beyond(krylov, _TRACE_PROBES, rng)
    shape = geometry.classify(
        norm(moment.gradient),
        norm(probe.layout.flatten(moment.weights.measured)),
        (float(values[-1]), float(residuals[-1])),
        (float(values[0]), float(residuals[0])),
        operator.rounding,
    )
    top, bottom = (_settled(operator, values[::order], residuals[::order]) for order in (-1, 1))
    moment.fields["spectrum"] = Spectrum(
        top=tuple(values[::-1][:top].tolist()),
        top_residuals=tuple(residuals[::-1][:top].tolist()),
        bottom=tuple(values[:bottom].tolist()),
        bottom_residuals=tuple(residuals[:bottom].tolist()),
        trace=trace.value,
        trace_error=trace.error,
        density_nodes=tuple(values.tolist()),
        density_weights=tuple((coordinates[0] ** 2).tolist()),
        point=None if shape.point == "unknown" else shape.point,
        condition_number=shape.condition_number,
    )
    if shape.condition_number is None:
        moment.notes["condition_number"] = "Undefined: not every eigenvalue is known to be positive."
    if operator.size >= 2:
        directions = [krylov.vector(coordinates[:, column]) for column in (-1, -2)]
        del krylov
        plane = geometry.loss_slice(probe.objective, moment.weights, operator, directions, _POINTS)
        moment.fields["surface"] = Surface(
            xs=tuple(plane.offsets[0].tolist()),
            ys=tuple(plane.offsets[1].tolist()),
            loss=tuple(map(tuple, plane.loss.T.tolist())),
            centre=plane.centre,
            slopes=tuple(plane.slopes.tolist()),
            eigenvalues=tuple(np.diag(plane.curvatures).tolist()),
        )


def _settled(operator: Operator, values: np.ndarray, residuals: np.ndarray) -> int:
    """How many values from this end to report: the first, and up to four more that have converged."""
    close = residuals[1:5] <= np.maximum(0.05 * np.abs(values[1:5]), operator.rounding * np.abs(values).max())
    return 1 + int(np.cumprod(close).sum())
