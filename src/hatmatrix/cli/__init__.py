"""The `hatmatrix` command."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from cyclopts import App, CycloptsError, UnknownCommandError

import hatmatrix
from hatmatrix.cli.models import build_model_command
from hatmatrix.errors import HatmatrixError, HatmatrixWarning
from hatmatrix.reporting.console import ASCII_FALLBACK, escape_for_stream
lazy from hatmatrix.cli.analysis import build_analysis_command
lazy from hatmatrix.cli.compile import compile_kernels
lazy from hatmatrix.cli.predict import write_predictions

_COMMAND_NAMES = [
    "analyze",
    "compare",
    *(name.replace("_", "-") for name in hatmatrix.MODEL_MODULES),
    "predict",
    "compile",
]


def _build_application(first_argument: str) -> App:
    app = App(
        name="hatmatrix",
        help='Regression analysis, as in: hatmatrix ols data.csv "y ~ x + g"',
        help_format="plaintext",
        version=hatmatrix.__version__,
        result_action="return_value",
    )
    # Importing only the requested command keeps the start-up time low.
    for name in [first_argument] if first_argument in _COMMAND_NAMES else _COMMAND_NAMES:
        app.command(_load_command(name), name=name, sort_key=_COMMAND_NAMES.index(name))
    return app


def _load_command(name: str) -> Callable[..., None]:
    if name == "predict":
        return write_predictions
    if name == "compile":
        return compile_kernels
    function = getattr(hatmatrix, name.replace("-", "_"))
    if name in ("analyze", "compare"):
        return build_analysis_command(function)
    return build_model_command(function)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. Invalid input prints a message and exits with status 2."""
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    if tokens and tokens[0] in hatmatrix.MODEL_MODULES:
        tokens[0] = tokens[0].replace("_", "-")
    if isinstance(sys.stdout, io.TextIOWrapper):  # The help text is printed by cyclopts.
        sys.stdout.reconfigure(errors=ASCII_FALLBACK)
    with warnings.catch_warnings():
        warnings.simplefilter("always", HatmatrixWarning)
        warnings.showwarning = _show_warning
        try:
            app = _build_application(tokens[0] if tokens else "")
            app(tokens, exit_on_error=False, print_error=False)
            sys.stdout.flush()
        except BrokenPipeError:
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.close()
        except UnknownCommandError:
            # The nearest name is often another statistical model, so none is suggested.
            names = ", ".join(_COMMAND_NAMES)
            _exit_with_error(f"Unknown command {tokens[0]!r}. The commands are {names}.")
        except (HatmatrixError, CycloptsError, OSError, UnicodeError) as error:
            _exit_with_error(str(error))
        except MemoryError:
            _exit_with_error("There is not enough memory for this model.")
        except KeyboardInterrupt:
            sys.exit(130)


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(escape_for_stream(f"Warning: {message}", sys.stderr), file=sys.stderr)


def _exit_with_error(message: str) -> NoReturn:
    for line in f"Error: {message}".split("\n"):
        print(escape_for_stream(line, sys.stderr), file=sys.stderr)
    sys.exit(2)
