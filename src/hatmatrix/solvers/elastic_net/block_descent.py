"""The group lasso from a Gram matrix, by block coordinate descent.

Where correlation makes the sweeps slow, Newton steps on the nonzero groups alternate with them.
"""

import numpy as np
lazy from scipy.linalg import lapack

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import kernel
from hatmatrix.runtime.threads import raise_if_cancelled
from hatmatrix.solvers.elastic_net.active_set import ActiveSet
from hatmatrix.solvers.elastic_net.penalty import GroupPenalty, Penalty

_MAX_NEWTON_STEPS, _MAX_HALVINGS, _SWEEPS_PER_NEWTON_STEP = 200, 20, 4
_MAX_CALL_WORK = 200_000_000  # multiplications in one call of the kernel, so that Ctrl-C is prompt


def create_gram_solver(penalty: Penalty) -> ActiveSet | BlockDescent:
    return BlockDescent() if isinstance(penalty, GroupPenalty) else ActiveSet()


class BlockDescent:
    def __init__(self) -> None:
        self.needs_newton = False

    def solve(
        self, gram: Floats, cross: Floats, penalty: Penalty, start: Floats, tolerance: float
    ) -> Floats:
        """Return a row of coefficients for each step. `gram` may be larger than `cross`."""
        assert isinstance(penalty, GroupPenalty)
        width, is_new = len(cross), penalty.find_path_starts()
        coefs, coef, first = np.empty((len(penalty), width)), start.copy(), 0
        square, (_, order, edges) = gram[:width, :width], penalty.groups
        for step in range(len(penalty)):
            if step and is_new[step]:
                coef, first = np.zeros(width), step
            if step - first > 1 and (decrement := penalty.l1[step - 2] - penalty.l1[step - 1]):
                ratio = min((penalty.l1[step - 1] - penalty.l1[step]) / decrement, 2)
                coef += ratio * (coef - coefs[step - 2]) * (coef != 0)
            current, gradient = penalty[step : step + 1], cross - square @ coef
            problem = gram, order, edges, *current.compute_column_weights(0), tolerance / 2
            for attempt in range(_MAX_NEWTON_STEPS):
                raise_if_cancelled()
                # At first, sweep for about as long as a Newton step would take.
                sweep_count = min(30 + width // 8, _MAX_CALL_WORK // width**2 + 1)
                sweep_count = _SWEEPS_PER_NEWTON_STEP if self.needs_newton else sweep_count
                _sweep_groups(*problem, sweep_count, coef, gradient)
                if current.compute_violations(coef[None], gradient[None])[0] <= tolerance:
                    break
                self.needs_newton |= attempt > 0
                if self.needs_newton:
                    _take_newton_step(square, current, coef, gradient)
                    gradient = cross - square @ coef
            coefs[step] = coef
        return coefs


def _take_newton_step(gram: Floats, penalty: GroupPenalty, coef: Floats, gradient: Floats) -> None:
    """Update `coef` in place. A group whose direction would reverse stops at 0."""
    if not len(active := np.flatnonzero(norms := penalty.compute_norms(coef))):
        return
    penalty, norms, old = penalty.select_columns(active), norms[active], coef[active]
    (threshold, ridge), codes = penalty.compute_column_weights(0), penalty.groups.codes
    gram, gradient, curvature = gram[np.ix_(active, active)], gradient[active], threshold / norms
    rows, columns = np.nonzero(codes[:, None] == codes)
    hessian = gram.copy()
    hessian[rows, columns] -= (curvature * old / norms**2)[rows] * old[columns]
    hessian.flat[:: len(old) + 1] += curvature + ridge + 1e-11 * gram.diagonal().max()
    _, step, info = lapack.dposv(hessian.T, gradient - (curvature + ridge) * old, overwrite_a=True)
    for halvings in range(0 if info else _MAX_HALVINGS):
        new = old + step / 2**halvings
        new *= (penalty.groups.sum_by_group(new * old) > 0) | (threshold == 0)
        change = new - old
        # The difference of the norms, written without cancellation.
        norm_slopes = threshold / (norms + penalty.compute_norms(new)) + ridge / 2
        if change @ (gram @ change / 2 - gradient + norm_slopes * (new + old)) <= 0:
            coef[active] = new
            return


@kernel(fastmath={"reassoc", "contract"}, no_cfunc_wrapper=True)
def _sweep_groups(
    gram: Floats,
    order: Ints,
    edges: Ints,
    threshold: Floats,
    ridge: Floats,
    tolerance: float,
    sweep_count: int,
    coef: Floats,
    gradient: Floats,
) -> None:
    """Update `coef` and the negative `gradient` in place, by a proximal step for each group."""
    curvatures = np.zeros(len(edges) - 1)
    for group in range(len(curvatures)):
        members = order[edges[group] : edges[group + 1]]
        for j in members:  # Gershgorin's bound, which is exact for an orthonormal group
            row_sum = 0.0
            for i in members:
                row_sum += abs(gram[j, i])
            curvatures[group] = max(curvatures[group], row_sum)
    targets = np.zeros(len(coef))
    for _ in range(sweep_count):
        max_change = 0.0
        for group in range(len(curvatures)):
            members, curvature = order[edges[group] : edges[group + 1]], curvatures[group]
            squared_norm = squared_change = shrinkage = 0.0
            for j in members:
                targets[j] = curvature * coef[j] + gradient[j]
                squared_norm += targets[j] ** 2
            norm = np.sqrt(squared_norm)
            if norm > threshold[members[0]] * (1 + 1e-13):
                shrinkage = (1 - threshold[members[0]] / norm) / (curvature + ridge[members[0]])
            for j in members:
                change = shrinkage * targets[j] - coef[j]
                if change != 0:
                    coef[j], row = shrinkage * targets[j], gram[j]
                    squared_change += change**2
                    for i in range(len(gradient)):
                        gradient[i] -= change * row[i]
            max_change = max(max_change, curvature * np.sqrt(squared_change))
        if max_change <= tolerance:
            return
