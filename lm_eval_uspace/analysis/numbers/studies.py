"""Compute the results of `uspace study`, and how the doubt changes during the thinking.

There are two studies. The *layer study* reads A-cone and U-Lens at other blocks. The *padding
study* inserts filler tokens into each answer and scores it again, to see which scores react to
length alone. Both store values under names such as `a_cone@12`. In the layer study, the number is
the block. In the padding study, it is the amount of filler, as a multiple of the median length.
A *plain* answer is one without padding.

`DOUBT_KINDS` names the four categories of doubt, one for each direction of the basis. A category's
*share* is the fraction of a token's total doubt that lies along its direction.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.columns import DOUBT_SHARES, N_TENTHS
from lm_eval_uspace.analysis.numbers.estimates import LEVEL, Estimate, Estimates
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.numbers.verdicts import without_zero_width_on_few_items
from lm_eval_uspace.analysis.stats.arrays import METRICS, Floats, Observations, number_questions
from lm_eval_uspace.analysis.stats.bootstrap import mean_series, metric_series
from lm_eval_uspace.analysis.stats.intervals import Interval, bonferroni_level, percentile_interval
from lm_eval_uspace.store.stored_scores import STUDIES_FOLDER, stored_scores
from lm_eval_uspace.store.trace import DOUBT_KINDS
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by

LENS_SCORES = ("a_cone", "ulens")
# The intervals of the doubt shares need at least this many right answers, and as many wrong ones.
_FEWEST_OF_EACH = 10

PaddingEffects = dict[tuple[int, str], Interval]
"""Maps (number of filler tokens, score name) to the AUROC for telling padded from plain answers."""


@dataclass(frozen=True)
class BlockSweep:
    """The layer study of one model and task."""

    estimates: dict[tuple[int, str, str], Estimate]
    """By block, score and metric."""
    papers_block: int
    """The paper's read-out block for this model, which is at two thirds of its depth."""
    n: int
    """The number of scored answers that were read at every block."""
    left_out: int
    """The number of scored answers that are left out, because they have other blocks or bases."""

    @property
    def blocks(self) -> list[int]:
        return sorted({block for block, _, _ in self.estimates})


@dataclass(frozen=True)
class DoubtShares:
    """Each category's share of the doubt, in the scored answers of all seeds."""

    by_tenth_of_thinking: dict[tuple[str, str, int], Interval]
    """The mean share by (category, "right" or "wrong", tenth). The tenths are numbered 1 to 10."""
    at_readout: dict[str, Interval]
    """By category, the wrong answers' mean share minus the right ones'.

    The intervals have a Bonferroni correction for the four categories.
    """


class _Studied(NamedTuple):
    """What one study has stored for one cell under one set of settings."""

    cell: ScoredCell
    settings: Json
    """The study's settings, such as its "blocks" or its "multiples" of the median length."""
    values: dict[str, Floats]
    """By stored name, such as `a_cone@12`, a value for each row. NaN if it was not studied."""


class _PaddedCell(NamedTuple):
    """The scores of one cell's answers after padding with one amount of filler."""

    cell: ScoredCell
    """The cell, which has the scores of the plain answers."""
    median_length: float
    """The median length of the plain answers. The amount of filler is a multiple of it."""
    padded_scores: dict[str, Floats]
    """Like `cell.scores`, but for the padded answers. NaN for an answer that the study skipped."""

    @property
    def n_padded(self) -> int:
        """The number of answers that the study padded. Each of them has a padded length."""
        return _count_not_nan(self.padded_scores["length"])


def layer_study(scope: Scope) -> BlockSweep | None:
    """Measure A-cone and U-Lens at each block, or return None if no layer study is stored.

    Answers can be averaged only if they were read at the same blocks, and their bases were fitted
    with the same settings. If there are several such groups of answers, only the largest is used.
    """
    layer_studies = _stored_studies(scope, "layers")  # One for each cell and set of settings.
    by_settings = group_by(layer_studies, lambda studied: digest(studied.settings))
    groups = list(by_settings.values())
    cells_by_group = [[_with_block_scores(studied) for studied in group] for group in groups]
    sizes = [sum(len(cell.rows) for cell in cells) for cells in cells_by_group]
    if not any(sizes):
        return None
    largest = int(np.argmax(sizes))
    settings = groups[largest][0].settings
    cells = [cell for cell in cells_by_group[largest] if cell.ids]  # Skip cells without answers.
    estimates = Estimates(cells, scope.resamples)
    results = {}
    for block in settings["blocks"]:
        for score in LENS_SCORES:
            for metric in METRICS:
                results[block, score, metric] = estimates.average(cells, f"{score}@{block}", metric)
    return BlockSweep(
        results, settings["papers_block"], n=sizes[largest], left_out=sum(sizes) - sizes[largest]
    )


