"""Translation of the library's advice from Python keywords to command-line flags."""

import inspect
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import hatmatrix
from hatmatrix.errors import HatmatrixError, HatmatrixWarning
from hatmatrix.reporting.console import escape_for_stream
from hatmatrix.reporting.page import Page

_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_ARGUMENTS = rf"(?:{_STRING}|[^()\n]|\((?:[^()\n]|\([^()\n]*\))*\))*+"
_VALUE = rf"{_STRING}|\{{[^{{}}]*\}}|\[[^\[\]]*\]|\.\.\.|-?\w+(?:[./]\w+|-\d+)*"
# The first four alternatives are copied unchanged: a string, a backticked name, a coefficient name
# such as g[a], and the indented excerpt of a formula.
_TOKEN = rf"""(?x:
    (?<![\w)]){_STRING}(?!\w) | `[^`\n]*` | \w\[[^\]\n]*\] | \n\ \ .*
  | (?<![\w./\\-])(?:
        (?P<function>\.?[A-Za-z_][\w.]*)\((?P<arguments>{_ARGUMENTS})\)
      | (?P<keyword>[a-z_]+)=(?!=)(?P<value>{_VALUE})?
        (?P<alternatives>(?:(?:,\ |\ or\ |\ to\ )(?:{_STRING}|True|False))*)
      | (?P<name>[a-z]+(?:_[a-z]+)+\b|^[a-z]+(?=\ (?:must|goes|requires|needs\ a)\b))(?![.(\[:]\w)
    )
)"""
# Method parameters whose flag has another name.
_FLAG_ALIASES = {"type": ("anova_type",), "kind": ("intervals", "plot_kind")}


@dataclass
class AdviceTranslator:
    """Rewrites `header_row=3` as `--header-row 3`, for the options of one command.

    Quoted text, formula calls such as `s(x, k=20)` and the strings in `user_texts` are preserved.
    """

    option_names: frozenset[str]
    user_texts: set[str] = field(default_factory=set)

    def preserve_texts(self, texts: Iterable[object]) -> None:
        """Register paths, formulas and column names that could be mistaken for Python syntax."""
        self.user_texts.update(
            text
            for text in texts
            if isinstance(text, str) and ("=" in text or "(" in text or text in self.option_names)
        )

    def translate_text(self, text: str) -> str:
        present = sorted((each for each in self.user_texts if each in text), key=len, reverse=True)
        literals = [rf"(?<!\w){re.escape(each)}(?![\w=])" for each in present]
        return re.sub("|".join([*literals, _TOKEN]), self._translate_token, text)

    def translate_page(self, page: Page) -> Page:
        """Translate the notes and the lines below each table."""
        sections = [
            replace(section, lines=list(map(self.translate_text, section.lines)))
            for section in page.sections
        ]
        return replace(page, sections=sections, notes=list(map(self.translate_text, page.notes)))

    def print_remarks(self, remarks: Iterable[str]) -> None:
        for remark in remarks:
            print(escape_for_stream(self.translate_text(remark), sys.stderr), file=sys.stderr)

    @contextmanager
    def translate_messages(self) -> Iterator[None]:
        """Translate the errors and warnings that are raised in the block."""
        show_warning = warnings.showwarning

        def show_translated(message: Warning | str, category: type[Warning], *args, **kwargs):  # type: ignore[no-untyped-def]
            if issubclass(category, HatmatrixWarning):
                message = self.translate_text(str(message))
            show_warning(message, category, *args, **kwargs)

        warnings.showwarning = show_translated
        try:
            yield
        except HatmatrixError as error:
            raise HatmatrixError(self.translate_text(str(error))) from error
        finally:
            warnings.showwarning = show_warning

    def _translate_token(self, match: re.Match[str]) -> str:
        if match["function"]:
            return self._translate_call(match["function"], match["arguments"]) or match[0]
        name = match["keyword"] or match["name"]
        candidates = (name, *_FLAG_ALIASES.get(name, ()))
        option = next((each for each in candidates if each in self.option_names), None)
        if option is None:
            return match[0]
        alternatives = re.sub(
            rf"{_STRING}|True|False",
            lambda each: _format_value(each[0]) or _format_flag(option, each[0]),
            match["alternatives"] or "",
        )
        return _format_flag(option, match["value"]) + alternatives

    def _translate_call(self, function: str, arguments: str) -> str | None:
        """Return the command or flag for a call, or None for a formula function such as s()."""
        name = function.removeprefix("hm.").removeprefix("fit.").removeprefix(".")
        keywords: Mapping[str, str] = dict(re.findall(rf"(\w+)=({_VALUE})?", arguments))
        flags = [_format_flag(keyword, value) for keyword, value in keywords.items()]
        if name in (*hatmatrix.MODEL_MODULES, "predict", "compare", "analyze"):
            return " ".join(["hatmatrix", name.replace("_", "-"), *flags])
        if name == "read":
            return " ".join(flags)
        is_method = name != function or not arguments
        if name in self.option_names and is_method:
            positional = re.match(_STRING, arguments)
            suffix = [self.translate_text(f"{key}={value}") for key, value in keywords.items()]
            return " ".join([_format_flag(name, positional[0] if positional else None), *suffix])
        return None


def create_translator(options: Iterable[inspect.Parameter], *texts: object) -> AdviceTranslator:
    # The notes of a fit also refer to --mean, an option of `hatmatrix predict`.
    translator = AdviceTranslator(frozenset(["mean", *(option.name for option in options)]))
    translator.preserve_texts(texts)
    return translator


def _format_flag(option: str, value: str | None) -> str:
    flag = "--" + "no-" * (value == "False") + option.replace("_", "-")
    return f"{flag} {_format_value(value or '')}".rstrip()


def _format_value(literal: str) -> str:
    """Convert a Python literal to a shell argument. A boolean has none."""
    if literal in ("True", "False"):
        return ""
    if literal.startswith(("{", "[")):
        items = re.sub(r"""["']""", "", literal[1:-1]).replace(": ", "=").replace(", ", ",")
        return "NAME=VALUE" if literal == "{...}" else items
    if literal.startswith(("'", '"')):
        text = literal[1:-1]
        return text if re.fullmatch(r"\w[\w-]*", text) else literal if '"' in text else f'"{text}"'
    return literal
