"""Read what identifies each row of a score table: its cell and its id.

A row's cell is given by the columns `model`, `task` and `seed`, and its id must be unique within
that cell. A row's *position* is its index in the whole table, counted from 0. `from_table.py` reads
the rest of the table.

`ScoreTable.texts(column)` gives a string for each row, and all are "" if the column is absent.
`ScoreTable.refuse(is_faulty, complaint)` raises an error if any row is faulty.
"""

import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis import columns
from lm_eval_uspace.analysis.cell_info import CellKey
from lm_eval_uspace.analysis.read.score_tables import ScoreTable, without_zero_decimals
from lm_eval_uspace.analysis.stats.arrays import Ints
from lm_eval_uspace.utils.errors import UspaceError


def cell_key_and_id_by_row(table: ScoreTable, input_number: int) -> list[tuple[CellKey, str]]:
    """Return each row's cell key and id, in the table's order. See `read_ids` for the ids."""
    cell_key_at = {}
    for cell_key, positions in group_positions_by_cell(table).items():
        for position in positions:
            cell_key_at[position] = cell_key
    ids = read_ids(table, input_number)
    return [(cell_key_at[position], item_id) for position, item_id in enumerate(ids)]


def read_ids(table: ScoreTable, input_number: int) -> list[str]:
    """Return the rows' ids, or generate ids such as "table2-row00000001" if the table has none.

    `input_number` says which of the user's inputs the table is. It keeps the generated ids of
    different tables apart.
    """
    ids = _read_filled_column(table, columns.ID)
    if ids is None:
        # The leading zeros make the ids sort in the table's order.
        return [f"table{input_number}-row{position + 1:08}" for position in range(table.size)]
    # `text_column` saves memory by making equal ids share one `str` object.
    return columns.text_column(ids).tolist()


def group_positions_by_cell(table: ScoreTable) -> dict[CellKey, Ints]:
    """Return the ascending positions of each cell's rows, with the cells in order of appearance."""
    file_stem = Path(table.path.name.removesuffix(".gz")).stem  # "gpt.csv.gz" gives "gpt".
    models = _read_model_or_task(table, "model", default=file_stem)
    tasks = _read_model_or_task(table, "task", default=columns.UNNAMED_TASK)
    seeds = table.converted_texts("seed", without_zero_decimals)  # "1.0" is the same seed as "1".

    position_lists: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for position, key in enumerate(zip(models, tasks, seeds, strict=True)):
        position_lists[key].append(position)
    positions_by_cell = {
        CellKey(*key): np.array(positions) for key, positions in position_lists.items()
    }
    _check_blank_seeds(table, positions_by_cell)
    return positions_by_cell


def check_ids_are_distinct(table: ScoreTable, ids: NDArray, sorted_positions: Ints) -> None:
    """Raise an error if an id occurs twice among one cell's rows, which must be sorted by id."""
    earlier_positions, later_positions = sorted_positions[:-1], sorted_positions[1:]
    is_repeated = ids[earlier_positions] == ids[later_positions]
    if is_repeated.any():
        earlier = int(earlier_positions[is_repeated][0])
        later = int(later_positions[is_repeated][0])
        raise UspaceError(
            f"{table.path}, {table.place(later)}: id {ids[later]!r} is also on "
            f"{table.place(earlier)}. Remove one, or tell them apart by a model, task or "
            "seed column, as in --column task=NAME."
        )


def _read_filled_column(table: ScoreTable, column: str) -> list[str] | None:
    """Return a column's texts, or None if all are blank. Raise an error if only some are blank."""
    texts = table.texts(column)
    if not any(texts):
        return None
    is_blank = np.array(texts, dtype=object) == ""
    table.refuse(is_blank, f"`{column}` is blank. Fill it in")
    return texts


def _read_model_or_task(table: ScoreTable, column: str, default: str) -> list[str]:
    """Return each row's name in the column `model` or `task`, or `default` if no row has one.

    Two spellings of one name are an error, because they would silently split a cell in two.
    """
    names = _read_filled_column(table, column) or [default] * table.size
    spelling_by_normalised_name: dict[str, str] = {}
    for name in dict.fromkeys(names):
        first_spelling = spelling_by_normalised_name.setdefault(_normalise_name(name), name)
        if name != first_spelling:
            # `!a` escapes non-ASCII characters, so that the user can see how two names differ.
            table.refuse(
                np.array(names) == name,
                f"{name!a} in `{column}` looks like {first_spelling!a}. "
                "Spell them alike, or rename one",
            )
    return names


def _normalise_name(name: str) -> str:
    """Normalise Unicode form, case, spacing and final full stops: "GPT  4." gives "gpt 4"."""
    words = unicodedata.normalize("NFKC", name).casefold().split()
    return " ".join(words).rstrip(".")


def _check_blank_seeds(table: ScoreTable, positions_by_cell: dict[CellKey, Ints]) -> None:
    """Raise an error if a row has no seed, although other rows of its model and task have one."""
    seeded_models_and_tasks = {(key.model, key.task) for key in positions_by_cell if key.seed != ""}
    lacks_seed = np.zeros(table.size, bool)
    for key, positions in positions_by_cell.items():
        if key.seed == "" and (key.model, key.task) in seeded_models_and_tasks:
            lacks_seed[positions] = True
    table.refuse(lacks_seed, "`seed` is blank. Fill it in")
