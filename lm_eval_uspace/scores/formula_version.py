"""Compute the version of a user's formula, which is a hash of the code that decides its values.

Stored values and gates record the version, so that two formulas under one name are never mixed.
The hash covers the function's code and all that it refers to by name: constants, arrays, and the
user's other functions and classes, with whatever those refer to in turn. Of another library's
function, only the name counts.

Comments, docstrings, layout and the rest of the file do not count, nor does the version of Python.
So a function keeps its version when it moves from a notebook into a package.
"""

import ast
import dis
import hashlib
import inspect
import re
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from lm_eval_uspace.utils.files import digest, file_digest

VERSION_DIGITS = 12
_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, range, slice)
# These parts of a syntax tree do not change what a function computes. "kind" is the u of u"text".
_IGNORED_SYNTAX = {"annotation", "returns", "decorator_list", "type_comment", "kind"}
# Code in these folders belongs to Python, to an installed library, or to this project.
_LIBRARY_FOLDERS = {Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]}
_PACKAGE_FOLDER_NAMES = {"site-packages", "dist-packages"}


class FormulaHasher:
    """Computes the version of one function, anew at each call of `version`.

    The version changes if a helper or a constant is given a new value, as happens in a notebook.
    It must not change when the function merely runs, and fills a cache or counts its calls. So a
    list, dict or array counts with the content that it had when it was first seen, and a variable
    that the code assigns to does not count.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        module_name = getattr(function, "__module__", None) or ""
        self._package = module_name.partition(".")[0]
        self._first_seen: dict[int, tuple[object, str]] = {}
        """Maps the `id` of each mutable object to the object and the hash of its first content.

        The object is kept alive here, since Python could otherwise give its id to another.
        """

    def version(self) -> str:
        """Return the hash of the function as it is now."""
        return digest(self._describe(self._function, parents=()))[:VERSION_DIGITS]

    def _describe(self, value: Any, parents: tuple[int, ...]) -> Any:
        """Return a JSON value that stands for any object.

        `parents` has the ids of the objects that lead to this one, so that recursion ends.
        """
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _PLAIN_TYPES):
            return repr(value)
        if id(value) in parents:
            return "itself"
        parents = (*parents, id(value))

        if isinstance(value, tuple):
            return [self._describe(element, parents) for element in value]
        if isinstance(value, partial):
            return self._describe((value.func, value.args, value.keywords), parents)
        if isinstance(value, MethodType):
            return self._describe((value.__func__, value.__self__), parents)
        if isinstance(value, FunctionType) and self._is_users(value):
            return self._describe_function(value, parents)
        if isinstance(value, ModuleType):
            return value.__name__
        if callable(value) and hasattr(value, "__wrapped__"):  # Such as `functools.cache`.
            return self._describe(value.__wrapped__, parents)
        if inspect.isroutine(value):  # A library's function, of which only the name counts.
            return getattr(value, "__name__", "")

        if id(value) not in self._first_seen:
            self._first_seen[id(value)] = (value, digest(self._describe_content(value, parents)))
        return self._first_seen[id(value)][1]

    def _describe_function(self, function: FunctionType, parents: tuple[int, ...]) -> list[Any]:
        """Describe a user's function by its code, its defaults and the variables that it reads."""
        code = function.__code__
        names, assigned_names = _names_in(code)
        # The function reads globals, and the variables of any function that encloses it.
        variables = {name: function.__globals__[name] for name in names & set(function.__globals__)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # A cell is empty until its variable has been assigned.
                variables[name] = cell.cell_contents

        described = {}
        for name, value in sorted(variables.items()):
            if name in assigned_names or name.startswith("__"):  # `__file__` differs by machine.
                continue
            if isinstance(value, ModuleType) and self._is_users(value):
                # Of a user's module, only the members that the code names count. For example,
                # `helpers.smooth(x)` puts "smooth" into `names`.
                value = tuple(vars(value)[used] for used in sorted(names & set(vars(value))))
            described[name] = self._describe(value, parents)
        keyword_defaults = tuple((function.__kwdefaults__ or {}).items())
        defaults = self._describe((function.__defaults__, keyword_defaults), parents)
        return [_code_hash(code), defaults, described]

    def _describe_content(self, value: Any, parents: tuple[int, ...]) -> Any:
        """Describe a container, an array, a file's path, a class or another object."""
        if isinstance(value, list):
            return self._describe(tuple(value), parents)
        if isinstance(value, dict):
            return self._describe(tuple(value.items()), parents)
        if isinstance(value, set | frozenset):
            # Sorted, because the order of a set can differ between processes.
            return sorted(digest(self._describe(element, parents)) for element in value)
        if isinstance(value, re.Pattern):
            return [repr(value.pattern), value.flags]
        if isinstance(value, Path):
            return file_digest(value) if value.is_file() else "path"
        if isinstance(value, type):
            members = vars(value) if self._is_users(value) else {}
            # Python adds members such as `__module__`, which differ between its versions.
            named = [(name, members[name]) for name in sorted(members) if _is_authored(name)]
            return [value.__name__, self._describe(tuple(named), parents)]
        if hasattr(value, "state_dict"):  # A torch module.
            return self._describe((type(value), tuple(value.state_dict().items())), parents)
        if hasattr(value, "detach"):  # A torch tensor.
            value = value.detach().cpu().double().numpy()
        # The bytes of an array of objects are memory addresses, which differ between processes.
        if isinstance(value, np.ndarray) and value.dtype != object:
            return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]

        attributes = getattr(value, "__dict__", {})
        if not self._is_users(type(value)):
            # Of a library's object, only the arrays count, such as a regression's coefficients.
            attributes = {k: v for k, v in attributes.items() if isinstance(v, np.ndarray)}
        return self._describe((type(value), tuple(attributes.items())), parents)

    def _is_users(self, definition: FunctionType | ModuleType | type) -> bool:
        """Return whether the user wrote this code, as opposed to a library.

        That holds for the formula's own package, for a notebook, and for any file outside the
        folders of Python, of installed packages and of this project.
        """
        if isinstance(definition, FunctionType):
            namespace = definition.__globals__  # A decorator can overwrite `__module__`.
        else:
            module = inspect.getmodule(definition)
            namespace = vars(module) if module else {}
        # Code whose module is unknown is taken to be in the formula's package.
        module_name = namespace.get("__name__", self._package)
        if module_name.partition(".")[0] == self._package:
            return True
        file = namespace.get("__file__")
        if not file:  # A notebook has no file, and neither has a module that is part of Python.
            return namespace.get("__name__") == "__main__"
        is_installed = bool(_PACKAGE_FOLDER_NAMES.intersection(Path(file).parts))
        return not is_installed and _LIBRARY_FOLDERS.isdisjoint(Path(file).parents)


