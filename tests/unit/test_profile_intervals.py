"""Profile limits of deviances whose roots are known in closed form."""

import math

import pytest

from hatmatrix.inference.profile_intervals import compute_profile_interval


@pytest.mark.parametrize(
    ("deviance", "expected"),
    [
        (lambda b: (b - 1) ** 2, (-1, 3)),
        (lambda b: math.log(b) ** 2 if b > 0 else math.nan, (math.exp(-2), math.exp(2))),
        (lambda b: (1 / b - 1) ** 2 if b > 0 else math.inf, (1 / 3, math.inf)),
        (lambda b: (b - 1) ** 2 if b < 2 else math.nan, (-1, math.nan)),
    ],
    ids=["quadratic", "undefined below 0", "asymptote", "failed fits"],
)
def test_limits_are_roots_of_the_signed_root_deviance(deviance, expected):
    limits = compute_profile_interval(deviance, 1.0, 1.0, 2.0)
    assert limits == pytest.approx(expected, rel=1e-8, nan_ok=True)


def test_limits_stop_at_bounds():
    assert compute_profile_interval(lambda b: b * b, 0.0, 1.0, 2.0, (0.0, 1.5)) == (0.0, 1.5)


def test_jump_across_the_cutoff_is_not_a_limit():
    limits = compute_profile_interval(lambda b: b * b if b < 1 else 99.0, 0.0, 1.0, 2.0)
    assert limits == pytest.approx((-2, math.nan), nan_ok=True)
