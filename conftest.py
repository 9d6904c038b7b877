from pathlib import Path

import pytest

import hatmatrix


@pytest.fixture(autouse=True)
def _set_up_directory_and_doctests(monkeypatch, doctest_namespace):
    monkeypatch.chdir(Path(__file__).parent)
    doctest_namespace["hm"] = hatmatrix
