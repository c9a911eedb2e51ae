"""Compute the results of the two studies, each for a scope of one model and one task.

- `layer_study` measures A-cone and U-Lens at several blocks.
- `padding_study` measures which scores react when filler tokens make an answer longer. An answer
  without filler is *plain*.

Neither runs a model. They read the values that `uspace study` has stored.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.estimates import LEVEL, Estimate, Estimates
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import without_zero_width_on_few_items
from lm_eval_uspace.analysis.questions import question_keys_of
from lm_eval_uspace.analysis.stats.arrays import (
    METRICS,
    Bools,
    Floats,
    Observations,
    count_not_nan,
    number_questions,
)
from lm_eval_uspace.analysis.stats.bootstrap import metric_series
from lm_eval_uspace.analysis.stats.intervals import Interval, percentile_interval
from lm_eval_uspace.store.stored_scores import STUDIES_FOLDER, stored_scores
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by

LENS_SCORES = ("a_cone", "ulens")

PaddingEffects = dict[tuple[int, str], Interval]
"""Maps (number of filler tokens, score name) to the AUROC for telling padded from plain answers.

A score that does not react to padding has an AUROC of 0.5.
"""


@dataclass(frozen=True)
class BlockSweep:
    """The result of the layer study, for one model and task."""

    estimates: dict[tuple[int, str, str], Estimate]
    """By block, score and metric."""
    papers_block: int
    """The block that the paper reads out for this model, at two thirds of the model's depth."""
    n: int
    """The number of answers from which the estimates are computed."""
    left_out: int
    """The number of scored answers that are left out because their study had other settings."""

    @property
    def blocks(self) -> list[int]:
        return sorted({block for block, _, _ in self.estimates})


class _StudiedCell(NamedTuple):
    """A cell, with the values that a study has stored for it under one set of settings."""

    cell: ScoredCell
    settings: Json
    values: dict[str, Floats]
    """Maps a key to a value for each of the cell's answers, with NaN where none is stored.

    In the layer study, the key `a_cone@12` means A-cone at block 12. In the padding study,
    `mean_nll@4` means that score after adding 4 times the task's median length in filler tokens.
    """


class _LayerGroup(NamedTuple):
    """The cells whose layer study had the same settings."""

    settings: Json
    cells: list[ScoredCell]

    @property
    def n_answers(self) -> int:
        return sum(len(cell.rows) for cell in self.cells)


class _PaddedCell(NamedTuple):
    """The scores of one cell's answers, before and after padding with one amount of filler."""

    plain: ScoredCell
    padded_scores: dict[str, Floats]
    """Like `plain.scores`, but after padding. NaN for an answer that was not padded."""
    n_filler_tokens: int
    """The number of tokens that were added to each answer."""

    @property
    def n_padded(self) -> int:
        return count_not_nan(self.padded_scores["length"])


# The layer study.


def layer_study(scope: Scope) -> BlockSweep | None:
    """Measure A-cone and U-Lens at each block, or return None if no scored answer was studied.

    Answers can be averaged only if their study had the same settings, which are the blocks and the
    way in which each block's basis was fitted. If the settings differ, only the largest group of
    answers is used.
    """
    groups = list(_layer_groups(scope))
    n_studied = sum(group.n_answers for group in groups)
    if not n_studied:
        return None
    group = max(groups, key=lambda candidate: candidate.n_answers)

    estimator = Estimates(group.cells, scope.resamples)
    estimates = {}
    for block, score, metric in product(group.settings["blocks"], LENS_SCORES, METRICS):
        estimates[block, score, metric] = estimator.average(group.cells, f"{score}@{block}", metric)
    return BlockSweep(
        estimates,
        papers_block=group.settings["papers_block"],
        n=group.n_answers,
        left_out=n_studied - group.n_answers,
    )


def _layer_groups(scope: Scope) -> Iterator[_LayerGroup]:
    by_settings = group_by(_read_study(scope, "layers"), lambda studied: digest(studied.settings))
    for studied_cells in by_settings.values():
        cells = [_with_block_scores(studied) for studied in studied_cells]
        nonempty_cells = [cell for cell in cells if len(cell.rows)]
        yield _LayerGroup(studied_cells[0].settings, nonempty_cells)


def _with_block_scores(studied: _StudiedCell) -> ScoredCell:
    """Return the cell with the study's values as its scores, such as `a_cone@12`.

    An answer remains only if it is scored and has a value for every key.
    """
    # The length must remain among the scores, since the length control reads it from there.
    cell = studied.cell.with_scores({"length": studied.cell.length, **studied.values})
    remains = cell.scored_rows_with(*studied.values.keys())
    return cell.with_rows(cell.rows[remains])


# The padding study.


def padding_study(scope: Scope) -> PaddingEffects:
    """Measure how well each score tells padded answers from plain ones, over all seeds."""
    cells_by_multiple: dict[int, list[_PaddedCell]] = defaultdict(list)
    for studied in _read_study(scope, "padding"):
        median_length = studied.settings["median"]
        for multiple in studied.settings["multiples"]:
            padded_cell = _PaddedCell(
                plain=studied.cell,
                padded_scores=_padded_scores(studied, multiple),
                n_filler_tokens=multiple * median_length,
            )
            cells_by_multiple[multiple].append(padded_cell)

    effects: PaddingEffects = {}
    for _multiple, cells in sorted(cells_by_multiple.items()):
        n_padded = sum(cell.n_padded for cell in cells)
        if not n_padded:  # For example, this much filler did not fit the model's context.
            continue
        # Shards in separate folders each have their own median length, so the same multiple can
        # give different amounts of filler. We report the mean amount per padded answer.
        total_filler_tokens = sum(cell.n_padded * cell.n_filler_tokens for cell in cells)
        mean_filler_tokens = round(total_filler_tokens / n_padded)
        for name, auroc in _padding_aurocs(scope, cells).items():
            effects[mean_filler_tokens, name] = auroc
    return effects


