"""Format 2 of a model file, which docs/saving.md describes. It depends on no model class."""

import math
from typing import Any

import msgspec
import numpy as np

from hatmatrix.serialization.schema.base import Record
from hatmatrix.serialization.schema.model import Model


def encode_record(record: Record) -> dict[str, Any]:
    """The record as strict JSON values, with "nan", "inf" and "-inf" as strings."""
    return _quote_non_finite(msgspec.to_builtins(record, enc_hook=np.generic.item))


def decode_model(parts: dict[str, Any]) -> Model:
    """Check the type and range of every field. Lax mode reads the quoted non-finite numbers."""
    return msgspec.convert(parts, Model, strict=False)


def _quote_non_finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: _quote_non_finite(item) for key, item in value.items()}
    return list(map(_quote_non_finite, value)) if isinstance(value, list | tuple) else value
