"""Read lm-eval's config files and download its built-in tasks.

The commands `uspace check` and `uspace fetch` use these functions to prepare an evaluation.
"""

from lm_eval.config.evaluate_config import EvaluatorConfig

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


def read_config(file: str | None) -> Json:
    """Read a `--config` file as lm-eval does. Without a file, return an empty dict."""
    if not file:
        return {}
    try:
        return dict(EvaluatorConfig.load_yaml_config(file))
    except (OSError, ValueError, TypeError) as error:
        raise UspaceError(f"Cannot use --config {file}: {error}") from error


def fetch_builtin_tasks(names: list[str], include_path: str | None, metadata: Json) -> None:
    """Load built-in tasks, which downloads their data into the cache.

    The arguments are lm-eval's `--tasks`, `--include_path` and `--metadata`.
    """
    from lm_eval.tasks import TaskManager  # A slow import, which `uspace check` does not need.

    manager = TaskManager(include_path=include_path, metadata=metadata)
    # A name can be a pattern, such as "mmlu_*". `match_tasks` silently drops a name that matches
    # no task, so each name is checked separately.
    for name in names:
        if not manager.match_tasks([name]):
            raise UspaceError(f"There is no task {name}. `lm_eval ls tasks` lists them.")
    manager.load(manager.match_tasks(names))