def padding_study(scope: Scope) -> PaddingEffects:
    """Measure how well each score tells padded answers from plain ones, over all seeds."""
    by_multiple: dict[int, list[_PaddedCell]] = defaultdict(list)
    for cell, settings, values in _stored_studies(scope, "padding"):
        studied_names = _studied_names(cell, settings)
        for multiple in settings["multiples"]:
            padded_scores = {}
            for name, studied_name in studied_names.items():
                key = f"{studied_name}@{multiple}"
                if key in values:
                    padded_scores[name] = values[key]
            by_multiple[multiple].append(_PaddedCell(cell, settings["median"], padded_scores))
    effects: PaddingEffects = {}
    for multiple, padded_cells in sorted(by_multiple.items()):
        # Shards in separate folders each have their own median length, and so got different amounts
        # of filler. The number of tokens that is reported is the mean over all their answers.
        medians = [each.median_length for each in padded_cells]
        answer_counts = [each.n_padded for each in padded_cells]
        if any(answer_counts):
            filler_per_answer = multiple * np.repeat(medians, answer_counts)
            tokens = round(np.mean(filler_per_answer))
            for name, effect in _padding_aurocs(scope, padded_cells).items():
                effects[tokens, name] = effect
    return effects


def _studied_names(cell: ScoredCell, settings: Json) -> dict[str, str]:
    """Map each of a cell's scores to the name under which the padding study has stored it.

    The two names can differ for a user's score. The cell may add a tag for the formula's version,
    as in `my_score [1a2b3c4d]`, while the study stores plain `my_score`. A user's score is left out
    if the study used another version of the formula than the cell did.
    """
    studied_versions = settings.get("formulas", {})
    names = {}
    for name in cell.scores:
        formula = cell.info.formulas.get(name)
        if formula is None:  # This is not a user's score.
            names[name] = name
        elif studied_versions.get(formula.name) == formula.version:
            names[name] = formula.name
    return names


def doubt_shares(scope: Scope) -> DoubtShares | None:
    """Compare the categories of doubt in right and wrong answers.

    Returns None if a run has no basis, or if too few right or wrong answers have shares.
    """
    if any(cell.shares_by_tenth is None for cell in scope.cells):
        return None
    # `measured_rows` selects the answers that metrics may use, normally all scored ones.
    cells = [cell.with_rows(cell.rows[cell.measured_rows]) for cell in scope.cells]
    # `by_tenth` is [answers, tenths, categories], and `at_readout` is [categories, answers].
    by_tenth = np.concatenate([np.asarray(cell.shares_by_tenth) for cell in cells])
    at_readout = np.concatenate([cell.rows[list(DOUBT_SHARES)].to_numpy() for cell in cells]).T
    wrong = np.concatenate([cell.wrong for cell in cells])
    has_shares = ~np.isnan(by_tenth).all(axis=(1, 2))  # [answers]
    if min((wrong & has_shares).sum(), (~wrong & has_shares).sum()) < _FEWEST_OF_EACH:
        return None

    # `shares` maps (category, group, tenth) to an array [answers]. The group is "right" or "wrong",
    # and answers outside it are NaN, which the means ignore. At the read-out, the tenth is None.
    shares: dict[tuple[str, str, int | None], Floats] = {}
    for group, in_group in (("right", ~wrong), ("wrong", wrong)):
        for index, category in enumerate(DOUBT_KINDS):
            for number in range(1, N_TENTHS + 1):
                in_tenth = by_tenth[:, number - 1, index]
                shares[category, group, number] = np.where(in_group, in_tenth, np.nan)
        for index, category in enumerate(DOUBT_KINDS):
            shares[category, group, None] = np.where(in_group, at_readout[index], np.nan)
    questions = number_questions(np.concatenate([_question_keys(cell) for cell in cells]))
    # The right and the wrong answers must get the same resamples, because their means are
    # subtracted below. Each mean is a series: the mean, followed by the mean in each resample.
    series = mean_series(np.vstack(list(shares.values())), scope.resamples, scope.seed, questions)
    means = dict(zip(shares, series, strict=True))

    by_tenth_of_thinking = {}
    for (category, group, tenth), mean in means.items():
        if tenth is not None:
            n = _count_not_nan(shares[category, group, tenth])
            by_tenth_of_thinking[category, group, tenth] = percentile_interval(mean, LEVEL, n)
    gaps = {}
    level = bonferroni_level(len(DOUBT_KINDS))
    for index, category in enumerate(DOUBT_KINDS):
        gap = means[category, "wrong", None] - means[category, "right", None]
        gaps[category] = percentile_interval(gap, level, _count_not_nan(at_readout[index]))
    return DoubtShares(by_tenth_of_thinking, gaps)


