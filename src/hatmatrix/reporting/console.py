"""Text that a terminal can display in its own encoding."""

import codecs
import unicodedata
from typing import TextIO

from hatmatrix.errors import escape_control_characters

#: The name of the codec error handler that substitutes ASCII for unencodable characters.
ASCII_FALLBACK = "hatmatrix_ascii"

_ASCII_EQUIVALENTS = {
    **dict.fromkeys("─–−", "-"),
    **dict.fromkeys("╭╮╰╯", "+"),
    **dict.fromkeys("“”", '"'),
    "│": "|",
    "²": "^2",
    "√": "sqrt",
    "≤": "<=",
    "≥": ">=",
    "≈": "~",
    "±": "+/-",
    "×": "x",
    "…": "...",
    "→": "->",
    "∞": "inf",
    "✓": "yes",
}


def _replace_unencodable(error: UnicodeError) -> tuple[str, int]:
    """Spell out a symbol or Greek letter, and give any other character as its escape sequence."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    replacement = _ASCII_EQUIVALENTS.get(character) or ascii(character)[1:-1]
    if "α" <= character <= "ω":
        replacement = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
    return replacement, error.start + 1


codecs.register_error(ASCII_FALLBACK, _replace_unencodable)


def escape_for_stream(text: str, stream: TextIO | None) -> str:
    """Escape control characters, and replace the characters that `stream` cannot encode."""
    text = escape_control_characters(text)
    if text.isascii():
        return text
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return text.encode(encoding, ASCII_FALLBACK).decode(encoding)
