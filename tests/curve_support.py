"""Irregular predictor distributions, and brute-force reference smoothers."""

import numpy as np

from tests.support import dataset

SHAPES = {
    "uniform": lambda r, n: r.random(n),
    "skewed": lambda r, n: r.lognormal(0, 1, n),
    "clustered": lambda r, n: r.choice([0, 1, 1.3, 5], n) + r.normal(0, r.choice([1e-3, 0.03], n)),
    "tied": lambda r, n: np.round(r.random(n) * 2000) / 2000,
    "gappy": lambda r, n: (u := r.random(n)) + 3 * (u > 0.4),
    "outlier": lambda r, n: np.append(r.random(n - 1), 1e6),
}


def make_noisy_curve(shape, n, seed=0):
    """x, y, weights, and the true curve."""
    random = np.random.default_rng(seed)
    x, weights = SHAPES[shape](random, n), random.uniform(0.5, 2, n)
    truth = np.sin(6 * x / np.ptp(np.quantile(x, [0.1, 0.9])))
    return x, truth + random.normal(0, 0.3, n) / np.sqrt(weights), weights, truth


def load_case_data(case):
    """The table and the weights that tests/reference/curves.R used."""
    table = dataset(case["data"])
    return table, 1.0 + np.arange(1, len(table) + 1) % 4 if case.get("weighted") else None


def compute_kernel_weights(t, kernel):
    if kernel == "gaussian":
        return np.exp(-(t**2) / 2)
    power = {"uniform": 0, "epanechnikov": 1, "biweight": 2, "triweight": 3}.get(kernel, kernel)
    return (np.abs(t) <= 1) * (1 - np.minimum(t**2, 1)) ** power


def compute_tricube_weights(distance, span):
    radius = np.sort(distance)[int(len(distance) * span + 1e-5) - 1]
    return np.maximum(1 - (distance / radius) ** 3, 0) ** 3


def compute_wls_matrix(columns, weights):
    """The matrix that takes y to the weighted least-squares coefficients."""
    used, rows = weights > 0, np.zeros(columns.shape[::-1])
    sqrt_weights = np.sqrt(weights[used])
    scaled = columns[used] * sqrt_weights[:, None]
    norms = np.maximum(np.linalg.norm(scaled, axis=0), 1e-300)
    rows[:, used] = np.linalg.pinv(scaled / norms) * sqrt_weights / norms[:, None]
    return rows


def solve_exactly(system):
    """Gauss-Jordan elimination on fractions. The last column is the right side."""
    for i in range(len(system)):
        pivot = system[i] / system[i, i]
        system = system - np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, -1]


def select_probe_rows(x):
    """Return row indices at evenly spaced ranks of `x`, after the four at each extreme."""
    order = np.argsort(x)
    return np.concatenate([order[:4], order[-4:], order[:: len(x) // 40]])
