"""Compute the version of a user's formula, which is a hash of the code that decides its values.

Stored values and gates record the version, so that two formulas under one name are never mixed.
The hash covers the function's code and all that it refers to by name: constants, arrays, and the
user's other functions and classes, with whatever those refer to in turn. A library's function is
hashed only by its name.

The hash ignores comments, layout, the function's own docstring and the rest of the file. So a
function keeps its version when it moves from a notebook into a package, or to another version of
Python. The exception is a lambda, or a function whose source cannot be found. Its bytecode is
hashed instead, which includes any docstring and differs between versions of Python.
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
from dataclasses import is_dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from lm_eval_uspace.utils.files import digest, file_digest

VERSION_DIGITS = 12
_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, range, slice)
# These fields of a syntax tree are not hashed: type hints, decorators, and "kind", which records
# the prefix u of a string such as u"text".
_IGNORED_SYNTAX = {"annotation", "returns", "decorator_list", "type_comment", "kind"}
# Code in these folders belongs to Python, to an installed library, or to this project.
_LIBRARY_FOLDERS = {Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]}
_PACKAGE_FOLDER_NAMES = {"site-packages", "dist-packages"}


class FormulaHasher:
    """Computes the version of one function. Each call of `version` hashes the function again.

    The version changes if a helper or a constant is assigned anew, as happens in a notebook. But
    merely running the function must not change the version. Two rules ensure this:

    - A list, dict or array is hashed only when it is first seen, since the function may use it as a
      cache. Later changes in place therefore go unnoticed.
    - A global or closure variable is ignored if the function assigns to it, as to a call counter.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        module_name = getattr(function, "__module__", None) or ""
        self._package = module_name.partition(".")[0]
        self._first_seen: dict[int, tuple[object, str]] = {}
        """Maps the `id` of each mutable object to the object and the hash of its first content.

        The object is kept alive here, since Python could otherwise reuse its id for a new object.
        """

    def version(self) -> str:
        """Return the hash of the function as it is now."""
        return digest(self._describe(self._function, parents=()))[:VERSION_DIGITS]

    def _describe(self, value: Any, parents: tuple[int, ...]) -> Any:
        """Return a JSON-serialisable description of any object, for hashing.

        `parents` holds the ids of the objects whose descriptions are still being built. It stops
        the recursion at a cycle, such as a function that calls itself.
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
        if isinstance(value, classmethod):
            return self._describe(value.__func__, parents)
        if isinstance(value, property):
            return self._describe((value.fget, value.fset), parents)
        if isinstance(value, cached_property):
            return self._describe(value.func, parents)
        if isinstance(value, FunctionType) and self._is_user_code(value):
            return self._describe_function(value, parents)
        if isinstance(value, ModuleType):
            # A library's module, or a user's module that the formula reaches only indirectly.
            return value.__name__
        # A wrapper that the user did not write, such as `functools.cache` or `staticmethod`.
        if callable(value) and hasattr(value, "__wrapped__"):
            return self._describe(value.__wrapped__, parents)
        if inspect.isroutine(value):  # A library's function.
            return getattr(value, "__name__", "")

        # Any other object may be mutable, so we keep the hash from when it was first seen.
        if id(value) not in self._first_seen:
            self._first_seen[id(value)] = (value, digest(self._describe_content(value, parents)))
        _, first_hash = self._first_seen[id(value)]
        return first_hash

    def _describe_function(self, function: FunctionType, parents: tuple[int, ...]) -> list[Any]:
        """Describe a user's function by its code, its defaults and the variables that it reads."""
        code = function.__code__
        names, assigned_names = _names_in(code)
        # The function reads globals, and the variables of any function that encloses it.
        variables = {name: function.__globals__[name] for name in names & set(function.__globals__)}
        for name, closure_cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Raised if the variable has not been assigned yet.
                variables[name] = closure_cell.cell_contents

        described = {}
        for name, value in sorted(variables.items()):
            # Names that start with "__" are skipped because some, like `__file__`, vary by machine.
            if name in assigned_names or name.startswith("__"):
                continue
            if isinstance(value, ModuleType) and self._is_user_code(value):
                # Hash only those members of a user's module that the code uses. For example,
                # `helpers.smooth(x)` puts "smooth" into `names`.
                members = vars(value)
                value = tuple(members[used] for used in sorted(names & set(members)))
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
            # Hash a file's content but not its location. A folder or a missing file is just "path".
            return file_digest(value) if value.is_file() else "path"
        if isinstance(value, type):
            return [value.__name__, self._describe(self._user_members(value), parents)]
        if hasattr(value, "state_dict"):  # A torch module.
            return self._describe((type(value), tuple(value.state_dict().items())), parents)
        if hasattr(value, "detach"):  # A torch tensor.
            value = value.detach().cpu().double().numpy()
        # The elements of an object array are not hashed, because its bytes are memory addresses,
        # which vary by process.
        if isinstance(value, np.ndarray) and value.dtype != object:
            return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]

        attributes = getattr(value, "__dict__", {})
        if not self._is_user_code(type(value)):
            # Hash only the arrays of a library's object, such as a regression's coefficients.
            attributes = {k: v for k, v in attributes.items() if isinstance(v, np.ndarray)}
        return self._describe((type(value), tuple(attributes.items())), parents)

    def _user_members(self, cls: type) -> tuple[tuple[str, Any], ...]:
        """Return the names and values that the user defined in a class and in its base classes."""
        members = []
        for owner in filter(self._is_user_code, cls.__mro__):
            for name, member in sorted(vars(owner).items()):
                # Skip the members that Python adds, such as `__module__` and `_abc_impl`, which can
                # differ between Python versions. Keep the user's own methods, such as `__call__`.
                is_special = name.startswith(("__", "_abc"))
                if not is_special or self._is_user_method(member, owner):
                    members.append((name, member))
        return tuple(members)

    def _is_user_method(self, member: object, owner: type) -> bool:
        """Return whether a class member, such as `__init__`, is a method that the user wrote."""
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if not isinstance(function, FunctionType) or not self._is_user_code(function):
            return False
        # Generated functions also pass the test above, since they belong to the user's module.
        # They are the methods that `@dataclass` compiles from a string, and `__annotate__`, in
        # which Python 3.14 keeps the class's type annotations.
        is_from_dataclass = is_dataclass(owner) and function.__code__.co_filename == "<string>"
        return not is_from_dataclass and function.__name__ != "__annotate__"

    def _is_user_code(self, definition: FunctionType | ModuleType | type) -> bool:
        """Return whether the user wrote this code, as opposed to a library.

        The user's code is the package that defines the formula, any notebook, and any file that
        does not belong to Python, to an installed package or to this project.
        """
        if isinstance(definition, FunctionType):
            # `inspect.getmodule` would rely on `__module__`, which a decorator can overwrite.
            namespace = definition.__globals__
        else:
            module = inspect.getmodule(definition)
            namespace = vars(module) if module else {}
        # Code whose module is unknown is taken to be in the formula's package.
        module_name = namespace.get("__name__", self._package)
        if module_name.partition(".")[0] == self._package:
            return True
        file = namespace.get("__file__")
        if not file:  # This is a notebook (named "__main__") or a built-in module such as `sys`.
            return module_name == "__main__"
        is_installed = bool(_PACKAGE_FOLDER_NAMES.intersection(Path(file).parts))
        return not is_installed and _LIBRARY_FOLDERS.isdisjoint(Path(file).parents)


