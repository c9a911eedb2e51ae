"""Compute `difficulty`: for each answer, the share of the other models that got its question wrong.

This is the built-in control of `controls.py`. The work is linear in the number of answers: each
item's errors are summed once over all models, and then each model's own part is taken out again.

A *pool* is the set of items that some cells of one task have in common. Each cell's `Resampler` is
used here only for its `positions`, which give each answer's place among the pool's items.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import CellKey, ScoredCell
from lm_eval_uspace.analysis.numbers.pools import Resampler
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.ranking import ratio
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.utils.formatting import remove_tag
from lm_eval_uspace.utils.grouping import group_by

DIFFICULTY = "difficulty"
FEWEST_OTHER_MODELS = 5
"""How many other models a question's difficulty needs.

With fewer, the share that got the question wrong is too coarse and too noisy.
"""
# Sums of thirds can differ in their last digits, which would break ties between equal shares.
_DECIMALS = 12


class _Errors(NamedTuple):
    """How one model did on the items of a pool."""

    rates: Floats
    """[items] The share of its scored answers that are wrong, or 0 where it has none."""
    has_answer: Floats
    """[items] 1 where it has a scored answer, and else 0."""


def difficulty(
    resamplers: Mapping[ScoredCell, Resampler],
    *,
    weights_of: Mapping[str, str] | None = None,
    group_of: Mapping[str, str] | None = None,
) -> dict[CellKey, Floats]:
    """Return the difficulty of each answer, in the cells that have enough other models.

    It is NaN for an answer to a question that no other model has a scored answer to.

    Args:
        resamplers: All cells, lined up by item.
        weights_of: A name for each model's weights, as `weights_names` gives. Models with the same
            weights count as one. By default each model has its own.
        group_of: Each model's group, such as its family. The models of an answer's own group do not
            count. By default a group is the runs of the same weights.
    """
    models = {cell.model for cell in resamplers}
    weights_of = weights_of or {model: model for model in models}
    group_of = group_of or weights_of
    values: dict[CellKey, Floats] = {}
    # `resampler.seed` is the bootstrap's seed, and not the run's. Within a task it names the pool.
    pools = group_by(resamplers.values(), lambda resampler: (resampler.cell.task, resampler.seed))
    for pool in pools.values():
        values |= _difficulty_in_pool(pool, weights_of, group_of)
    return values


def weights_names(table: AnswerTable) -> dict[str, str]:
    """Return a name for each model's weights, which is the same for all runs of those weights.

    A run folder records a hash of its weights. Any other model is known by its name, without a tag
    such as `[block=25]`. If a run folder has that name too, the model gets that folder's hash.
    """
    hashes = {}
    # `run_folder_cells` gives the cells from run folders, each with the facts about its run.
    for cell, run_facts in table.run_folder_cells():
        weights = run_facts.run.settings.weights
        # A run that never loaded the weights, as with a server alone, has no hash.
        if weights:
            hashes[cell.model] = weights.weights_sha256
    hash_by_name = {remove_tag(model): weights_hash for model, weights_hash in hashes.items()}
    names = {}
    for info in table.infos:
        name = remove_tag(info.model)
        names[info.model] = hashes.get(info.model, hash_by_name.get(name, name))
    return names


def _difficulty_in_pool(
    pool: Sequence[Resampler], weights_of: Mapping[str, str], group_of: Mapping[str, str]
) -> dict[CellKey, Floats]:
    """Return the difficulty of each answer in one pool. The arguments are as for `difficulty`."""
    groups = group_by(pool, lambda resampler: group_of[resampler.cell.model])
    errors_by_group = {}
    for group, members in groups.items():
        by_weights = group_by(members, lambda resampler: weights_of[resampler.cell.model])
        errors = [_errors_of(runs) for runs in by_weights.values()]
        errors_by_group[group] = [entry for entry in errors if entry.has_answer.any()]

    all_errors = [entry for errors in errors_by_group.values() for entry in errors]
    all_rates = sum(entry.rates for entry in all_errors)
    all_answers = sum(entry.has_answer for entry in all_errors)
    values = {}
    for group, errors in errors_by_group.items():
        if len(all_errors) - len(errors) < FEWEST_OTHER_MODELS:
            continue
        other_rates = all_rates - sum(entry.rates for entry in errors)
        other_answers = all_answers - sum(entry.has_answer for entry in errors)
        by_item = ratio(np.asarray(other_rates), np.asarray(other_answers)).round(_DECIMALS)
        for resampler in groups[group]:
            values[resampler.cell.info.key] = by_item[resampler.positions]
    return values


def _errors_of(runs: Sequence[Resampler]) -> _Errors:
    """Average one model's errors on each item, over its seeds and runs."""
    wrong_counts = np.zeros(runs[0].size)
    answer_counts = np.zeros(runs[0].size)
    for resampler in runs:
        cell = resampler.cell
        # `measured_rows` marks the scored answers, or none if the cell's labels are no fair sample.
        wrong_counts[resampler.positions] += cell.measured_rows & cell.wrong
        answer_counts[resampler.positions] += cell.measured_rows
    return _Errors(wrong_counts / np.maximum(answer_counts, 1), np.minimum(answer_counts, 1))