def _is_authored(member_name: str) -> bool:
    """Return whether a member of a class is likely to have been written by its author."""
    # Of the names like `__init__`, only `__call__` counts. Python adds `_abc_impl` to abstract
    # classes.
    return member_name == "__call__" or not member_name.startswith(("__", "_abc"))


@cache
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the global and attribute names in some code, and the variables that it assigns to."""
    names: set[str] = set()
    assigned_names = set()
    for part in _with_inner_code(code):
        names.update(part.co_names)
        for instruction in dis.get_instructions(part):
            # These assign to a global, and to a variable that is shared with another function.
            if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                assigned_names.add(instruction.argval)
    return names, assigned_names


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


@cache
def _code_hash(code: CodeType) -> str:
    """Hash a function's syntax tree, or its bytecode if its source cannot be found."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except (OSError, SyntaxError, ValueError):
        definition = None
    # For a lambda, the source that was found is its whole statement, so its bytecode is used
    # instead.
    if isinstance(definition, ast.FunctionDef) and definition.name == code.co_name:
        body = definition.body[1:] if ast.get_docstring(definition) else definition.body
        parameters = [node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
        return digest([parameters, _syntax(body)])
    parts = []
    for part in _with_inner_code(code):
        constants = [repr(value) for value in part.co_consts if not isinstance(value, CodeType)]
        parts.append([part.co_code.hex(), part.co_names, constants])
    return digest(parts)


def _syntax(node: Any) -> Any:
    """Convert a syntax tree to JSON. Empty fields are left out, as they differ between Pythons."""
    if isinstance(node, list):
        return [_syntax(element) for element in node]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {}
    for name, value in ast.iter_fields(node):
        if name not in _IGNORED_SYNTAX and value not in (None, []):
            fields[name] = _syntax(value)
    return [type(node).__name__, fields]
