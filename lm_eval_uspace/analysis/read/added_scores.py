"""Read the scores that `uspace score` has added to a cell.

A *method* is a baseline, which gives one or more scores, or a user's formula, which gives one. A
`StoredScore` is one method with its results in a run folder. Reading a method gives a *column* of
the answer table for each of its scores, and an `AddedMethod` that describes the method.

Values that were computed differently must not share a column. A column is normally named after its
score, but in two cases the name gets a hash of the method as a tag, as in `my_score [1a2b3c4d]`:

- The score is registered, and the stored values are *outdated*: they do not come from the version
  of the formula that is registered now. The current version's values keep the plain name.
- The score is not registered, and is *ambiguous*: it was added to different cells with different
  formulas or settings. All its columns are then tagged.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from lm_eval_uspace.analysis.score_names import safe_score_name
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.table import AddedMethod
from lm_eval_uspace.scores.registry import automatic_score_names, user_formulas
from lm_eval_uspace.scores.user_formula import FormulaRecord
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.stored_scores import StoredScore, stored_scores
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.formatting import add_tag

_SHORT_HASH_LENGTH = 8
# These settings can vary from cell to cell, as between a multiple-choice and a free-text task,
# without changing what a baseline measures. So they do not make its scores ambiguous.
_SETTINGS_NOT_IN_HASH = (
    "grading",  # The cell's grading rule, in Feature-Gaps.
    "prediction_rule",  # The cell's grading rule, in semantic entropy.
    "nli",  # The entailment model. It is None if none of the answers was free text.
    "limit",  # The `--limit` on the number of items.
)


def _short_hash(method: StoredScore) -> str:
    """Return a short hash of a formula's code, or of a baseline's name and settings."""
    if method.formula_version:  # Only a user's formula has a version, which is a hash of its code.
        return method.formula_version[:_SHORT_HASH_LENGTH]
    baseline_name = method.method
    settings = {
        name: value for name, value in method.settings.items() if name not in _SETTINGS_NOT_IN_HASH
    }
    return digest([baseline_name, settings])[:_SHORT_HASH_LENGTH]


def _is_outdated(score_name: str, method: StoredScore) -> bool:
    """Return whether the score is registered with a formula other than the stored method."""
    registered_formula = user_formulas().get(score_name)
    if registered_formula is None:
        return False
    return registered_formula.version != method.formula_version


def find_ambiguous_scores(cells: Iterable[Cell], notes: list[str]) -> set[str]:
    """Return the names of the scores that are ambiguous in these cells.

    For each score that is ambiguous or has outdated values, a note for the user is appended to
    `notes`.
    """
    methods_by_score = defaultdict(list)
    for cell in cells:
        for method in stored_scores(cell):
            for score_name in method.scores:
                methods_by_score[score_name].append(method)

    registered_names = user_formulas().keys()
    ambiguous = set()
    for score_name, methods in methods_by_score.items():
        if score_name in registered_names:
            outdated = [method for method in methods if _is_outdated(score_name, method)]
            if outdated:
                notes.append(_outdated_note(score_name, outdated))
        elif len({_short_hash(method) for method in methods}) > 1:
            ambiguous.add(score_name)
            notes.append(_ambiguous_note(score_name, methods))
    return ambiguous


def _outdated_note(score_name: str, methods: Iterable[StoredScore]) -> str:
    return (
        f"{score_name} was added under another formula than the one that is registered now. "
        f"The old values are kept apart, as {_join_tagged_names(score_name, methods)}. "
        f"`uspace score FOLDER --add {score_name}` replaces them."
    )


def _ambiguous_note(score_name: str, methods: Iterable[StoredScore]) -> str:
    return (
        f"{score_name} was added under different formulas or settings, so its values are kept "
        f"apart, as {_join_tagged_names(score_name, methods)}. Add the score again to all runs "
        "that have it, in one `uspace score` command."
    )


def _join_tagged_names(score_name: str, methods: Iterable[StoredScore]) -> str:
    hashes = sorted({_short_hash(method) for method in methods})
    return ", ".join(add_tag(score_name, short_hash) for short_hash in hashes)


def read_added_scores(
    parts: Sequence[Cell], ids: Sequence[str], scores: dict[str, Floats], ambiguous: Collection[str]
) -> list[AddedMethod]:
    """Insert the columns of a cell's added scores into `scores`, and describe the added methods.

    An item that has no value for a score gets NaN. If an item has several values for one column,
    the first is kept: the value that is in `scores` already, or else that of the earliest part.

    Args:
        parts: The parts in which the cell is stored. There are several if its answers are in
            several run folders, for example with one folder for each shard.
        ids: The items' ids, in the order of the answer table's rows.
        scores: The cell's columns by name. It holds the scores that are computed from the traces,
            including the registered ones, and is updated in place.
        ambiguous: The names of the ambiguous scores, from `find_ambiguous_scores`.

    Returns:
        An `AddedMethod` for each method in each part.
    """
    added_methods = []
    for part in parts:
        methods = stored_scores(part)
        _refuse_name_clashes(part, methods, existing_columns=scores.keys())
        for method in methods:
            results_by_id = method.records()
            column_names = []
            for score_name in method.scores:
                column_name = _column_name(score_name, method, ambiguous)
                _fill_column(scores, column_name, _values_of(score_name, results_by_id, ids))
                column_names.append(column_name)
            added_methods.append(AddedMethod(method, column_names, _sum_counts(results_by_id, ids)))
    return added_methods


def _refuse_name_clashes(
    part: Cell, methods: Iterable[StoredScore], existing_columns: Collection[str]
) -> None:
    """Raise if an added score's column name is already taken.

    A name is taken by another score that was added to this part, or by a column that holds one of
    this package's own scores. A registered formula's name is not taken: its added values and those
    computed from the traces are meant to share a column.
    """
    package_score_names = set(automatic_score_names()) - user_formulas().keys()
    taken_names = {name for name in existing_columns if name in package_score_names}
    for method in methods:
        for score_name in method.scores:
            untagged_name = safe_score_name(score_name)
            if untagged_name in taken_names:
                raise UspaceError(
                    f"Two scores are named {score_name} in {part.path}. Delete the subfolder "
                    f"added/{method.method}, and add that score again under another name."
                )
            taken_names.add(untagged_name)


def _column_name(score_name: str, method: StoredScore, ambiguous: Collection[str]) -> str:
    """Return the name of the column for a method's values of one score."""
    untagged_name = safe_score_name(score_name)  # For example, "id" becomes "id_score".
    if _is_outdated(score_name, method) or score_name in ambiguous:
        return add_tag(untagged_name, _short_hash(method))
    return untagged_name


