"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest

import hatmatrix as hm
from hatmatrix.cli import main
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    for directory in ("examples", "tests/data"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for command in re.findall(r"^hatmatrix (.*examples/[^|<>\n]*)$", code, re.M):
            main(shlex.split(command, comments=True))
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("name", hm.MODULE_PATHS)
def test_every_public_function_has_an_example(name):
    assert ">>>" in getattr(hm, name).__doc__
