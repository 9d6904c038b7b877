"""Write group_lasso.json: paths from adelie, on groups that are orthonormalised here.

Run from the repository root with a Python that has adelie.
"""

import json
from pathlib import Path

import numpy as np

LABELS = {"tall": [0, 0, 1, 1, 1, 2], "wide": np.repeat(np.arange(12), [5, 1, 3, 6] * 3).tolist()}


def fit_case(data, labels, family):
    import adelie

    x, labels = np.array(data["x"]), np.array(labels)
    y = np.array(data["gamma" if family == "gaussian" else family], dtype=float)
    y = y / y.std() if family == "gaussian" else y
    blocks = [np.linalg.qr((x - x.mean(axis=0))[:, labels == g])[0] for g in np.unique(labels)]
    z = np.asfortranarray(np.hstack(blocks) * np.sqrt(len(y)))
    starts, sizes = np.unique(labels, return_index=True, return_counts=True)[1:]
    options = {"groups": starts, "penalty": np.sqrt(sizes), "progress_bar": False}
    options |= {"tol": 1e-20, "irls_tol": 1e-20, "newton_tol": 1e-13, "early_exit": False}
    state = adelie.grpnet(
        z, getattr(adelie.glm, family)(y), lmda_path_size=6, min_ratio=0.05, **options
    )
    eta = state.betas @ z.T + state.intercepts[:, None]
    return {"penalties": state.lmdas.tolist(), "eta": eta.round(10).tolist()}


if __name__ == "__main__":
    directory = Path(__file__).parent
    tables = json.loads((directory / "penalized_glm.json").read_text())["data"]
    cases = [
        {"shape": shape, "labels": labels, "family": family}
        | fit_case(tables[shape], labels, family)
        for shape, labels in LABELS.items()
        for family in ("gaussian", "binomial", "poisson")
    ]
    (directory / "group_lasso.json").write_text(json.dumps(cases))
