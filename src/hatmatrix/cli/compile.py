"""`hatmatrix compile`: fill numba's cache by fitting each model that has kernels."""

import warnings
from collections.abc import Iterator
from typing import Any

lazy import numpy as np
lazy from scipy import sparse

import hatmatrix
from hatmatrix.errors import HatmatrixWarning
from hatmatrix.runtime.progress import track_progress
lazy from hatmatrix.models.forest.random_forest import has_scikit_learn

# Some kernels run only on long tables, so the models that have them are fitted to both sizes.
_SMALL_ROW_COUNT, _LARGE_ROW_COUNT = 200, 70_000


def compile_kernels() -> None:
    """Compile the numerical kernels ahead of time, so that no later fit waits for the compiler."""
    calls = list(_generate_calls())
    with warnings.catch_warnings(), track_progress("Compiling", len(calls)) as advance:
        warnings.simplefilter("ignore", HatmatrixWarning)
        for model, formula, data, options in calls:
            fit = getattr(hatmatrix, model)(formula, data, **options)
            str(fit)
            fit.observations()
            if isinstance(formula, str) and model != "best_subsets":
                fit.intervals({name: column[:5] for name, column in data.items()}, weights=1)
            advance()
    print("The kernels are compiled.")


def _generate_calls() -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    """Yield (model, formula or X, data or y, options) for fits that together call every kernel."""
    random = np.random.default_rng(0)
    for row_count in (_SMALL_ROW_COUNT, _LARGE_ROW_COUNT):
        x, z, weights = random.uniform(0.5, 2, size=(3, row_count))
        y = np.sin(4 * x) + z + random.normal(0, 0.3, row_count)
        data = {"x": x, "z": z, "y": y, "w": weights, "count": random.poisson(x + z)}
        for options in ({}, {"weights": "w"}):
            for model in ("smoothing_spline", "local_polynomial", "nadaraya_watson", "loess"):
                yield model, "y ~ x", data, options
            yield "local_polynomial", "y ~ x", data, options | {"bandwidth": "plugin"}
            yield "loess", "y ~ x + z", data, options
        yield "gam", "y ~ s(x) + s(z, bs='cc') + s(w, bs='tp')", data, {}
        yield "gam", "count ~ te(x, z, k=4) + s(w, bs='ps')", data, {"family": "poisson"}
        groups = {"g": random.choice(list("abc"), row_count)}
        yield "gam", "y ~ s(x) + z", data | groups, {"cluster": "g"}
        yield "glm", "count ~ x + z + w + y", data, {"family": "poisson"}
        if row_count == _SMALL_ROW_COUNT and has_scikit_learn():
            yield "random_forest", "y ~ x + z", data, {"trees": 10}
        yield "best_subsets", "y ~ x + z + w", data, {}
    yield "glm", "(count > 2) ~ x + g", data | groups, {"family": "binomial"}
    yield "glm", np.column_stack([x, z]), data["count"], {"family": "poisson"}
    for shape in ((200, 20), (60, 400)):
        matrix = random.normal(size=shape)
        y = matrix[:, 0] + random.normal(size=len(matrix))
        yield "lasso", matrix, y, {}
        yield "lasso", matrix, 1.0 * (y > 0), {"family": "binomial", "penalty": 0.05}
        yield "lasso", matrix, y, {"groups": np.arange(shape[1]) // 4, "penalty": 0.1}
    matrix = sparse.random_array((3000, 3000), density=0.003, rng=random)
    yield "lasso", matrix, matrix @ random.normal(size=3000), {"penalty": 0.002}