@cache
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the names that some code uses, and the global and closure variables that it assigns.

    The first set mixes global names with attribute names: `np.mean(x)` gives "np" and "mean".
    """
    names: set[str] = set()
    assigned_names = set()
    for part in _with_inner_code(code):
        names.update(part.co_names)
        for instruction in dis.get_instructions(part):
            # STORE_GLOBAL assigns to a global variable, and STORE_DEREF to a closure variable.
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
    except (OSError, SyntaxError, ValueError):  # No source, or not exactly one valid statement.
        definition = None
    # For a lambda, `getsource` returns the whole statement that contains it. That may even be a
    # `def`, as in `def f(key=lambda x: x)`, so the name is compared too.
    if isinstance(definition, ast.FunctionDef) and definition.name == code.co_name:
        has_docstring = bool(ast.get_docstring(definition))
        body = definition.body[1:] if has_docstring else definition.body
        parameters = [node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
        return digest([parameters, _syntax(body)])
    parts = []
    for part in _with_inner_code(code):
        constants = [repr(value) for value in part.co_consts if not isinstance(value, CodeType)]
        parts.append([part.co_code.hex(), part.co_names, constants])
    return digest(parts)


def _syntax(node: Any) -> Any:
    """Convert a syntax tree to JSON.

    Empty fields are left out, since newer Python versions add some, such as `type_params=[]`.
    """
    if isinstance(node, list):
        return [_syntax(element) for element in node]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {}
    for name, value in ast.iter_fields(node):
        if name not in _IGNORED_SYNTAX and value not in (None, []):
            fields[name] = _syntax(value)
    return [type(node).__name__, fields]
