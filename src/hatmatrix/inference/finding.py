"""The record of one diagnosis."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """One diagnosis. docs/diagnostics.md lists the kinds and their figures.

    `rows` are the user's row labels, and `positions` are the same rows' zero-based indices in the
    data. `equations` use the column names.
    """

    kind: str
    columns: tuple[str, ...] = ()
    figures: dict[str, float] = field(default_factory=dict)
    rows: tuple[str, ...] = ()
    positions: tuple[int, ...] = ()
    equations: tuple[str, ...] = ()

    def count_rows(self) -> int:
        """Return the number of rows concerned, which may exceed the number of labels."""
        return max(len(self.rows), int(self.figures.get("count", 0)))
