"""What `uspace check` and `uspace fetch` need of lm-eval: its config files and its own tasks."""

from lm_eval.config.evaluate_config import EvaluatorConfig

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


def read_config(file: str | None) -> Json:
    try:
        return dict(EvaluatorConfig.load_yaml_config(file)) if file else {}
    except (OSError, ValueError, TypeError) as error:
        raise UspaceError(f"Cannot use --config {file}: {error}") from error


def fetch_builtin_tasks(names: list[str], include_path: str | None, metadata: Json) -> None:
    from lm_eval.tasks import TaskManager  # `uspace check` need not wait for it.

    manager = TaskManager(include_path=include_path, metadata=metadata)
    if absent := [name for name in names if not manager.match_tasks([name])]:
        raise UspaceError(f"There is no task {absent[0]}. `lm_eval ls tasks` lists them.")
    manager.load(manager.match_tasks(names))
