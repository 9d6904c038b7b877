"""A message for the user, independent of its language."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

type NoteValue = int | float | str | list[str]

#: The code of a note that a format-1 model file stores as English text, under the key "text".
TEXT_NOTE = "text"


@dataclass(init=False)
class Note:
    """`code` is "topic.key", the template `key` of reporting/languages/*/topic.toml, and `values`
    are its fields.

    Saved models hold their notes, so a value must not come from a single row. The exception is
    `rows`, a list of row labels, which is not saved and needs a `row_count`.
    """

    code: str
    values: dict[str, NoteValue]

    def __init__(self, code: str, /, **values: float | np.generic | Iterable[object]) -> None:
        self.code = code
        self.values = {name: _convert_value(value) for name, value in values.items()}


def _convert_value(value: float | np.generic | Iterable[object]) -> NoteValue:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool):
        return int(value)
    return value if isinstance(value, int | float | str) else list(map(str, value))
