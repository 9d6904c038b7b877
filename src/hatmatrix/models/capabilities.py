"""Methods of `Fit` that exist only for the models that have a capability."""

import functools
from collections.abc import Callable
from typing import Any, cast

from hatmatrix.errors import HatmatrixError

COEFFICIENTS = "coefficients"
COVARIANCE = "a valid covariance of its coefficients"
LEAST_SQUARES = "an unpenalised least-squares solution"
ALL_CAPABILITIES = frozenset((COEFFICIENTS, COVARIANCE, LEAST_SQUARES))


class NotApplicableError(HatmatrixError, AttributeError):
    """A method that has no meaning for this model. `hasattr` is false for it."""


class _ConditionalAttribute:
    def __init__(self, attribute: Any, capability: str) -> None:
        self.attribute, self.capability = attribute, capability
        functools.update_wrapper(cast(Any, self), getattr(attribute, "fget", attribute))

    def __get__(self, instance: Any, owner: Any) -> Any:
        if self.capability not in owner.capabilities:
            raise NotApplicableError(
                f"{vars(self)['__name__']} does not apply to this model "
                f"({owner.__name__ if instance is None else instance.title}), "
                f"which does not have {self.capability}."
            )
        return self.attribute.__get__(instance, owner)


def requires[T](capability: str) -> Callable[[T], T]:
    """Expose a method or property only if its class lists `capability` in `capabilities`."""

    def decorate(attribute: Any) -> Any:
        return _ConditionalAttribute(attribute, capability)

    return decorate
