"""Under `shard=I/N`, lm-eval sees only the shard's share of each task."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lm_eval.api.task import Task

from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.utils.errors import UspaceError


@contextmanager
def sharded(task: Task, shard: Shard, wholes: dict[str, int]) -> Iterator[None]:
    """All requests are built first, so that few-shot examples are drawn as in one whole run.

    `wholes` gets the number of the task's items that all shards have together.
    """
    build, documents = task.build_all_requests, task.doc_iterator

    def build_share(**options: Any) -> None:
        build(**options)
        every = sorted({request.doc_id for request in task.instances})
        if not (own := set(shard.of(every))):
            raise UspaceError(
                f"shard={shard} gets none of the {len(every)} items of {task.task_name}. Use "
                "fewer shards."
            )
        wholes[task.task_name] = len(every)
        task.instances[:] = [request for request in task.instances if request.doc_id in own]
        vars(task)["doc_iterator"] = lambda **how: (d for d in documents(**how) if d[0] in own)

    vars(task)["build_all_requests"] = build_share
    try:
        yield
    finally:
        for name in ("build_all_requests", "doc_iterator"):
            vars(task).pop(name, None)
