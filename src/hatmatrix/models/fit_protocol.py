"""The view of a `Fit` that the modules behind its methods take, since it imports them."""

from typing import Protocol

from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.models.predictor import Predictor
from hatmatrix.models.response_scale import ResponseInverse
from hatmatrix.models.training_domain import TrainingDomain
from hatmatrix.models.training_summary import TrainingSummary
from hatmatrix.reporting.tables import Table


class FitLike(Protocol):
    @property
    def title(self) -> str: ...

    @property
    def design(self) -> Design: ...

    @property
    def predictor(self) -> Predictor: ...

    @property
    def training(self) -> TrainingSummary: ...

    @property
    def frame(self) -> ModelFrame | None: ...

    @property
    def domain(self) -> TrainingDomain: ...

    def get_response_inverse(self, scale: str | None) -> ResponseInverse: ...

    def tabulate_coefficients(self, level: float = 0.95) -> Table: ...
