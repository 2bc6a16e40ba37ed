"""The trace: exact on a Krylov space that holds the outliers, sampled on the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from keras_gd7.spectral.krylov import Krylov, NotFiniteError
from keras_gd7.spectral.lanczos import MEMORY_LIMIT
from keras_gd7.spectral.vectors import Operator, dot, project_out


@dataclass(frozen=True)
class Estimate:
    """A value and one standard error of it."""

    value: float
    error: float

    @classmethod
    def mean_of(cls, samples: Sequence[float]) -> Estimate:
        """The error is NaN for a single sample."""
        spread = float(np.std(samples, ddof=1)) if len(samples) > 1 else math.nan
        return cls(float(np.mean(samples)), spread / math.sqrt(len(samples)))


def estimate_trace(
    operator: Operator,
    products: int = 100,
    *,
    seed: int = 0,
    memory_limit: int = MEMORY_LIMIT,
    on_product: Callable[[], None] = lambda: None,
) -> Estimate:
    """Hutch++ with a Krylov basis for its sketch, whose own trace then costs no further product.

    The result is exact if `products` reaches the operator's size.
    """
    rng = np.random.default_rng(seed)
    deflated = operator.size if products >= operator.size else products // 2
    deflated = max(1, min(deflated, memory_limit // operator.vector_bytes - 1))
    krylov = Krylov(operator, [operator.random(rng)], rng)
    while krylov.done < deflated:
        krylov.grow()
        on_product()
    return trace_beyond(krylov, products - deflated, rng, on_product)


def trace_beyond(
    krylov: Krylov, probes: int, rng: np.random.Generator, on_product: Callable[[], None] = lambda: None
) -> Estimate:
    """The trace on the basis, plus Hutchinson's estimate on its complement."""
    values = krylov.ritz()[0]
    rounding = krylov.operator.rounding / 100 * float(np.abs(values).sum())
    if krylov.exhausted:
        return Estimate(float(values.sum()), rounding)
    samples = []
    for _ in range(probes):
        probe, _ = project_out(krylov.vectors[: krylov.done], krylov.operator.random_signs(rng))
        samples.append(dot(probe, krylov.operator.apply(probe)))
        on_product()
    if not np.isfinite(samples).all():
        raise NotFiniteError("a Hessian product is not finite")
    rest = Estimate.mean_of(samples)
    return Estimate(float(values.sum()) + rest.value, math.hypot(rest.error, rounding))
