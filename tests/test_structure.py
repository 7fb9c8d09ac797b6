"""What import-linter cannot hold: modules that are started by name, and the names that we use."""

import ast
import graphlib
import re
from collections import Counter

import grimp
import pytest

from meshctl import variables
from meshctl.allocators.slurm import states
from tests.site import ROOT


@pytest.fixture(scope="module")
def sources():
    """Each module's syntax tree."""
    found = {}
    for folder in ("meshctl", "allocators", "rdma"):
        for path in (ROOT / folder).rglob("*.py"):
            if path.parent.name == "boot":  # which is no package
                continue
            parts = path.relative_to(ROOT).with_suffix("").parts
            name = ".".join(parts if folder == "meshctl" else ("meshctl", *parts))
            found[name.removesuffix(".__init__")] = ast.parse(path.read_text())
    return found


def texts(tree):
    """Its strings, apart from docstrings."""
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (n for n in ast.walk(tree) if isinstance(n, ast.Constant) and id(n) not in prose)
    return [node.value for node in constants if isinstance(node.value, str)]


def test_there_is_no_circle_of_imports_and_starts_by_name(sources):
    imports = grimp.build_graph("meshctl", cache_dir=None)
    modules, packages = {}, {}
    for name, tree in sources.items():
        named = {m for text in texts(tree) for m in re.findall(r"meshctl(?:\.\w+)+", text)}
        started = {f"{m}.__main__" if f"{m}.__main__" in sources else m for m in named}
        used = imports.find_modules_directly_imported_by(name) | (started & sources.keys())
        modules[name] = used - {name, "meshctl"}  # which imports each public name on first use
        for other in modules[name] if name != "meshctl" else ():
            ours, theirs = name.split(".")[1], other.split(".")[1]
            packages.setdefault(ours, set()).update({theirs} - {ours})
    assert "meshctl.supervisor.__main__" in modules["meshctl.agent.candidate"]
    for graph in (modules, packages):
        graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which shows the circle


def test_no_two_classes_share_a_name(sources):
    ours = [tree for name, tree in sources.items() if name != "meshctl.train.starter"]
    names = Counter(n.name for tree in ours for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_variable_is_named_in_one_module(sources):
    named = {value for name, value in vars(variables).items() if name.isupper()}
    for name, tree in sources.items():
        spelled = {v for text in texts(tree) for v in re.findall(r"\bMESHCTL_[A-Z_]+", text)}
        assert spelled <= named, name


def test_only_allocators_and_config_know_the_scheduler(sources):
    words = states.WAITING | states.CLOSING | states.ENDED.keys()
    for name, tree in sources.items():
        if not name.startswith(("meshctl.allocators", "meshctl.config")):
            assert not words & set(texts(tree)), name
            assert "config.allocator" not in ast.unparse(tree), name
