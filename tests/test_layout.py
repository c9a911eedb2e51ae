"""The order of imports that docs/design.md describes."""

import ast
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from places import TESTS

import lm_eval_uspace
from lm_eval_uspace.sources import SOURCES

PACKAGE = Path(lm_eval_uspace.__file__).parent
# Each part may import only itself and those before it.
ORDER = [
    "utils", "matching", "data", "store", "model", "sources", "grading", "scores", "api",
    "analysis", "report", "harness", "cli",
]  # fmt: skip
MODEL_LIBRARIES = {"torch", "transformers", "lm_eval", "accelerate"}


def nodes(tree):
    """All but those that only a type checker sees."""
    for node in ast.iter_child_nodes(tree):
        if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield node
            yield from nodes(node)


def imports_by_module():
    for path in PACKAGE.rglob("*.py"):
        names = set()
        for node in nodes(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, path
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
        if names and path != PACKAGE / "__init__.py":
            yield ".".join(path.relative_to(PACKAGE).with_suffix("").parts), names


def rank(module):
    (place,) = [i for i, part in enumerate(ORDER) if f"{module}.".startswith(f"{part}.")]
    return place


def test_no_part_imports_a_later_one():
    prefix = "lm_eval_uspace."
    upward = [
        (module, name)
        for module, names in imports_by_module()
        for name in names
        if name.startswith(prefix) and rank(name.removeprefix(prefix)) > rank(module)
    ]
    assert not upward


@pytest.mark.slow
def test_what_reads_and_reports_names_no_model_library():
    light = ("matching", "data", "store", "grading", "analysis", "report", "model.engine.scheduler")
    for module, names in imports_by_module():
        if module.startswith(light) and module != "grading.model_judges":
            assert not MODEL_LIBRARIES & {name.partition(".")[0] for name in names}, module


def test_outside_the_harness_only_what_must_mean_the_same_as_under_hf_imports_lm_eval():
    importing = {
        module
        for module, names in imports_by_module()
        if not module.startswith("harness.") and any(n.startswith("lm_eval.") for n in names)
    }
    assert importing == {"model.hf_compat", "model.loading", "model.options"}


def test_every_package_is_in_the_wheel():
    listed = (TESTS.parent / "setup.cfg").read_text().split()
    for path in PACKAGE.rglob("__init__.py"):
        assert ".".join(path.parent.relative_to(PACKAGE.parent).parts) in listed


def test_every_source_has_an_entry_point_for_lm_evals_own_loader():
    points = entry_points(group="lm_eval.models")
    for name in SOURCES:
        assert points[f"uspace-{name}"].load().source_name == name
