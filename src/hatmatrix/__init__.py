"""Regression analysis with one formula language: exact, fast, at any size.

>>> import hatmatrix as hm
>>> hm.ols("dist ~ speed", "examples/cars.csv").coef.round(2)
array([-17.58,   3.93])
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hatmatrix.errors import HatmatrixError, HatmatrixWarning
from hatmatrix.runtime import fork_safety as _forks  # noqa: F401  it must see every fork

if TYPE_CHECKING:
    from hatmatrix.analysis.compare import compare as compare
    from hatmatrix.analysis.regression_table import table as table
    from hatmatrix.analysis.report import analyze as analyze
    from hatmatrix.data.files import read as read
    from hatmatrix.models.additive.gam import gam as gam
    from hatmatrix.models.curves.basis_curves import polynomial as polynomial
    from hatmatrix.models.curves.basis_curves import regression_spline as regression_spline
    from hatmatrix.models.curves.local_polynomial import local_polynomial as local_polynomial
    from hatmatrix.models.curves.local_polynomial import nadaraya_watson as nadaraya_watson
    from hatmatrix.models.curves.loess import loess as loess
    from hatmatrix.models.curves.smoothing_spline import smoothing_spline as smoothing_spline
    from hatmatrix.models.forest.random_forest import random_forest as random_forest
    from hatmatrix.models.generalized.custom_loss import fit_loss as fit_loss
    from hatmatrix.models.generalized.glm import glm as glm
    from hatmatrix.models.linear.boxcox import boxcox as boxcox
    from hatmatrix.models.linear.gls import gls as gls
    from hatmatrix.models.linear.ols import ols as ols
    from hatmatrix.models.nested import anova as anova
    from hatmatrix.models.nonlinear.nonlinear_regression import (
        nonlinear_regression as nonlinear_regression,
    )
    from hatmatrix.models.quantile.quantile_regression import (
        quantile_regression as quantile_regression,
    )
    from hatmatrix.models.robust.robust_regression import robust_regression as robust_regression
    from hatmatrix.models.selection.best_subsets import best_subsets as best_subsets
    from hatmatrix.models.selection.stepwise import stepwise as stepwise
    from hatmatrix.models.shrinkage.components import pcr as pcr
    from hatmatrix.models.shrinkage.components import pls as pls
    from hatmatrix.models.shrinkage.elastic_net import elastic_net as elastic_net
    from hatmatrix.models.shrinkage.elastic_net import lasso as lasso
    from hatmatrix.models.shrinkage.penalty_path import penalty_path as penalty_path
    from hatmatrix.models.shrinkage.ridge import ridge as ridge
    from hatmatrix.serialization.model_file import load as load
    from hatmatrix.serialization.model_file import save as save

__version__ = "0.2.0"

# Each name is imported on first use, so that `import hatmatrix` costs nothing.
MODEL_MODULES = {
    "ols": "models.linear.ols",
    "glm": "models.generalized.glm",
    "gls": "models.linear.gls",
    "boxcox": "models.linear.boxcox",
    "stepwise": "models.selection.stepwise",
    "best_subsets": "models.selection.best_subsets",
    "pcr": "models.shrinkage.components",
    "pls": "models.shrinkage.components",
    "ridge": "models.shrinkage.ridge",
    "lasso": "models.shrinkage.elastic_net",
    "elastic_net": "models.shrinkage.elastic_net",
    "penalty_path": "models.shrinkage.penalty_path",
    "polynomial": "models.curves.basis_curves",
    "regression_spline": "models.curves.basis_curves",
    "smoothing_spline": "models.curves.smoothing_spline",
    "local_polynomial": "models.curves.local_polynomial",
    "nadaraya_watson": "models.curves.local_polynomial",
    "loess": "models.curves.loess",
    "gam": "models.additive.gam",
    "random_forest": "models.forest.random_forest",
    "robust_regression": "models.robust.robust_regression",
    "quantile_regression": "models.quantile.quantile_regression",
    "nonlinear_regression": "models.nonlinear.nonlinear_regression",
}
MODULE_PATHS = MODEL_MODULES | {
    "fit_loss": "models.generalized.custom_loss",
    "anova": "models.nested",
    "read": "data.files",
    "load": "serialization.model_file",
    "save": "serialization.model_file",
    "analyze": "analysis.report",
    "compare": "analysis.compare",
    "table": "analysis.regression_table",
}

__all__ = ["HatmatrixError", "HatmatrixWarning"]
__all__ += list(MODULE_PATHS)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in MODULE_PATHS:
            # The nearest name is often another statistical model, so none is suggested. `name=""`
            # turns off the interpreter's own suggestion.
            names = ", ".join(MODULE_PATHS)
            raise AttributeError(f"hatmatrix has no {name!r}. Its functions are {names}.", name="")
        globals()[name] = value = getattr(import_module(f"hatmatrix.{MODULE_PATHS[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
