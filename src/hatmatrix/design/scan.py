"""A pass over a source whose errors name their row."""

from collections.abc import Callable

from hatmatrix.data.source import Chunk, Source
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.evaluation import InvalidValueError

CHUNK_ROWS = 1 << 17


def scan_source[S](
    source: Source,
    summarize: Callable[[Chunk], S],
    merge: Callable[[S, S], S],
    chunk_rows: int = CHUNK_ROWS,
) -> S:
    """Call `source.reduce`, and add the row's label to any error about a value."""

    def summarize_chunk(chunk: Chunk) -> S:
        try:
            return summarize(chunk)
        except InvalidValueError as error:
            raise InvalidValueError(error.problem, chunk.start + error.row, error.remedy) from None

    try:
        return source.reduce(summarize_chunk, merge, chunk_rows)
    except InvalidValueError as error:
        raise HatmatrixError(_format_row_error(error, source)) from None


def _format_row_error(error: InvalidValueError, source: Source) -> str:
    return f"{error.problem} in row {source.row_label(error.row)}. {error.remedy}".strip()
