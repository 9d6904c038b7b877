"""The protocol of a smooth basis: construction from data, evaluation and penalty."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np

from hatmatrix.core.banded import Band
from hatmatrix.core.types import Floats
from hatmatrix.design.smooths.unique_points import Points

KINDS: dict[str, type[Basis]] = {}


class Basis(ABC):
    """Functions of one or more numeric variables, and a penalty on their coefficients.

    A frozen dataclass that derives from `Basis` with `name="fourier"` is used by
    `s(x, bs="fourier")`. Centring, `by=`, tensor products and selection are applied elsewhere.

    >>> sorted(KINDS.keys() & {"cr", "tp"})
    ['cr', 'tp']
    """

    #: Whether the basis can be a function of several variables at once.
    multivariate: ClassVar[bool] = False
    #: Whether the coefficients are function values, which a tensor product's penalties need.
    holds_values: ClassVar[bool] = False
    #: Whether the data needs a distinct point for each function.
    needs_points: ClassVar[bool] = True

    def __init_subclass__(cls, name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if name is not None:
            KINDS[name] = cls

    @classmethod
    def get_default_size(cls, dimension: int) -> int:
        return 10

    @classmethod
    def get_min_size(cls, dimension: int, order: tuple[int, ...]) -> int:
        return 3

    @classmethod
    @abstractmethod
    def construct(cls, points: Points, size: int, order: tuple[int, ...]) -> Self:
        """Build the basis from the distinct `points`, with `size` = `k` and `order` = `m`."""

    @abstractmethod
    def evaluate(self, x: Floats) -> Floats | Band:
        """Return the basis matrix, with a row for each row of `x`."""

    @abstractmethod
    def penalty_root(self) -> Floats:
        """Return the full-row-rank matrix R for which the penalty is |R coef|^2."""

    def differentiate(self, x: Floats, axis: int) -> Band | None:
        """Return the exact derivative of `evaluate` in one variable, or None for differences."""
        return None

    def compute_expansion(self) -> Floats | None:
        """Return the map to the coefficients of a sparser basis, if `evaluate` uses one."""
        return None


class Shrunk(Basis):
    """A mixin that penalises the null space of a basis, with a tenth of the smallest positive
    eigenvalue of its penalty (Marra and Wood 2011).
    """

    def penalty_root(self) -> Floats:
        root = super().penalty_root()  # type: ignore[safe-super]
        _, singular, axes = np.linalg.svd(root)
        null_singular_value = singular[-1] * 0.1**0.5 if len(singular) else 1.0
        return (
            np.append(singular, [null_singular_value] * (len(axes) - len(singular)))[:, None] * axes
        )
