"""Tests between nested fits of any model."""

from hatmatrix.data.types import DataFrame
from hatmatrix.errors import HatmatrixError, check_keywords
from hatmatrix.models.fit import Fit


@check_keywords
def anova(*fits: Fit) -> DataFrame:
    """Test each of some nested fits against the one before it.

    Least-squares fits get F tests. Generalised linear models get likelihood-ratio tests, or F tests
    if the dispersion is estimated. The error variance or dispersion is that of the largest fit. If
    that fit has a robust covariance, the tests are Wald tests. One fit alone gives its own table.

    Examples
    --------
    >>> small = hm.ols("y ~ x1 + x2", "examples/cement.csv")
    >>> large = hm.ols("y ~ x1 + x2 + x3 + x4", "examples/cement.csv")
    >>> round(hm.anova(small, large)["p_value"][1], 4)
    0.4668
    """
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        type_names = ", ".join(type(fit).__name__ for fit in fits)
        raise HatmatrixError(f"anova takes one or more fits, not ({type_names}).")
    if len(fits) == 1:
        return fits[0].anova()
    # A model that overrides the test also decides which other models it can be compared with.
    overriding = (
        fit
        for fit in fits[::-1]
        if type(fit).tabulate_nested_tests is not Fit.tabulate_nested_tests
    )
    return fits[-1].convert_table(next(overriding, fits[0]).tabulate_nested_tests(fits))
