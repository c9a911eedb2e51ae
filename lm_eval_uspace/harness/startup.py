"""Make lm-eval find our models and tasks, since lm-eval 0.4.13 has no plugin loader.

`setup.py` installs a copy of this file as the top-level module `_lm_eval_uspace_startup`. It also
installs a .pth file, which Python runs whenever it starts. The .pth file imports the copy and calls
`watch`. `watch` installs an import hook, which patches each of the four lm-eval modules in
`_PATCHES` just after that module is imported.

This code runs in every Python process of the environment, most of which never use lm-eval. That
is why its imports, even those from the standard library, are inside the functions. The exception
is `sys`, which Python has always loaded.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Replaces typing.TYPE_CHECKING, so that `typing` is not imported.
if TYPE_CHECKING:
    from typing import Any

LOCAL_MODELS = {"hf": "local_model:UspaceHF", "vllm": "local_model:UspaceVLLM"}
"""The lm-eval model class of each source that has local weights, as "module:class" in harness/."""
_PATCHED = "knows_uspace"
"""An attribute that marks our wrappers, so that no function of lm-eval is wrapped twice."""


def register() -> None:
    """Add our models and tasks to lm-eval by hand, for a Python that does not read .pth files.

    As with the import hook, each module of lm-eval is imported before it is patched, so lm-eval's
    built-in models are registered before ours. It is safe to call this more than once.
    """
    from importlib import import_module

    for module_name, patch in _PATCHES.items():
        patch(import_module(module_name))


def watch() -> None:
    """Install the import hook that patches lm-eval once it is imported.

    lm-eval loads its built-in models only if its model registry is empty. Registering our models
    now would therefore hide the built-in ones, so the hook adds ours after them.
    """
    sys.meta_path.insert(0, _ImportHook())


def _add_models(_module: Any) -> None:
    """Register an lm-eval model `uspace-NAME` for each source, to be imported on first use."""
    from lm_eval.api.registry import model_registry

    from lm_eval_uspace.sources import SOURCES

    for source_name in SOURCES:
        model_name = f"uspace-{source_name}"
        if model_name not in model_registry:
            # A source that is not in `LOCAL_MODELS` gets a target such as "model:api". No class
            # `api` is defined in harness/model.py, but that module's `__getattr__` creates one.
            target = LOCAL_MODELS.get(source_name, f"model:{source_name}")
            model_registry.register(model_name, target=f"lm_eval_uspace.harness.{target}")


def _add_tasks(module: Any) -> None:
    """Wrap `TaskManager.__init__`, so that it finds our task files with lm-eval's built-in ones."""
    from functools import wraps

    from lm_eval_uspace.utils.files import bundled_folder

    original = module.TaskManager.__init__
    if hasattr(original, _PATCHED):
        return

    @wraps(original)
    def init_with_our_tasks(
        self: Any,
        verbosity: Any = None,
        include_path: Any = None,
        include_defaults: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        user_paths = include_path if isinstance(include_path, (list, tuple)) else [include_path]
        paths = [path for path in user_paths if path]  # This drops the default, None.
        if include_defaults:
            paths.insert(0, bundled_folder("tasks"))
        original(self, verbosity, paths, include_defaults, *args, **kwargs)
        # `original` has set this attribute to `paths`. Restore the value that the caller gave.
        self.include_path = include_path

    setattr(init_with_our_tasks, _PATCHED, True)
    module.TaskManager.__init__ = init_with_our_tasks


def _prepare_command(module: Any) -> None:
    """Wrap `process_tasks`, the step in which the `lm_eval` command looks up its `--tasks`.

    The wrapper keeps secrets out of the model arguments that the command prints later. It also
    skips lm-eval's built-in task files if none of them is needed.
    """
    from functools import wraps

    from lm_eval_uspace.utils.redaction import PrintedWithoutSecrets

    original = module.EvaluatorConfig.process_tasks
    if hasattr(original, _PATCHED):
        return

    @wraps(original)
    def process_tasks(config: Any, *args: Any, **kwargs: Any) -> Any:
        # `extra_body` holds extra fields to send to a server, which may include an API key.
        # `PrintedWithoutSecrets` is a dict with the same values, which hides secrets when printed.
        if config.model == "uspace-api" and isinstance(config.model_args.get("extra_body"), dict):
            config.model_args["extra_body"] = PrintedWithoutSecrets(config.model_args["extra_body"])
        if _needs_only_our_tasks(config):
            return _call_without_builtin_tasks(lambda: original(config, *args, **kwargs))
        return original(config, *args, **kwargs)

    setattr(process_tasks, _PATCHED, True)
    module.EvaluatorConfig.process_tasks = process_tasks


def _needs_only_our_tasks(config: Any) -> bool:
    """Return whether the command names only our tasks, and has no `--include_path`.

    `_call_without_builtin_tasks` sets `include_path` itself, and would drop the user's value.
    """
    from lm_eval_uspace.utils.files import bundled_folder

    # `config.tasks` is a string or a list, and each string may hold several names: "a,b".
    entries = [config.tasks] if isinstance(config.tasks, str) else config.tasks
    requested_names = set()
    for entry in entries:
        requested_names.update(str(entry).split(","))
    # Each of our task files is named after its task.
    our_names = {path.stem for path in bundled_folder("tasks").glob("*.yaml")}
    return requested_names.issubset(our_names) and not config.include_path


def _call_without_builtin_tasks(function: Any) -> Any:
    """Call a function while `lm_eval.tasks.TaskManager` indexes only our task files.

    The command creates its `TaskManager` itself and has no flag for this, so the class is swapped
    for the duration of the call. That saves about 9 CPU seconds in every command: with lm-eval
    0.4.13, indexing all 14,690 tasks took 8.7 to 9.5 s, and indexing ours took 0.004 s.
    """
    from lm_eval import tasks

    from lm_eval_uspace.utils.files import bundled_folder

    manager_class = tasks.TaskManager

    def make_manager(**options: Any) -> Any:
        options.update(include_path=bundled_folder("tasks"), include_defaults=False)
        return manager_class(**options)

    tasks.TaskManager = make_manager
    try:
        return function()
    finally:
        tasks.TaskManager = manager_class


def _show_tasks_to_model(module: Any) -> None:
    """Wrap lm-eval's `evaluate`, so that our models see the tasks and not only their requests.

    Two model arguments need the tasks: `shard=I/N`, and `record=True`, which stores the answers to
    a built-in task in a run folder. The wrapper passes the tasks to the model's `around_evaluation`
    method, which then runs the evaluation. Only our models have that method.
    """
    from functools import wraps

    original = module.evaluate
    if hasattr(original, _PATCHED):
        return

    @wraps(original)
    def evaluate(lm: Any, task_dict: Any, *args: Any, **kwargs: Any) -> Any:
        def run_evaluation() -> Any:
            # lm-eval warns about positional arguments, so `lm` and `task_dict` are passed by name.
            # That is not possible if further positional arguments follow them.
            if args:
                return original(lm, task_dict, *args, **kwargs)
            return original(lm=lm, task_dict=task_dict, **kwargs)

        if hasattr(lm, "around_evaluation"):
            return lm.around_evaluation(run_evaluation, task_dict)
        return run_evaluation()

    setattr(evaluate, _PATCHED, True)
    module.evaluate = evaluate


_PATCHES = {
    "lm_eval.models": _add_models,
    "lm_eval.tasks": _add_tasks,
    "lm_eval.config.evaluate_config": _prepare_command,
    "lm_eval.evaluator": _show_tasks_to_model,
}
"""For each module of lm-eval, the function to call with it once it has been imported."""


class _ImportHook:
    """A finder for `sys.meta_path` that patches each module in `_PATCHES` after its import."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Find a module as Python would, and make its loader apply our patch after running it.

        For any other module this returns None, which leaves it to Python's other finders.
        """
        if name not in _PATCHES:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_patch(module: Any) -> None:
            execute(module)
            try:
                _PATCHES[name](module)
            except (AttributeError, ImportError, TypeError) as error:
                # Such errors suggest that another version of lm-eval has changed what we patch.
                # Only print the error, since lm-eval must keep working without our plugin.
                print(
                    f"uspace: error: cannot plug into {name} of this lm-eval ({error!r}). Upgrade "
                    "lm-eval-uspace, or go back with pip install lm-eval==0.4.13.",
                    file=sys.stderr,
                )

        spec.loader.exec_module = execute_then_patch
        return spec
