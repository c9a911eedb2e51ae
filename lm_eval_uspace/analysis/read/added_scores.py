"""Read the scores that `uspace score` has added to a cell, and keep different formulas apart."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from lm_eval_uspace.analysis.score_names import safe_score_name
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.table import AddedMethod
from lm_eval_uspace.scores.registry import no_cost_score_names, user_formulas
from lm_eval_uspace.scores.user_formula import FormulaRecord
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.stored_scores import StoredScore, stored_scores
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.formatting import add_tag

# Values of different formulas under one name are told apart by a *tag*, as in `mine [1a2b3c4d]`.
# It is the beginning of the formula's hash.
_TAG_DIGITS = 8
# A method's settings that follow from a cell's task or rule. They can differ under one formula, so
# they are left out of its tag.
_SETTINGS_OF_THE_CELL = ("grading", "prediction_rule", "nli", "limit")


def find_ambiguous_scores(cells: Iterable[Cell], notes: list[str]) -> set[str]:
    """Return the unregistered names under which these cells hold more than one formula's values.

    Wherever formulas are kept apart, a sentence that says so is appended to `notes`.
    """
    formulas = defaultdict(set)
    for cell in cells:
        for stored in stored_scores(cell):
            for name in stored.scores:
                formulas[name].add(_formula_tag(stored))
    registered = user_formulas()
    ambiguous = set()
    for name, tags in formulas.items():
        if name in registered:
            # The registered formula keeps the plain name. Only the others need a tag.
            tags.discard(registered[name].version[:_TAG_DIGITS])
        tagged_names = ", ".join(add_tag(name, tag) for tag in sorted(tags))
        if name in registered and tags:
            notes.append(
                f"{name} was added under another formula than the one that is registered now. "
                f"Those values are kept apart, as {tagged_names}. `uspace score FOLDER --add "
                f"{name}` replaces them."
            )
        elif len(tags) > 1:
            ambiguous.add(name)
            notes.append(
                f"{name} was added under different formulas or settings, which are kept apart: "
                f"{tagged_names}. Add it to all these runs again, in one `uspace score` command."
            )
    return ambiguous


def read_added_scores(
    parts: Sequence[Cell], ids: Sequence[str], scores: dict[str, Floats], ambiguous: Collection[str]
) -> list[AddedMethod]:
    """Put a cell's added scores among `scores`, with NaN for the items that lack them.

    Args:
        parts: The stored cell, or its parts. An item takes its value from the first that has one.
        ids: The items, in the order of the rows.
        scores: The cell's scores so far, by name.
        ambiguous: The names that get a tag for their formula, as in `mine [1a2b3c4d]`. A
            registered name gets one too, on the values of any formula but the registered one.
    """
    registered = user_formulas()
    methods = []
    for part in parts:
        # An added score may not take a single-pass score's name. Users' formulas are exempt, since
        # their stored values fill the gaps in those computed from the traces.
        taken = (set(no_cost_score_names()) & set(scores)) - registered.keys()
        for stored in stored_scores(part):
            # By item id, the method's `values` by score name, and its `counts` of events.
            records = stored.records()
            item_values: list[Json] = [
                records[item_id]["values"] if item_id in records else {} for item_id in ids
            ]
            table_names = []
            for name in stored.scores:
                table_name = safe_score_name(name)
                if table_name in taken:
                    raise UspaceError(
                        f"Two methods give a score named {name} in {part.path}. Delete its folder "
                        f"added/{stored.method}, and add it again under another name."
                    )
                taken.add(table_name)
                is_replaced = (
                    name in registered and registered[name].version != stored.formula_version
                )
                if is_replaced or name in ambiguous:
                    table_name = add_tag(table_name, _formula_tag(stored))
                table_names.append(table_name)
                values = np.array([entry.get(name) for entry in item_values], dtype=np.float64)
                # Values that are already there, from the traces or an earlier part, are kept.
                earlier = scores.get(table_name, values)
                scores[table_name] = np.where(np.isnan(earlier), values, earlier)
            counts = Counter[str]()
            for item_id in ids:
                if item_id in records:
                    counts.update(records[item_id]["counts"])
            methods.append(AddedMethod(stored, table_names, counts))
    return methods


def formula_records(
    scores: Collection[str], added: Iterable[AddedMethod]
) -> dict[str, FormulaRecord]:
    """Return the formula behind each user's score of a cell, by the score's name in the table."""
    records = {name: each.record() for name, each in user_formulas().items() if name in scores}
    for method in added:
        record = FormulaRecord.from_stored(method.stored)
        if record:  # A user's formula gives exactly one score.
            records.setdefault(method.scores[0], record)
    return records


def _formula_tag(stored: StoredScore) -> str:
    """Return a short hash of the method and of the settings that define its formula."""
    # Only a user's formula has a version, which is already a hash of its code.
    if stored.formula_version:
        return stored.formula_version[:_TAG_DIGITS]
    settings = {k: v for k, v in stored.settings.items() if k not in _SETTINGS_OF_THE_CELL}
    return digest([stored.method, settings])[:_TAG_DIGITS]