def _padded_scores(studied: _StudiedCell, multiple: int) -> dict[str, Floats]:
    """Return the values after padding, for those of the cell's scores that the study computed."""
    padded_scores = {}
    studied_versions = studied.settings.get("formulas", {})
    for name in studied.cell.scores:
        user_formula = studied.cell.info.formulas.get(name)
        if user_formula is None:
            key = f"{name}@{multiple}"
        elif studied_versions.get(user_formula.name) == user_formula.version:
            # `name` may include the version, as in `my_score [1a2b3c4d]`. The key never does.
            key = f"{user_formula.name}@{multiple}"
        else:
            continue  # The study did not compute this version of the formula.
        if key in studied.values:
            padded_scores[name] = studied.values[key]
    return padded_scores


def _padding_aurocs(scope: Scope, cells: list[_PaddedCell]) -> dict[str, Interval]:
    """Return each score's AUROC for telling padded from plain answers.

    A score is left out unless every cell has padded values for it.
    """
    names = [name for name in scope.scores if all(name in cell.padded_scores for cell in cells)]
    # `plain`, `padded` and `is_pair` have the shape [scores, answers].
    plain = np.array(
        [np.concatenate([cell.plain.scores[name] for cell in cells]) for name in names]
    )
    padded = np.array(
        [np.concatenate([cell.padded_scores[name] for cell in cells]) for name in names]
    )
    is_pair = ~np.isnan(plain) & ~np.isnan(padded)
    question_keys = np.concatenate([question_keys_of(cell.plain) for cell in cells])

    observations = _paired_observations(plain, padded, is_pair, question_keys)
    # The result of `metric_series` has the shape [scores, metrics, 1 + resamples].
    auroc_series = metric_series(observations, ["auroc"], scope.resamples, scope.seed)[:, 0]
    is_changed = is_pair & (plain != padded)
    aurocs = {}
    for index, name in enumerate(names):
        n_pairs = int(is_pair[index].sum())
        if not n_pairs:
            continue
        auroc = percentile_interval(auroc_series[index], LEVEL, n_pairs)
        # With few answers, all resamples can agree by chance, so an interval of zero width is not
        # trusted. But a score that padding never changes has an AUROC of exactly 0.5.
        if is_changed[index].any():
            auroc = without_zero_width_on_few_items(auroc)
        aurocs[name] = auroc
    return aurocs


def _paired_observations(
    plain: Floats, padded: Floats, is_pair: Bools, question_keys: NDArray
) -> Observations:
    """Return the plain answers, followed by the same answers with padding.

    Args:
        plain: [scores, answers] The scores before padding.
        padded: [scores, answers] The scores after padding.
        is_pair: [scores, answers] Whether both values exist. Only such values are used, so that
            both sides of a score's comparison have the same answers.
        question_keys: [answers] A key for each answer's question.
    """
    has_any_pair = is_pair.any(axis=0)  # [answers]
    plain = np.where(is_pair, plain, np.nan)
    padded = np.where(is_pair, padded, np.nan)
    is_padded = np.repeat([False, True], has_any_pair.sum())
    return Observations(
        wrong=is_padded,  # An AUROC measures how well a score detects the `wrong` entries.
        length=np.zeros(len(is_padded)),  # Without length control, the lengths are unused.
        scores=np.hstack([plain[:, has_any_pair], padded[:, has_any_pair]]),
        # Both versions of an answer have the same question, so a resample draws them together.
        questions=number_questions(np.tile(question_keys[has_any_pair], 2)),
    )


# Shared helpers.


def _read_study(scope: Scope, study_name: str) -> Iterator[_StudiedCell]:
    """Yield each cell with the values that the named study has stored for it.

    A cell can have *parts* in several run folders, such as shards. If the study had different
    settings in these parts, the cell is yielded once for each set of settings. An answer has its
    values only in the first of these results that covers it, so that it is not counted twice.
    """
    for cell, run_facts in scope.run_folder_cells:
        part_studies = [
            study
            for part in run_facts.parts
            for study in stored_scores(part, STUDIES_FOLDER)
            if study.method == study_name
        ]
        unclaimed_ids = set(cell.ids)
        for studies in group_by(part_studies, lambda study: digest(study.settings)).values():
            values_by_id: dict[str, Json] = {}
            for study in studies:
                records = study.records()
                for item_id in unclaimed_ids & records.keys():
                    values_by_id[item_id] = records[item_id]["values"]
            unclaimed_ids -= values_by_id.keys()

            settings, keys = studies[0].settings, studies[0].scores
            yield _StudiedCell(cell, settings, _arrays_by_key(values_by_id, cell.ids, keys))


def _arrays_by_key(
    values_by_id: dict[str, Json], ids: list[str], keys: Iterable[str]
) -> dict[str, Floats]:
    """Return an array for each key, with a value for each id. A missing value becomes NaN."""
    answers = [values_by_id.get(item_id, {}) for item_id in ids]
    return {key: np.array([answer.get(key) for answer in answers], float) for key in keys}
