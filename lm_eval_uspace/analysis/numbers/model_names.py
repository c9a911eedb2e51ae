"""Find the two models that an option such as `--compare-models A:B` names."""

from pathlib import PurePosixPath

from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import remove_tag


def find_two_models(asked: str, table: AnswerTable, flag: str) -> tuple[str, str]:
    """Return the names that the report has for the two models in `A:B`.

    A model's name may contain a colon, as in `Qwen3-4B [steer=ambiguity:2]`, so we try to split
    `asked` at each colon. `flag` is the option's name, for the error message.

    Raises:
        UspaceError: Unless the splits give exactly one pair of different models.
    """
    short_names = _short_names(table)
    pairs = set()
    for position, character in enumerate(asked):
        if character == ":":
            first = _find_model(asked[:position].strip(), short_names)
            second = _find_model(asked[position + 1 :].strip(), short_names)
            if first and second and first != second:
                pairs.add((first, second))
    if len(pairs) != 1:
        models = ", ".join(map(repr, short_names))
        raise UspaceError(
            f"Cannot read {flag} {asked}. Write two different models as A:B. Give each by its "
            f"name, its run folder or a unique part of its name: {models}."
        )
    return pairs.pop()


def find_one_of(typed: str, models: list[str], table: AnswerTable) -> str | None:
    """Return the one of `models` that a typed name matches, or None if none or several match."""
    short_names = _short_names(table)
    return _find_model(typed, {model: short_names[model] for model in models})


def _short_names(table: AnswerTable) -> dict[str, set[str]]:
    """Return the short names by which a user can refer to each model that has answers.

    For example, the model `Qwen/Qwen3-4B [block=25, top_p=0.9]` has these short names:

    - `Qwen3-4B [block=25, top_p=0.9]`, which is the name without its organisation.
    - `block=25, top_p=0.9`, which is the tag.
    - `block=25` and `top_p=0.9`, which are the settings in the tag.
    - The name of each of the model's run folders.
    """
    short_names = {}
    # `cell.ids` holds the ids of the cell's items, and is empty if the cell has no answers.
    cells_with_answers = [cell for cell in table.cells if cell.ids]
    for model in dict.fromkeys(cell.model for cell in cells_with_answers):
        untagged_name = remove_tag(model)
        tag = model.removeprefix(untagged_name).strip(" []")  # Empty if the model has no tag.
        without_organisation = PurePosixPath(model).name
        short_names[model] = {without_organisation, tag, *tag.split(", ")}
    # Cells from score tables have no run folder, and `run_folder_cells` skips them.
    for cell, run_facts in table.run_folder_cells():
        if cell.ids:
            # A cell that was merged from several run folders has one part for each folder.
            short_names[cell.model].update(part.run.path.name for part in run_facts.parts)
    return short_names


def _find_model(typed: str, short_names: dict[str, set[str]]) -> str | None:
    """Return the model that a typed name matches, or None if none or several match.

    A full name is tried first, then a short name, and last a substring of a full name.
    """
    if not typed:
        return None
    # A run folder can be typed as a path, which ends in the folder's name.
    spellings = {typed, PurePosixPath(typed).name}
    by_name = [model for model in short_names if model == typed]
    by_short_name = [model for model in short_names if spellings & short_names[model]]
    by_substring = [model for model in short_names if typed.lower() in model.lower()]
    matches = by_name or by_short_name or by_substring
    return matches[0] if len(matches) == 1 else None
