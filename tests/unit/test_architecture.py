"""Rules of the architecture page that import-linter's layers do not express."""

import ast
import graphlib
import importlib

import grimp
import pytest

import hatmatrix as hm
from hatmatrix.models.fit import Fit
from tests.support import ROOT

#: Private names of the standard library, pandas, Dask and python-docx.
FOREIGN_NAMES = {
    "_tc",
    "_tr",
    "_replace",
    "_asdict",
    "_fields",
    "_getframe",
    "_meta",
    "_get_column_array",
    "_HANDLER",
}


def test_module_imports_have_no_cycle():
    graph = grimp.build_graph("hatmatrix", cache_dir=None)
    modules = graph.modules - {"hatmatrix"}  # it resolves its public names lazily
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)


def test_every_result_is_a_direct_subclass_of_fit():
    for module in hm.MODEL_MODULES.values():
        importlib.import_module(f"hatmatrix.{module}")
    results = Fit.__subclasses__()
    assert len(results) > 10
    assert [kind for kind in results if kind.__bases__ != (Fit,) or kind.__subclasses__()] == []


@pytest.fixture(scope="module")
def syntax_trees():
    paths = (ROOT / "src" / "hatmatrix").rglob("*.py")
    return {path: list(ast.walk(ast.parse(path.read_text("utf-8")))) for path in paths}


def test_no_module_uses_private_members_of_another(syntax_trees):
    violations = []
    for path, nodes in syntax_trees.items():
        defined, used = set(FOREIGN_NAMES), set()
        for node in nodes:
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.Name(id=name, ctx=ast.Store())
                    | ast.Attribute(attr=name, ctx=ast.Store())
                ):
                    defined.add(name)
                case ast.Attribute(attr=name) | ast.alias(name=name) if name[-1] != "_":
                    used.add(name)
        violations += [(path.name, name) for name in used - defined if name[0] == "_"]
    assert violations == []


def test_only_the_data_package_tests_the_type_of_a_source(syntax_trees):
    violations = [
        (path.name, node.lineno)
        for path, nodes in syntax_trees.items()
        for node in nodes
        if "data" not in path.relative_to(ROOT).parts
        and isinstance(node, ast.Call)
        and getattr(node.func, "id", "") == "isinstance"
        and ast.unparse(node.args[1]).endswith("Source")
    ]
    assert violations == []
