"""Read the scores that `uspace score` has added to a cell.

A *method* is a baseline or a user's formula. It gives one or more named scores, and a `StoredScore`
holds its results in one cell. A user's formula may be *registered*, by a plugin or with `@scorer`.
Its score is then computed from the traces even if it was never added.

Two cells can hold values under the same score name that were computed differently, because the user
edited a formula or changed a baseline's settings. Such values must not be mixed, so the name gets a
tag that says how they were computed, as in `my_score [1a2b3c4d]`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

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

# A tag is this many digits from the start of a hash.
_TAG_DIGITS = 8
# These settings of a baseline can vary from cell to cell without changing what the score means, so
# the tag ignores them. "grading" and "prediction_rule" name the cell's grading rule, "nli" is the
# entailment model (None if it is not needed), and "limit" is the `--limit` on the number of items.
_SETTINGS_NOT_IN_TAG = ("grading", "prediction_rule", "nli", "limit")


def find_ambiguous_scores(cells: Iterable[Cell], notes: list[str]) -> set[str]:
    """Return the names of the unregistered scores that these cells computed in different ways.

    For each such score, a message for the user is appended to `notes`. A message is also appended
    for each registered score that has *outdated* values, which come from another version of its
    formula. `read_added_scores` tags all values of the returned scores, and the outdated values.
    """
    tags_by_name = defaultdict(set)
    for cell in cells:
        for stored in stored_scores(cell):
            for name in stored.scores:
                tags_by_name[name].add(_tag_of(stored))
    registered_formulas = user_formulas()
    ambiguous = set()
    for name, tags in tags_by_name.items():
        if name in registered_formulas:
            outdated_tags = tags - {registered_formulas[name].version[:_TAG_DIGITS]}
            if outdated_tags:
                notes.append(
                    f"{name} was added under another formula than the one that is registered now. "
                    f"Those values are kept apart, as {_list_tagged(name, outdated_tags)}. "
                    f"`uspace score FOLDER --add {name}` replaces them."
                )
        elif len(tags) > 1:
            ambiguous.add(name)
            notes.append(
                f"{name} was added under different formulas or settings, which are kept apart: "
                f"{_list_tagged(name, tags)}. Add it to all these runs again, in one "
                "`uspace score` command."
            )
    return ambiguous


def _list_tagged(name: str, tags: Iterable[str]) -> str:
    return ", ".join(add_tag(name, tag) for tag in sorted(tags))


def read_added_scores(
    parts: Sequence[Cell], ids: Sequence[str], scores: dict[str, Floats], ambiguous: Collection[str]
) -> list[AddedMethod]:
    """Insert a cell's added scores into `scores`, with NaN for the items that lack them.

    Args:
        parts: The cell, as one `Cell` for each run folder that holds some of its answers, such as a
            shard. If several parts have a value for an item, the first part's value is used.
        ids: The items' ids, in the order of the answer table's rows.
        scores: Each score's values for these items, by name. This dict is updated in place.
        ambiguous: The names that need a tag, from `find_ambiguous_scores`.

    Returns:
        One entry for each method in each part.
    """
    registered_formulas = user_formulas()
    # The *automatic* scores need no `uspace score`. They are the built-in ones, such as `msp`, and
    # the registered ones. A user may still add a registered score, to fill in its missing values.
    builtin_names = set(automatic_score_names()) - registered_formulas.keys()
    methods = []
    for part in parts:
        # An added score needs a name that neither a built-in score in `scores` nor another added
        # score of this part has. Different parts may repeat a name, and their values are merged.
        taken_names = builtin_names & set(scores)
        for stored in stored_scores(part):
            # `records` maps an item's id to {"values": {score name: value}, "counts": {...}}. The
            # counts are tallies that the method keeps for the report.
            records = stored.records()
            item_values: list[Json] = [
                records[item_id]["values"] if item_id in records else {} for item_id in ids
            ]
            column_names = []
            for name in stored.scores:
                # A name that the answer table needs, such as "length", gets "_score" appended.
                column_name = safe_score_name(name)
                if column_name in taken_names:
                    raise UspaceError(
                        f"Two methods give a score named {name} in {part.path}. Delete its folder "
                        f"added/{stored.method}, and add it again under another name."
                    )
                taken_names.add(column_name)
                is_outdated = (
                    name in registered_formulas
                    and registered_formulas[name].version != stored.formula_version
                )
                if is_outdated or name in ambiguous:
                    column_name = add_tag(column_name, _tag_of(stored))
                column_names.append(column_name)
                # A missing value is None, which NumPy converts to NaN.
                values = np.array([entry.get(name) for entry in item_values], dtype=np.float64)
                if column_name in scores:  # Keep the values from the traces or an earlier part.
                    earlier = scores[column_name]
                    values = np.where(np.isnan(earlier), values, earlier)
                scores[column_name] = values
            total_counts: Counter[str] = Counter()
            for item_id in ids:
                if item_id in records:
                    total_counts.update(records[item_id]["counts"])
            methods.append(AddedMethod(stored, column_names, total_counts))
    return methods


def formula_records(
    scores: Collection[str], added: Iterable[AddedMethod]
) -> dict[str, FormulaRecord]:
    """Describe each formula that a user wrote for a cell's scores, by the score's column name.

    Args:
        scores: The names of the cell's scores.
        added: The cell's added methods, from `read_added_scores`.
    """
    registered_formulas = user_formulas()
    records = {
        name: formula.record() for name, formula in registered_formulas.items() if name in scores
    }
    for method in added:
        record = FormulaRecord.from_stored(method.stored)
        if record:  # It is None for a baseline.
            score_name = method.scores[0]  # A user's formula gives exactly one score.
            # A registered formula, or one from an earlier part of the cell, keeps its record.
            records.setdefault(score_name, record)
    return records


def _tag_of(stored: StoredScore) -> str:
    """Return a short hash of a formula's code, or of a baseline's name and settings."""
    # Only a user's formula has a version, which is already a hash of its code.
    if stored.formula_version:
        return stored.formula_version[:_TAG_DIGITS]
    settings = {k: v for k, v in stored.settings.items() if k not in _SETTINGS_NOT_IN_TAG}
    return digest([stored.method, settings])[:_TAG_DIGITS]
