"""Command-line options generated from a function's signature and docstring."""

import inspect
import re
from annotationlib import Format, call_evaluate_function
from collections.abc import Callable, Collection, Iterator, Sequence
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

import numpy as np
from cyclopts import Group, Parameter

from hatmatrix.core.types import Floats
from hatmatrix.errors import HatmatrixError

# These options hold column names or equations, even where the value parses as a number.
_TEXT_OPTIONS = frozenset(("weights", "frequency", "cluster", "constraints", "variance"))
_STRING_LISTS = {Sequence[str], Collection[str], list[str], tuple[str, ...]}

type OptionValue = int | float | str | list[OptionValue]


class Option(inspect.Parameter):
    """A keyword parameter for cyclopts, with the member types of its declared annotation."""

    member_types: frozenset[Any]


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature. Names that are imported only for type checking stay unresolved."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def flatten_annotation(annotation: Any, seen: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield the member types other than None, through unions, aliases, Literal and Annotated."""
    origin = get_origin(annotation)
    if isinstance(alias := origin or annotation, TypeAliasType):
        if alias not in seen:
            value = call_evaluate_function(alias.evaluate_value, Format.FORWARDREF)
            yield from flatten_annotation(value, (*seen, alias))
    elif origin is Union or origin is Annotated:
        for member in get_args(annotation)[: 1 if origin is Annotated else None]:
            yield from flatten_annotation(member, seen)
    elif origin is Literal:
        yield from (type(value) for value in get_args(annotation) if value is not None)
    elif annotation is not None and annotation is not NoneType:
        yield annotation


def _select_option_type(member_types: frozenset[Any]) -> Any:
    """Return the type that cyclopts converts to. `parse_option` parses what remains a string."""
    if member_types in ({bool}, {int}, {float}):
        return next(iter(member_types))
    if member_types & _STRING_LISTS and member_types <= {str, *_STRING_LISTS}:
        return list[str]
    return str


def build_options(function: Callable[..., Any], group: Group, skip: int) -> list[Option]:
    """Return an option for each parameter of `function` after the first `skip`."""
    documented = re.findall(
        r"^([\w, ]+?)(?: ?:.*)?\n((?: {4}.*\n?)+)", inspect.getdoc(function) or "", re.M
    )
    help_texts = {
        name: " ".join(text.split()) for names, text in documented for name in names.split(", ")
    }
    options = []
    for parameter in list(get_signature(function).parameters.values())[skip:]:
        name, default = parameter.name, parameter.default
        member_types = frozenset(flatten_annotation(parameter.annotation))
        option_type = _select_option_type(member_types)
        settings = Parameter(
            alias="-o" if name == "output" else None,
            show_default=default is not False and default not in (None, ()),
            help=help_texts.get(name, ""),
            group=group,
            negative=None if option_type is bool and default is not False else (),
            allow_leading_hyphen=option_type is not bool,
        )
        annotation = Annotated[option_type, settings]  # type: ignore[valid-type]
        option = Option(name, Option.KEYWORD_ONLY, default=default, annotation=annotation)
        option.member_types = member_types
        options.append(option)
    return options


def set_signature(command: Any, parameters: Sequence[inspect.Parameter]) -> None:
    """Replace the signature from which cyclopts builds the command's parser."""
    command.__signature__ = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def pop_option_values(
    options: Sequence[Option], values: dict[str, Any], column_names: Collection[str] = ()
) -> dict[str, Any]:
    """Remove these options from `values`, and return them parsed. A comma in one of the
    `column_names` is not a separator."""
    return {
        option.name: _parse_option(option, values.pop(option.name), column_names)
        for option in options
        if option.name in values
    }


def _parse_option(option: Option, value: Any, column_names: Collection[str]) -> Any:
    if isinstance(value, list) and len(value) == 1 and str in option.member_types:
        return value[0]
    if option.name == "cluster" and "," in value and value not in column_names:
        return [name.strip() for name in value.split(",")]
    if not isinstance(value, str) or option.member_types == {str} or option.name in _TEXT_OPTIONS:
        return value
    if option.name == "sigma":
        return _read_matrix(value)
    if bool in option.member_types and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return parse_assignments(value) if "=" in value else _parse_value(value)


def _parse_value(text: str) -> OptionValue:
    """Parse a number or a comma-separated list. Any other text is returned unchanged."""
    if "," in text:
        return [_parse_value(item.strip()) for item in text.strip("[]").split(",") if item.strip()]
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return text


def parse_assignments(text: str) -> dict[str, OptionValue]:
    """Parse text such as "g=a, x=1,2,3" into a dict."""
    assignments = re.split(r",(?=[^,=]*=)", text)
    if not all("=" in assignment for assignment in assignments):
        raise HatmatrixError(f"Expected comma-separated NAME=VALUE pairs, not {text!r}.")
    pairs = (assignment.rpartition("=") for assignment in assignments)
    return {name.strip(): _parse_value(value.strip()) for name, _, value in pairs}


def _read_matrix(path: str) -> Floats:
    try:
        return np.loadtxt(path, delimiter=",", encoding="utf-8-sig")
    except ValueError as error:
        raise HatmatrixError(f"{path!r} must hold only comma-separated numbers: {error}") from None
