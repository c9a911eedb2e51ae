"""Find and load users' formulas from installed packages and from files.

A *plugin* is a pip package with entry points in the group `lm_eval_uspace.scores`. A *reference*
says where one function is, as `path/to/file.py:function` or `module:function`. Users give
references to `uspace score --add`, or list them in the environment variable `USPACE_SCORES`.

This module only returns formulas. `registry.py` decides which of them are registered.
"""

import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType

from lm_eval_uspace.scores.user_formula import SCORER_OPTIONS_ATTRIBUTE, UserFormula
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import cache_dir, digest, write_atomically

logger = logging.getLogger(__name__)
_log_once = OnceLogger(__name__)

ENTRY_POINT_GROUP = "lm_eval_uspace.scores"
SCORES_VARIABLE = "USPACE_SCORES"
# A plugin's files count as data unless they have one of these suffixes. ".typed" is for `py.typed`.
_CODE_SUFFIXES = (".py", ".pyc", ".pyi", ".typed")

is_loading: ContextVar[bool] = ContextVar("is_loading", default=False)
"""Whether we are in the middle of loading a user's module.

The decorator `@scorer` normally registers its function at once. While this is True, it only *marks*
the function with an attribute. Otherwise, loading one function of a file would register all the
file's other `@scorer` functions too.
"""


def search_state() -> tuple[str, ...]:
    """Return the places in which `installed_formulas` searches: `USPACE_SCORES` and `sys.path`.

    The registry searches again only when this value changes.
    """
    return (os.environ.get(SCORES_VARIABLE, ""), *sys.path)


def installed_formulas() -> Iterator[UserFormula]:
    """Yield the formulas of `USPACE_SCORES` and of all plugins. Warn of any that fail to load."""
    for reference in os.environ.get(SCORES_VARIABLE, "").split(","):
        if not reference.strip():
            continue
        try:
            yield load_formula(reference.strip())
        except UspaceError as error:
            _log_once.warning(f"A score in {SCORES_VARIABLE} is left out. {error}")

    # If two plugins use the same score name, sorting makes the same one win on every machine.
    points = entry_points(group=ENTRY_POINT_GROUP)
    for point in sorted(points, key=lambda point: (_package_of(point), point.name)):
        yield from _formulas_of(point)


def _formulas_of(point: EntryPoint) -> Iterator[UserFormula]:
    """Yield the formulas of one entry point.

    An entry point names either one function, or a module whose `@scorer` functions are all used.
    """
    package = _package_of(point)
    left_out = f"The score {point.name} of the package {package} is left out"
    try:
        with _loading():
            target = point.load()
    except (Exception, SystemExit) as error:  # A plugin's code can fail in any way.
        _log_once.warning(
            f"{left_out}: loading {point.value} raised {type(error).__name__}: {error}. Repair "
            "or uninstall that package."
        )
        return

    if isinstance(target, ModuleType):
        members = vars(target).items()
        functions = {name: member for name, member in members if _is_marked(member)}
        if not functions:
            _log_once.warning(f"{left_out}: {point.value} has no function under @scorer.")
    else:
        # An entry point "late-entropy" gives the score `late_entropy`.
        functions = {point.name.replace("-", "_"): target}
    for name, function in functions.items():
        try:
            yield UserFormula(function, name, source=package, data_hashes=_data_hashes(point))
        except UspaceError as error:
            _log_once.warning(f"{left_out}. {error}")


def _is_marked(member: object) -> bool:
    """Return whether this is a function that `@scorer` has marked with its options attribute."""
    return callable(member) and isinstance(getattr(member, SCORER_OPTIONS_ATTRIBUTE, None), dict)


def _package_of(point: EntryPoint) -> str:
    """Return an entry point's package and version, or its module's name if it has no package."""
    return f"{point.dist.name} {point.dist.version}" if point.dist else point.module


def _data_hashes(point: EntryPoint) -> list[str]:
    """Return pip's recorded hashes of a plugin's data files, such as a classifier's weights.

    A formula's values may depend on these files, so the hashes are part of the formula's version.
    """
    top_folder = point.module.partition(".")[0]  # "my_plugin" for the module "my_plugin.scores".
    installed_files = point.dist.files if point.dist else None  # None if pip has no record of them.
    hashes = []
    for file in installed_files or ():
        is_data = file.suffix not in _CODE_SUFFIXES
        # Testing the folder leaves out files such as the package's metadata in `.dist-info`.
        if file.hash and file.parts[0] == top_folder and is_data:
            hashes.append(file.hash.value)
    return hashes


def load_formula(reference: str) -> UserFormula:
    """Load the function at `path/to/file.py:function` or `module:function`.

    Raises:
        UspaceError: If it cannot be loaded, or cannot serve as a score.
    """
    location, _, name = reference.rpartition(":")  # `location` is "" if there is no colon.
    try:
        with _loading():
            is_file = location.endswith(".py")
            module = _run_file(location) if is_file else importlib.import_module(location)
    except (Exception, SystemExit) as error:  # The user's code can fail in any way.
        raise UspaceError(
            f"Cannot load {location or reference} ({type(error).__name__}: {error}). Give a score "
            "as path/to/file.py:function, or as module:function for an installed module."
        ) from error
    defined_in = Path(location).name  # The file's name without folders, or the module's whole name.
    # If there is no such function, `UserFormula` gets None, and raises the error that says so.
    return UserFormula(getattr(module, name, None), name, source=defined_in)


def _run_file(location: str) -> ModuleType:
    """Run a `.py` file as a new module."""
    path = Path(location).expanduser().resolve()
    # The hash of the path keeps two files with the same name apart.
    module = ModuleType(f"uspace_score_{digest(str(path))[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # `@dataclass` needs to find the module here.
    # We compile the file ourselves, because an import could use stale cached bytecode if the file
    # was edited twice within one second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextmanager
def _loading() -> Iterator[None]:
    """Set `is_loading` while the body of the `with` statement runs."""
    token = is_loading.set(True)
    try:
        yield
    finally:
        is_loading.reset(token)


def remember(formula: UserFormula, reference: str) -> None:
    """Save where a formula was loaded from, so that later commands can compute it for new answers.

    The reference is saved in the user's cache, and not in the run folder. Otherwise a run folder
    from someone else could name any code, and opening the run would execute that code.
    """
    location, _, name = reference.rpartition(":")
    if location.endswith(".py"):  # Make the path absolute, so that it works from any folder.
        reference = f"{Path(location).expanduser().resolve()}:{name}"
    try:
        write_atomically(_reference_path(formula.name, formula.version), os.fsencode(reference))
    except (OSError, UspaceError) as error:
        logger.warning("Later commands will not find the function %s: %s", name, error)


def recall(name: str, version: str) -> UserFormula | None:
    """Load a formula that `remember` has saved, or return None if it is gone or has changed."""
    try:
        formula = load_formula(os.fsdecode(_reference_path(name, version).read_bytes()))
    except (OSError, UspaceError):
        return None
    return formula if formula.version == version else None


def _reference_path(name: str, version: str) -> Path:
    """Return the file in which `remember` saves the reference of one version of a formula."""
    return cache_dir() / "scores" / digest([name, version])[:24]
