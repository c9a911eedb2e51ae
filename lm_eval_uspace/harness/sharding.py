"""Restrict an lm-eval task to one shard's items, for the model argument `shard=I/N`.

Our lm-eval model class applies the context manager `sharded` to each task while an evaluation runs.
lm-eval calls an item a "document", and numbers the documents with `doc_id`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lm_eval.api.task import Task

from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.utils.errors import UspaceError


@contextmanager
def sharded(task: Task, shard: Shard, total_items: dict[str, int]) -> Iterator[None]:
    """Make the task request and grade only the shard's items, inside the `with` block.

    The task still builds the requests for all items, and we then drop the other shards' requests.
    That way each item gets the same few-shot examples as in a run without shards.

    Args:
        task: The task. Its `build_all_requests` and `doc_iterator` are temporarily replaced.
        shard: The shard that this process runs.
        total_items: An output argument. When the requests are built, `total_items[task_name]` is
            set to the number of items in all shards together.
    """
    build_all_requests = task.build_all_requests
    iterate_all_documents = task.doc_iterator
    shard_ids: set[int] = set()  # The `doc_id`s of this shard, known once the requests are built.

    def build_shard_requests(**options: Any) -> None:
        nonlocal shard_ids
        build_all_requests(**options)  # This stores the requests in `task.instances`.
        all_ids = sorted({request.doc_id for request in task.instances})
        shard_ids = set(shard.select(all_ids))
        if not shard_ids:
            raise UspaceError(
                f"shard={shard} gets none of the {len(all_ids)} items of {task.task_name}. Use "
                "fewer shards."
            )
        total_items[task.task_name] = len(all_ids)
        # `instances` is a property without a setter, so the list is changed in place.
        task.instances[:] = [request for request in task.instances if request.doc_id in shard_ids]
        # lm-eval goes through `doc_iterator` twice: to build the requests, which needed all
        # documents, and later to grade the answers, which must see only this shard's documents.
        task.doc_iterator = iterate_shard_documents

    def iterate_shard_documents(**options: Any) -> Iterator[tuple[int, Any]]:
        for doc_id, document in iterate_all_documents(**options):
            if doc_id in shard_ids:
                yield doc_id, document

    task.build_all_requests = build_shard_requests
    try:
        yield
    finally:
        # Our replacements are instance attributes, so removing them restores the class's methods.
        # `doc_iterator` has not been replaced if the requests were never built.
        vars(task).pop("build_all_requests", None)
        vars(task).pop("doc_iterator", None)
