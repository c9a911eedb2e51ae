"""Make lm-eval find our models and tasks. Version 0.4.13 has no plugin loader.

The build copies this file to the top-level module `_lm_eval_uspace_startup`, which a .pth file
imports whenever Python starts. So it imports nothing costly, and acts only once lm-eval loads.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LOCAL_MODELS = {"hf": "local_model:UspaceHF", "vllm": "local_model:UspaceVLLM"}
"""The sources that can also run a stock task unrecorded. All others share `UspaceLM`."""


def register() -> None:
    """Add the models and tasks by hand, where Python does not read .pth files. Safe to repeat."""
    from importlib import import_module

    for name, action in _ACTIONS.items():
        action(import_module(name))


def watch() -> None:
    """Register as soon as lm-eval has loaded its own: any earlier would hide its models."""
    sys.meta_path.insert(0, _Watcher())


def _add_models(_module: Any) -> None:
    from lm_eval.api.registry import model_registry

    from lm_eval_uspace.sources import SOURCES

    for source in SOURCES:
        if (name := f"uspace-{source}") not in model_registry:
            target = LOCAL_MODELS.get(source, f"model:{source}")
            model_registry.register(name, target=f"lm_eval_uspace.harness.{target}")


def _add_tasks(module: Any) -> None:
    from functools import wraps

    from lm_eval_uspace.utils.files import bundled_folder

    original = module.TaskManager.__init__
    if hasattr(original, "knows_uspace"):
        return

    @wraps(original)
    def with_our_tasks(
        self: Any,
        verbosity: Any = None,
        include_path: Any = None,
        include_defaults: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        paths = include_path if isinstance(include_path, (list, tuple)) else [include_path]
        paths = [bundled_folder("tasks") if include_defaults else None, *paths]
        original(self, verbosity, list(filter(None, paths)), include_defaults, *args, **kwargs)
        self.include_path = include_path

    vars(with_our_tasks)["knows_uspace"] = True
    module.TaskManager.__init__ = with_our_tasks


def _prepare_command(module: Any) -> None:
    """Keep keys out of what it prints, and index only our tasks where it names no others.

    Reading lm-eval's thousands of task files takes seconds.
    """
    from functools import wraps

    from lm_eval_uspace.utils.files import bundled_folder
    from lm_eval_uspace.utils.redaction import PrintedWithoutSecrets

    original = module.EvaluatorConfig.process_tasks
    if hasattr(original, "knows_uspace"):
        return

    @wraps(original)
    def process_tasks(self: Any, *args: Any, **kwargs: Any) -> Any:
        from lm_eval import tasks

        if self.model == "uspace-api" and isinstance(self.model_args.get("extra_body"), dict):
            self.model_args["extra_body"] = PrintedWithoutSecrets(self.model_args["extra_body"])
        typed = [self.tasks] if isinstance(self.tasks, str) else self.tasks
        names = {name for one in typed for name in str(one).split(",")}
        ours, usual = (
            {path.stem for path in bundled_folder("tasks").glob("*.yaml")},
            tasks.TaskManager,
        )
        if names <= ours and not self.include_path:
            vars(tasks)["TaskManager"] = lambda **given: usual(
                **given | {"include_path": bundled_folder("tasks"), "include_defaults": False}
            )
        try:
            return original(self, *args, **kwargs)
        finally:
            vars(tasks)["TaskManager"] = usual

    vars(process_tasks)["knows_uspace"] = True
    module.EvaluatorConfig.process_tasks = process_tasks


def _show_tasks_to_model(module: Any) -> None:
    """For record=True. A model without `around_evaluation` is evaluated as ever."""
    from functools import partial, wraps

    original = module.evaluate
    if hasattr(original, "knows_uspace"):
        return

    @wraps(original)
    def evaluate(lm: Any, task_dict: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, lm=lm, task_dict=task_dict, **kwargs)
        if args:  # lm-eval warns of arguments by position, so none are made so.
            run = partial(original, lm, task_dict, *args, **kwargs)
        return lm.around_evaluation(run, task_dict) if hasattr(lm, "around_evaluation") else run()

    vars(evaluate)["knows_uspace"] = True
    module.evaluate = evaluate


_ACTIONS = {
    "lm_eval.models": _add_models,
    "lm_eval.tasks": _add_tasks,
    "lm_eval.config.evaluate_config": _prepare_command,
    "lm_eval.evaluator": _show_tasks_to_model,
}


class _Watcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _ACTIONS:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_register(module: Any) -> None:
            execute(module)
            try:
                _ACTIONS[name](module)
            except (AttributeError, ImportError, TypeError) as error:  # lm-eval itself must work.
                print(
                    f"uspace: error: cannot plug into {name} of this lm-eval ({error!r}). Upgrade "
                    "lm-eval-uspace, or go back with pip install lm-eval==0.4.13.",
                    file=sys.stderr,
                )

        spec.loader.exec_module = execute_then_register
        return spec
