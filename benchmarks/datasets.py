"""Seeded data for the benchmarks."""

import numpy as np
import pandas as pd

from benchmarks.harness import RCall

NUMERIC = [f"x{j}" for j in range(1, 11)]
SUM = " + ".join(NUMERIC)


def make_mixed_table(rows, seed=0):
    """Predictors x1 to x10 are skewed, tied, far from zero, badly scaled or strongly correlated.

    `incomplete` has missing values, `g` and `h` are text, and `w` holds weights. `y` is positive
    and linear in the predictors. `curve` is nonlinear in x2, x4, x5 and x6, as are
    `success` and `count`.
    """
    random = np.random.default_rng(seed)
    z = random.standard_normal((10, rows))
    z[2] = 0.99 * z[0] + 0.14 * z[2]
    z[7] = 0.9 * z[6] + 0.44 * z[7]
    x = [
        1e6 + 50 * z[0],
        1e-4 * np.exp(0.7 * z[1]),
        1e5 * z[2],
        np.round(45 + 12 * z[3]),
        random.beta(2, 5, rows),
        1.7e9 + 3e7 * random.random(rows),
        z[6],
        300 + 0.01 * z[7],
        random.standard_t(3, rows),
        random.poisson(2, rows),
    ]
    g = random.choice(6, rows, p=[0.3, 0.25, 0.15, 0.1, 0.1, 0.1])
    h = random.integers(3, size=rows)
    w = random.uniform(0.5, 2, rows)
    noise = random.standard_normal((2, rows)) / np.sqrt(w)
    signal = np.sin(8 * x[4]) + 0.5 * z[1] + np.cos(z[3]) + np.sin((x[5] - 1.7e9) / 5e6)
    others = {
        "incomplete": np.where(random.random(rows) < 0.05, np.nan, z[4]),
        "g": np.array([f"region {level}" for level in "ABCDEF"], object)[g],
        "h": np.array(["high", "low", "middle"], object)[h],
        "w": w,
        "y": 500 + 2 * z[0] + 1e4 * x[1] + z[3] - z[6] + 0.3 * g + 0.5 * h + 2 * noise[0],
        "curve": signal + 0.5 * noise[1],
        "success": (random.random(rows) < 1 / (1 + np.exp(0.6 - signal))).astype(float),
        "count": random.poisson(np.exp(0.4 * signal)),
    }
    return pd.DataFrame(dict(zip(NUMERIC, x, strict=True)) | others)


def make_r_peer(name, table, run, answer="result", tolerance=1e-6, setup=""):
    """An R peer that finds the table as the data frame `d`."""
    numbers, lines = {}, []
    for column, values in table.items():
        if pd.api.types.is_numeric_dtype(values):
            numbers[f".{column}"] = values
            lines.append(f"{column} = .{column}")
        else:
            numbers[f".{column}"], levels = pd.factorize(values, sort=True)
            lines.append(f"{column} = c({', '.join(map(repr, levels))})[.{column} + 1]")
    frame = f"d <- data.frame({', '.join(lines)})"
    return RCall(name, numbers, f"{frame}; {setup}", run, answer, tolerance)


def make_linear_data(rows, columns, correlation=0.5, seed=0):
    """Neighbouring columns correlate; up to 15 coefficients are non-zero; signal to noise is 3."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((columns, rows))
    for j in range(1, columns):
        x[j] = correlation * x[j - 1] + np.sqrt(1 - correlation**2) * x[j]
    coef = np.zeros(columns)
    active = random.choice(columns, min(15, columns), replace=False)
    coef[active] = random.choice([-1, 1], len(active)) * random.uniform(0.5, 1.5, len(active))
    signal = coef @ x
    return np.ascontiguousarray(x.T), signal + signal.std() / 3**0.5 * random.standard_normal(rows)


def name_columns(x, y):
    return {f"x{j + 1}": np.ascontiguousarray(column) for j, column in enumerate(x.T)} | {"y": y}
