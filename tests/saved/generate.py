"""Store this release's file of each model, with its answers: python -m tests.saved.generate"""

import json
import warnings
from pathlib import Path

import numpy as np

import hatmatrix
from tests.model_registry import SAVED, SAVED_ROWS, answers, fitted, table

if __name__ == "__main__":
    directory = Path(__file__).parent / hatmatrix.__version__
    directory.mkdir(exist_ok=True)
    warnings.filterwarnings("ignore", ".*holds training data")
    stored = {}
    for name in SAVED:
        fit = fitted(name, table(SAVED_ROWS))
        fit.save(directory / f"{name}.json")
        stored[name] = {key: np.asarray(v, float).tolist() for key, v in answers(fit).items()}
    (directory / "answers.json").write_text(json.dumps(stored) + "\n")
