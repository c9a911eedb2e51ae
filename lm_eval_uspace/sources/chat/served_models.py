"""Check that all answers of a run on a server came from the same model.

A run's settings hold the model name that was requested, such as `my-model`. Each completion names
the model that really answered, such as `my-model-0613`, which can differ between servers or days.
Here an *author* is that model's name. If a routing service such as OpenRouter also reports which
provider hosted the model, the author includes the provider: "my-model-0613 (Acme)".

While a run is generating, `CompletionStore` rejects answers from a second model. But it cannot
compare shards that write to separate folders. So this module repeats the check when runs are read.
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
    # Only the manifest of a run on a server has the key "server".
    served_cells = [cell for cell in cells if "server" in cell.run.manifest]
    cells_by_settings = group_by(served_cells, lambda cell: cell.run.settings.fingerprint)
    for same_settings_cells in cells_by_settings.values():
        folder_by_author = _folder_by_author(same_settings_cells)
        if len(folder_by_author) > 1:
            listed = " and ".join(
                f"{author} (in {folder})" for author, folder in folder_by_author.items()
            )
            raise UspaceError(
                f"These answers have the same settings, but were served by different models: "
                f"{listed}. They are not one run. Pass the folders one at a time, or answer all "
                "shards again with one model and a new run_dir."
            )


def _folder_by_author(cells: Iterable[Cell]) -> dict[str, Path]:
    """Map each author of these cells' answers to a run folder that holds answers by that author."""
    folder_by_author: dict[str, Path] = {}
    models_with_provider = set()
    for cell in cells:
        for completion in _one_completion_per_command(cell):
            folder_by_author.setdefault(completion.author, cell.run.path)
            if completion.provider:
                models_with_provider.add(completion.model)
    # "my-model" and "my-model (Acme)" may be the same author, so drop the one without a provider.
    for model in models_with_provider:
        folder_by_author.pop(model, None)
    return folder_by_author


def _one_completion_per_command(cell: Cell) -> Iterator[Completion]:
    """Yield one completion that names its model, for each command that added answers to the cell.

    Each shard is a separate command. One completion is enough, because `CompletionStore` ensures
    that all answers of a command come from one model. We cannot take the model from the manifest,
    since only one manifest is left if the shards' folders are copied into one.
    """
    for item_ids in cell.planned_ids_by_command():
        for item_id in item_ids:
            completion = stored_completion(cell, item_id)  # None if no answer has arrived.
            # `model` can be empty, for example if a content filter blocked the prompt.
            if completion and completion.model:
                yield completion
                break
