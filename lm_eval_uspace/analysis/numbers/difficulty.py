"""Compute `difficulty`: for each answer, the share of the other models that got its question wrong.

The report uses difficulty as a control: it computes metrics within bins of similar difficulty.

Runs of the same weights, such as `model` and `model [block=25]`, count as one model. A caller can
also put related models into a *group*, and the other models are then those outside the group. By
default, each model is a group of its own.

Nothing is resampled here. A cell's `Resampler` is used because it lines the cell up with its pool:
`size` is the number of items in the pool, and `positions` gives each answer's index among them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.cell_info import CellKey
from lm_eval_uspace.analysis.numbers.pools import Resampler
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.ranking import ratio
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.utils.formatting import remove_tag
from lm_eval_uspace.utils.grouping import group_by

DIFFICULTY = "difficulty"
FEWEST_OTHER_MODELS = 5
"""A cell gets difficulties only if at least this many other models have scored answers in its pool.

With fewer, the share that got the question wrong is too coarse and too noisy.
"""
# Difficulties are rounded, so that floating-point error cannot make two equal shares differ.
_DECIMALS = 12


class _ModelErrors(NamedTuple):
    """How one model did on the items of a pool."""

    rates: Floats
    """[items] The share of the model's scored answers that are wrong, or 0 if there are none."""
    has_answer: Floats
    """[items] 1 if the model has a scored answer to the item, and otherwise 0."""


def difficulty(
    resamplers: Mapping[ScoredCell, Resampler],
    *,
    weights_of: Mapping[str, str] | None = None,
    group_of: Mapping[str, str] | None = None,
) -> dict[CellKey, Floats]:
    """Return the difficulty of each answer, in the cells that have enough other models.

    A question's difficulty is NaN if no other model has a scored answer to it.

    Args:
        resamplers: The resampler of each cell.
        weights_of: Maps each `cell.model` to a name for its weights, as `weights_names` does. By
            default, each `cell.model` is taken to have different weights.
        group_of: Maps each `cell.model` to its group, such as its model family. The default is
            `weights_of`.
    """
    models = {cell.model for cell in resamplers}
    weights_of = weights_of or {model: model for model in models}
    group_of = group_of or weights_of
    values: dict[CellKey, Floats] = {}
    # A task normally has one pool. It has several if its cells fall into sets that share no item.
    # Each pool has a different bootstrap seed, so `resampler.pool_seed` tells the pools apart.
    by_pool = group_by(resamplers.values(), lambda each: (each.cell.task, each.pool_seed))
    for pool_resamplers in by_pool.values():
        values |= _difficulty_in_pool(pool_resamplers, weights_of, group_of)
    return values


def weights_names(table: AnswerTable) -> dict[str, str]:
    """Return a name for each model's weights, which is the same for all runs of those weights.

    The first of these that exists is used:

    1. The hash of the weights that the model's run folder records.
    2. The weights' hash of another model whose name differs only by a tag such as `[block=25]`.
    3. The model's name without its tag.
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
    for cell_info in table.infos:
        model = cell_info.model
        untagged_name = remove_tag(model)
        if model in hashes:
            names[model] = hashes[model]
        else:
            names[model] = hash_by_name.get(untagged_name, untagged_name)
    return names


def _difficulty_in_pool(
    pool_resamplers: Sequence[Resampler], weights_of: Mapping[str, str], group_of: Mapping[str, str]
) -> dict[CellKey, Floats]:
    """Do the work of `difficulty` for the cells of one pool, given by their resamplers."""
    groups = group_by(pool_resamplers, lambda resampler: group_of[resampler.cell.model])
    models_by_group: dict[str, list[_ModelErrors]] = {}
    for group, members in groups.items():
        by_weights = group_by(members, lambda resampler: weights_of[resampler.cell.model])
        models = [_errors_of(resamplers) for resamplers in by_weights.values()]
        # A model without any scored answer must not count towards `FEWEST_OTHER_MODELS`.
        models_by_group[group] = [model for model in models if model.has_answer.any()]

    # To keep the work linear in the number of answers, sum over all models once, and subtract each
    # group's own part below.
    all_models = [model for models in models_by_group.values() for model in models]
    rate_sum = sum(model.rates for model in all_models)  # [items]
    n_answering = sum(model.has_answer for model in all_models)  # [items]
    values = {}
    for group, group_models in models_by_group.items():
        n_other_models = len(all_models) - len(group_models)
        if n_other_models < FEWEST_OTHER_MODELS:
            continue
        # `np.asarray` is only for the type checker, which allows for `sum` returning the int 0.
        other_rate_sum = np.asarray(rate_sum - sum(model.rates for model in group_models))
        n_others_by_item = np.asarray(n_answering - sum(model.has_answer for model in group_models))
        # [items] The other models' mean error rate. It is NaN if none has a scored answer.
        by_item = ratio(other_rate_sum, n_others_by_item).round(_DECIMALS)
        for resampler in groups[group]:
            values[resampler.cell.info.key] = by_item[resampler.positions]
    return values


def _errors_of(resamplers: Sequence[Resampler]) -> _ModelErrors:
    """Average one model's errors on each item, over its seeds and runs."""
    n_items = resamplers[0].size
    wrong_counts = np.zeros(n_items)
    answer_counts = np.zeros(n_items)
    for resampler in resamplers:
        cell = resampler.cell
        # `measured_rows` is a boolean mask of the scored answers. It is all False for a cell whose
        # labelled answers are a biased sample, so such a cell adds nothing.
        wrong_counts[resampler.positions] += cell.measured_rows & cell.wrong
        answer_counts[resampler.positions] += cell.measured_rows
    return _ModelErrors(
        rates=wrong_counts / np.maximum(answer_counts, 1),
        has_answer=(answer_counts > 0).astype(float),
    )
