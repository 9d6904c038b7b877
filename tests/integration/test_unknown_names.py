"""An unknown name never leads to the suggestion of a different statistical model."""

import traceback

import pytest

import hatmatrix as hm
from hatmatrix.cli import main

pytestmark = pytest.mark.parametrize("name", ["glmm", "linear_regression", "gee"])


def test_unknown_function_lists_the_functions(name):
    with pytest.raises(AttributeError, match="ols, ") as error:
        getattr(hm, name)
    assert "Did you mean" not in "".join(traceback.format_exception(error.value))


def test_unknown_command_lists_the_commands(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "examples/cars.csv", "dist ~ speed"])
    message = capsys.readouterr().err
    assert "ols, " in message
    assert "Did you mean" not in message
