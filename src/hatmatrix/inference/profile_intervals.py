"""Profile-likelihood intervals, by root-finding on the signed root of the deviance.

The signed root is linear in the parameter if the log-likelihood is quadratic, and nearly linear
otherwise (Bates and Watts, 1988, chapter 6), so a secant search needs few constrained fits.
"""

import contextlib
import functools
import math
from collections.abc import Callable

lazy from scipy import optimize

_MAX_STEPS = 80
_MAX_STEP_GROWTH = 2.0
# Of a limit, in standard errors.
_TOLERANCE = 1e-9
_MAX_ROOT_EXCESS = 1e-3


def compute_profile_interval(
    compute_deviance_increase: Callable[[float], float],
    estimate: float,
    std_error: float,
    critical_value: float,
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> tuple[float, float]:
    """Return the values on each side of `estimate` where the signed root is `critical_value`.

    `compute_deviance_increase(value)` fits the model with the parameter fixed at `value`, and
    returns its deviance minus the minimum, divided by the dispersion; or NaN if that fit fails.
    The calls move outward from `estimate`, so each fit can start from the nearest earlier one.

    A limit is the bound, which may be infinite, if the profile stays below `critical_value` on
    that side. It is NaN if the fits fail before the profile reaches `critical_value`.

    >>> limits = compute_profile_interval(lambda b: math.log(b) ** 2, 1.0, 0.1, 2.0, (1e-9, 5.0))
    >>> [round(limit, 6) for limit in limits]
    [0.135335, 5.0]
    """
    if not (0 < std_error < math.inf and math.isfinite(critical_value)):
        return math.nan, math.nan

    @functools.cache
    def compute_excess(value: float) -> float:
        increase = 0.0 if value == estimate else compute_deviance_increase(value)
        return (0.0 if increase < 0 else math.sqrt(increase)) - critical_value

    margin = critical_value * std_error
    lower = _find_limit(compute_excess, estimate, -margin, bounds[0])
    return lower, _find_limit(compute_excess, estimate, margin, bounds[1])


def _find_limit(
    compute_excess: Callable[[float], float], inner: float, wald_margin: float, bound: float
) -> float:
    """Step from `inner` towards `bound` until the excess is positive, and find its root there."""
    tolerance, step = _TOLERANCE * abs(wald_margin), wald_margin / 2
    has_failed = is_flat = False
    for _ in range(_MAX_STEPS):
        if inner == bound or abs(step) > 1e12 * abs(wald_margin):
            return bound
        outer = min(inner + step, bound) if step > 0 else max(inner + step, bound)
        if (excess := compute_excess(outer)) < 0:
            # Overshoot the secant's root by a tenth, so that the next step brackets it.
            rise = excess - compute_excess(inner)
            is_flat = rise < -1e-5 * excess and (is_flat or abs(step) > abs(wald_margin))
            growth = min(-1.1 * excess / rise, _MAX_STEP_GROWTH) if rise > 0 else _MAX_STEP_GROWTH
            inner, step = outer, (outer - inner) * max(growth, 0.1)
            continue
        # A NaN or a jump marks a fit that failed, or that a distant start led to a local minimum.
        with contextlib.suppress(ValueError):
            root = optimize.brentq(compute_excess, inner, outer, xtol=tolerance, disp=False)
            if abs(compute_excess(root)) < _MAX_ROOT_EXCESS:
                return root
        has_failed, step = True, (outer - inner) / 4
        if is_flat or abs(step) < tolerance:
            break
    return math.nan if has_failed and not is_flat else bound