def _stored_studies(scope: Scope, study: str) -> Iterator[_Studied]:
    """Yield what a study has stored for each cell.

    If a cell was merged from several run folders, the study may have had different settings in
    each. We yield one result for each set of settings. If an answer was studied under several sets,
    only the first result includes its values, so that the answer is not counted twice.
    """
    # Only cells from run folders can have a study. `run_facts.parts` lists the stored cells, one
    # in each run folder, that were merged into `cell`.
    for cell, run_facts in scope.run_folder_cells:
        all_studies = [
            each for part in run_facts.parts for each in stored_scores(part, STUDIES_FOLDER)
        ]
        this_study = [each for each in all_studies if each.method == study]
        remaining_ids = set(cell.ids)
        for same_settings in group_by(this_study, lambda each: digest(each.settings)).values():
            by_item: dict[str, Json] = {}
            for stored_study in same_settings:
                records = stored_study.records()
                for item_id in remaining_ids & records.keys():
                    by_item[item_id] = records[item_id]["values"]
            remaining_ids -= by_item.keys()
            rows = [by_item.get(item_id, {}) for item_id in cell.ids]
            names = same_settings[0].scores
            # A missing value is None, which becomes NaN in an array of floats.
            values = {name: np.array([row.get(name) for row in rows], float) for name in names}
            yield _Studied(cell, same_settings[0].settings, values)


def _with_block_scores(studied: _Studied) -> ScoredCell:
    """Make the study's values the cell's scores, and keep the scored rows that have all of them."""
    # `with_scores` drops all other scores, but a cell reads its lengths from the score "length".
    cell = studied.cell.with_scores({"length": studied.cell.length, **studied.values})
    has_all_values = cell.scored_rows_with(*studied.values.keys())
    return cell.with_rows(cell.rows[has_all_values])


def _padding_aurocs(scope: Scope, padded_cells: list[_PaddedCell]) -> dict[str, Interval]:
    """Return each score's AUROC for telling the padded answers from the plain ones."""
    names = [
        name for name in scope.scores if all(name in each.padded_scores for each in padded_cells)
    ]
    # `plain`, `padded` and `has_both` have the shape [scores, answers].
    plain = np.array(
        [np.concatenate([each.cell.scores[name] for each in padded_cells]) for name in names]
    )
    padded = np.array(
        [np.concatenate([each.padded_scores[name] for each in padded_cells]) for name in names]
    )
    questions = np.concatenate([_question_keys(each.cell) for each in padded_cells])
    has_both = ~np.isnan(plain) & ~np.isnan(padded)
    was_padded = has_both.any(axis=0)  # [answers]
    paired_plain = np.where(has_both, plain, np.nan)[:, was_padded]
    paired_padded = np.where(has_both, padded, np.nan)[:, was_padded]

    # The observations are all plain answers, followed by their padded copies. An answer and its
    # copy get the same question number, so that a resample draws them together.
    is_copy = np.repeat([False, True], was_padded.sum())
    data = Observations(
        wrong=is_copy,  # The AUROC then measures how well a score detects the copies.
        length=np.zeros(len(is_copy)),  # Without length control, the lengths are unused.
        scores=np.hstack([paired_plain, paired_padded]),
        questions=number_questions(np.tile(questions[was_padded], 2)),
    )
    # The result has the shape [scores, metrics, 1 + resamples], and AUROC is the only metric.
    aurocs = metric_series(data, ["auroc"], scope.resamples, scope.seed)[:, 0]
    counts = has_both.sum(axis=1).tolist()
    effects = {}
    for row, name in enumerate(names):
        if not counts[row]:
            continue
        effect = percentile_interval(aurocs[row], LEVEL, counts[row])
        # With few answers, all resamples can agree by chance. In that case we keep the AUROC, but
        # set its two equal bounds to NaN. The exception is a score that padding never changes: its
        # AUROC is exactly 0.5 in any resample, so the equal bounds are right.
        is_unchanged = (plain[row] == padded[row])[has_both[row]].all()
        effects[name] = effect if is_unchanged else without_zero_width_on_few_items(effect)
    return effects


def _question_keys(cell: ScoredCell) -> list[str]:
    """Return a key for each row, which is equal for all answers to the same question."""
    # `cell.questions` is None if the input does not include the questions.
    return cell.questions or cell.matched_ids


def _count_not_nan(values: Floats) -> int:
    return int((~np.isnan(values)).sum())
