"""Refuse to treat the answers of two served models as one run.

A run's settings hold the model that was asked for, such as `my-model`. A server names in each
completion the model that really answered, such as `my-model-0613`, and that can differ between two
servers or two days. `CompletionStore` keeps a second one out while a run is filled. But shards
that ran in folders of their own never saw each other, so the check is repeated when runs are read.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.completion_store import stored_completion
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.grouping import group_by


def refuse_mixed_models(cells: Iterable[Cell]) -> None:
    """Raise an `UspaceError` if cells with the same settings were answered by different models."""
    served_cells = [cell for cell in cells if "server" in cell.run.manifest]
    for alike in group_by(served_cells, lambda cell: cell.run.settings.fingerprint).values():
        folder_by_author = _authors(alike)
        if len(folder_by_author) > 1:
            listed = " and ".join(
                f"{author} (in {folder})" for author, folder in folder_by_author.items()
            )
            raise UspaceError(
                f"These answers have the same settings, but were served by different models: "
                f"{listed}. They are not one run. Pass the folders one at a time, or answer all "
                "shards again with one model and a new run_dir."
            )


def _authors(cells: Iterable[Cell]) -> dict[str, Path]:
    """Map each author of these cells' answers to one run folder that holds some of them.

    An author is a model's name, with the provider if a router names one, as in "my-model (Acme)".
    """
    folder_by_author: dict[str, Path] = {}
    models_with_provider = set()
    for cell in cells:
        for completion in _one_completion_of_each_job(cell):
            folder_by_author.setdefault(completion.author, cell.run.path)
            if completion.provider:
                models_with_provider.add(completion.model)
    # "my-model" does not contradict "my-model (Acme)", so the bare name is dropped.
    return {
        author: folder
        for author, folder in folder_by_author.items()
        if author not in models_with_provider
    }


def _one_completion_of_each_job(cell: Cell) -> Iterator[Completion]:
    """Yield a completion that names its model, for each job that has filled the cell.

    A job here is one command, such as a shard. One completion is enough, since a job admits only
    one model. The manifest would not do: if shards' folders are copied together, only one of their
    manifests is left.
    """
    # `planned_ids_by_job` gives one list of item ids for each command or shard that added to the
    # cell.
    for item_ids in cell.planned_ids_by_job():
        for item_id in item_ids:
            completion = stored_completion(cell, item_id)
            if completion and completion.model:
                yield completion
                break
