"""The message catalog, which renders notes and the report's sentences in each language.

languages/LANGUAGE/TOPIC.toml holds `str.format` templates in its table `text`. By default a float
has three significant digits and a list is enumerated. These format specifications are added:

{p_value:p}        "p = 0.012" or "p < 0.001".
{columns:all}      Every item of a list, instead of the first eight.
{count:row|rows}   The first word if the value is 1, True or a list of one item, else the second.
{row_count:rows}   "rows 3 and 7" if there is a field `rows` with their labels, else "2 rows".
{shape:@shapes}    The template in the table `shapes` whose key is the value. A value that is not
                   a string selects the key "true" or "false".
"""

import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any

from hatmatrix.core.note import TEXT_NOTE, Note
from hatmatrix.errors import check_choice
from hatmatrix.reporting.numbers import format_number, format_p_statement

LANGUAGES = ("en", "zh")
_MAX_LISTED, _MAX_LISTED_ROWS = 8, 10
_STRAY_SPACE = re.compile("[\u3000-\u9fff\uff00-\uffef] [\u3000-\u9fff\uff00-\uffef]")


@cache
def find_topics(language: str) -> dict[str, Path]:
    directory = Path(__file__).with_name("languages") / language
    return {path.stem: path for path in directory.glob("*.toml")}


@cache
def load_catalog(language: str, topic: str) -> dict[str, Any]:
    return tomllib.loads(find_topics(language)[topic].read_text("utf-8"))


def _concatenate_texts(left: str, right: str) -> str:
    """A Chinese template has a space beside each field, which only Latin text or a number needs."""
    is_stray = _STRAY_SPACE.search(left[-2:] + right[:2])
    return left.removesuffix(" ") + right.removeprefix(" ") if is_stray else left + right


@dataclass(frozen=True)
class MessageCatalog:
    """Field values are never interpreted as templates."""

    language: str = "en"
    topic: str = "report"

    def __post_init__(self) -> None:
        check_choice("language", self.language, LANGUAGES)

    def format_note(self, note: Note) -> str:
        if note.code == TEXT_NOTE:
            return str(note.values["text"])
        topic, _, key = note.code.partition(".")
        return MessageCatalog(self.language, topic).format_message(key, **note.values)

    def format_message(self, key: str, /, **fields: Any) -> str:
        return self._format_template("text", key, fields)

    def format_list(self, items: Iterable[Any], max_count: int = _MAX_LISTED) -> str:
        texts = list(map(str, items))
        return self._join_items(texts[:max_count], len(texts))

    def join_sentences(self, *sentences: str) -> str:
        return self._format_common("space").join(filter(None, sentences))

    def get_name(self, key: str) -> str:
        """Return the display name of a table column, a model or a test."""
        return load_catalog(self.language, self.topic)["names"].get(key, key)

    def get_label(self, key: str) -> str:
        """Return the display name without its article, for a table or a plot."""
        return self.get_name(key).removeprefix("the ").removeprefix("a ")

    @property
    def plot_labels(self) -> dict[str, str]:
        return load_catalog(self.language, self.topic)["plots"]

    def _format_template(self, table: str, key: str, fields: Mapping[str, Any]) -> str:
        template = load_catalog(self.language, self.topic)[table][key]
        text = ""
        for literal, name, spec, _ in Formatter().parse(template):
            text = _concatenate_texts(text, literal)
            if name:
                text = _concatenate_texts(
                    text, self._format_field(fields[name], spec or "", fields)
                )
        return text

    def _format_field(self, value: Any, spec: str, fields: Mapping[str, Any]) -> str:
        is_list = isinstance(value, list | tuple)
        if spec.startswith("@"):
            key = value if isinstance(value, str) else "true" if value else "false"
            return self._format_template(spec[1:], key, fields)
        if "|" in spec:
            return spec.split("|")[(len(value) if is_list else value) != 1]
        if spec == "rows":
            return self._format_rows(fields.get("rows", ()), value)
        if spec and value in ("nan", "inf", "-inf"):  # A saved file stores these as strings.
            value = float(value)
        if spec == "p":
            return format_p_statement(value)
        if is_list:
            return self.format_list(value, len(value) if spec == "all" else _MAX_LISTED)
        if isinstance(value, float) and not spec:
            return format_number(value, 3)
        if spec == ".0%" and 0.99 < value < 1:
            return f"{min(value, 0.999):.1%}"
        return format(value, spec)

    def _format_rows(self, labels: Sequence[str], count: int) -> str:
        listed = self._join_items(list(labels[:_MAX_LISTED_ROWS]), count) if labels else ""
        key = "labeled_rows" if labels else "single_row" if count == 1 else "counted_rows"
        return self._format_common(key, labels=listed, count=count)

    def _join_items(self, texts: list[str], total_count: int) -> str:
        if total_count > len(texts):
            texts = [*texts, self._format_common("more", count=total_count - len(texts))]
        if len(texts) < 2:
            return "".join(texts)
        first = self._format_common("comma").join(texts[:-1])
        return self._format_common("and", first=first, last=texts[-1])

    def _format_common(self, key: str, **fields: Any) -> str:
        return MessageCatalog(self.language, "common").format_message(key, **fields)
