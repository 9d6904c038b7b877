"""Generalised linear models."""

from hatmatrix.core.note import Note
from hatmatrix.data.types import ColumnLike, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.clusters import build_cluster_labels
from hatmatrix.errors import HatmatrixError, check_keywords, warn
from hatmatrix.families.family import get_family
from hatmatrix.families.links import Link
from hatmatrix.models.generalized.estimation import fit_family
from hatmatrix.models.generalized.fit import GeneralizedFit, build_generalized_fit
from hatmatrix.models.generalized.response import build_family_frame
from hatmatrix.models.linear.options import apply_options
from hatmatrix.models.training_summary import summarize_training
lazy from hatmatrix.reporting.localization import MessageCatalog


@check_keywords
def glm(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    link: str | Link | None = None,
    theta: float | None = None,
    power: float | None = None,
    firth: bool = False,
    covariance: str = "classical",
    cluster: ColumnLike | None = None,
    lags: int | None = None,
    weights: Weights = None,
    frequency: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> GeneralizedFit:
    """Fit a generalised linear model, such as a logistic or Poisson regression.

    Parameters
    ----------
    formula
        A formula such as "y ~ x + g + offset(log(t))", or the matrix X. A binomial response is
        0 or 1, two labels, a proportion or cbind(successes, failures).
    data
        A table or the path of a file, or the vector y.
    family
        "gaussian", "binomial", "poisson", "gamma", "inverse_gaussian", "negative_binomial",
        "tweedie", "quasibinomial" or "quasipoisson".
    link
        "identity", "log", "logit", "probit", "cloglog", "cauchit", "inverse", "inverse_squared"
        or "sqrt". Each family has the default that it has in R.
    theta
        For the negative binomial, with variance mean + mean^2 / theta. By default it is estimated.
    power
        For the Tweedie family, whose variance is proportional to mean^power.
    firth
        Whether to use Firth's bias reduction, for the binomial or Poisson family.
    covariance
        "classical"; "HC0" to "HC3" if the variance may be misspecified; "HAC" for rows in time
        order.
    cluster
        Labels of groups within which responses may be correlated, as a column name or an array.
        A list of several gives multi-way clustering.
    lags
        For "HAC", the number of Newey-West lags. By default the data choose it.
    weights
        Precisions, binomial trials or the exposures of rates, as a column name or an array.
        Weight 0 leaves a row out.
    frequency
        The number of identical rows that each row stands for, as a column name or an array.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Examples
    --------
    >>> hm.glm("breaks ~ wool", "examples/warpbreaks.csv", family="poisson").coef.round(4)
    array([ 3.4352, -0.206 ])
    """
    chosen = get_family(family, link, theta=theta, power=power)
    distribution = chosen.distribution
    if firth not in (True, False):
        raise HatmatrixError(f"firth must be True or False, not {firth!r}.")
    if firth and distribution.name not in ("binomial", "poisson"):
        raise HatmatrixError(f"firth=True needs family 'binomial' or 'poisson', not {family!r}.")
    frame = build_family_frame(
        formula,
        data,
        distribution,
        weights=weights,
        frequency=frequency,
        missing=missing,
        intercept=intercept,
        labels=build_cluster_labels(cluster),
    )
    estimate_theta = distribution.name == "negative_binomial" and theta is None
    model, likelihood = fit_family(frame, chosen, estimate_theta, firth)
    if not likelihood.converged:
        warn(MessageCatalog().format_note(Note("glm.not_converged")))
    model = apply_options(model, None, covariance, lags, default_cluster_kind="HC0")
    training = summarize_training(frame)
    return build_generalized_fit(model, likelihood, training, frame)
