"""The names that `import lm_eval_uspace` gives to programs, editors and type checkers."""

import ast
import subprocess
import sys
from importlib import import_module, metadata
from pathlib import Path

import pytest

import lm_eval_uspace

INIT = Path(lm_eval_uspace.__file__)


def typed_names():
    """The module that a type checker takes each name from."""
    tree = ast.parse(INIT.read_text(encoding="utf-8"))
    (block,) = [node for node in tree.body if isinstance(node, ast.If)]
    assert ast.unparse(block.test) == "TYPE_CHECKING"
    return {alias.name: node.module for node in block.body for alias in node.names}


def test_the_typed_names_are_the_public_names():
    assert sorted(typed_names()) == sorted(lm_eval_uspace.__all__)
    assert sorted(lm_eval_uspace._MODULE_BY_NAME) == sorted(lm_eval_uspace.__all__)
    assert set(lm_eval_uspace.__all__) <= set(dir(lm_eval_uspace))
    assert INIT.with_name("py.typed").is_file()


def test_a_program_gets_what_a_type_checker_sees():
    for name, module in typed_names().items():
        assert getattr(lm_eval_uspace, name) is getattr(import_module(module), name)


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="load_modle"):
        _ = lm_eval_uspace.load_modle


def test_the_version_is_the_installed_one():
    assert lm_eval_uspace.__version__ == metadata.version("lm-eval-uspace")


def test_the_import_loads_no_submodule_and_no_large_library():
    program = "import sys, lm_eval_uspace; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "torch", "lm_eval"} & set(loaded)
    assert not [name for name in loaded if name.startswith("lm_eval_uspace.")]
