"""The check that comes before the first result: products are finite, repeatable and symmetric."""

from __future__ import annotations

import itertools
import math

import numpy as np

from keras_gd7.measure.layout import Weights
from keras_gd7.measure.objective import Objective
from keras_gd7.spectral.krylov import NotFiniteError, UnsoundOperatorError
from keras_gd7.spectral.vectors import Operator, dot, norm

_TOLERANCE = 1e-3


def check(objective: Objective, weights: Weights, kind: str = "hessian") -> None:
    """Raises `NotFiniteError` or `UnsoundOperatorError`. One batch is enough, as every batch runs the same code."""
    program = objective.program
    first = Objective(program, [next(iter(objective.batches))])
    loss, gradient = first.loss_and_gradient(weights)
    if not (math.isfinite(loss) and math.isfinite(norm(gradient))):
        raise NotFiniteError(f"the loss ({loss}) or its gradient is not finite")
    try:
        fault = fault_of(first.operator(weights, kind))
    except Exception as error:
        if isinstance(error, NotFiniteError) or program.backend.is_out_of_memory(error):
            raise
        if program.give_up_xla():
            check(objective, weights, kind)
            return
        fault = f"cannot be computed ({type(error).__name__}: {str(error).strip().splitlines()[0][:200]})"
    if fault:
        raise UnsoundOperatorError(f"The model's second derivative {fault}.")


def fault_of(operator: Operator) -> str | None:
    rng = np.random.default_rng(0)
    vectors = [operator.random(rng) for _ in range(3)]
    products = [operator.apply(vector) for vector in vectors]
    scale = max(lengths := [norm(product) for product in products])
    if not all(map(math.isfinite, lengths)):
        raise NotFiniteError("a Hessian product is not finite")
    if norm(operator.apply(vectors[0]) - products[0]) > _TOLERANCE * scale:
        return "changes from one call to the next"
    pairs = itertools.combinations(range(3), 2)
    asymmetry = max(abs(dot(vectors[i], products[j]) - dot(vectors[j], products[i])) for i, j in pairs)
    # uᵀHv for random unit vectors is about ‖Hv‖/√size.
    return "is not symmetric" if asymmetry > _TOLERANCE * scale / math.sqrt(operator.size) else None