def _values_of(score_name: str, results_by_id: Mapping[str, Json], ids: Sequence[str]) -> Floats:
    """Return each item's value of a score, with NaN if the item has no result or no value."""
    values = [
        results_by_id[item_id]["values"].get(score_name) if item_id in results_by_id else None
        for item_id in ids
    ]
    return np.array(values, dtype=np.float64)  # This converts None to NaN.


def _fill_column(columns: dict[str, Floats], name: str, values: Floats) -> None:
    """Insert `values` as a new column. If the column exists, fill in only its NaNs."""
    if name in columns:
        is_missing = np.isnan(columns[name])
        columns[name] = np.where(is_missing, values, columns[name])
    else:
        columns[name] = values


def _sum_counts(results_by_id: Mapping[str, Json], ids: Sequence[str]) -> Counter[str]:
    """Sum the problems that a method counted for these items, such as `{"too_few_samples": 1}`."""
    total: Counter[str] = Counter()
    for item_id in ids:
        if item_id in results_by_id:
            total.update(results_by_id[item_id]["counts"])
    return total


def formula_records(
    scores: Collection[str], added: Iterable[AddedMethod]
) -> dict[str, FormulaRecord]:
    """Map the name of each column that comes from a user's formula to that formula's description.

    If a column has several descriptions, that of the registered formula is used, or else the first
    one in `added`.

    Args:
        scores: The names of the cell's columns.
        added: The cell's added methods, from `read_added_scores`.
    """
    description_by_column = {
        name: formula.record() for name, formula in user_formulas().items() if name in scores
    }
    for method, column_names, _counts in added:
        description = FormulaRecord.from_stored(method)
        if description:  # It is None for a baseline.
            column_name = column_names[0]  # A formula has only one column.
            description_by_column.setdefault(column_name, description)
    return description_by_column
