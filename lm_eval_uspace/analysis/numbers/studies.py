"""Compute the results of `uspace study`, and follow the kinds of doubt along the thinking.

There are two studies. The *layer study* reads A-cone and U-Lens at other blocks. The *padding
study* inserts filler tokens into each answer and scores it again, to see which scores react to mere
length. Both store values under names such as `a_cone@12`. The number is the block for the layer
study. For the padding study it is the amount of filler, as a multiple of the median length.

The *kinds of doubt* are the four directions of the basis. A kind's *share* is its part of a token's
total doubt.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.columns import DOUBT_SHARES, TENTHS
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
# With fewer right or wrong answers, an interval of their mean is not to be trusted.
_FEWEST_OF_EACH = 10

PaddingEffects = dict[tuple[int, str], Interval]
"""The AUROC of padded against unpadded answers, by the number of tokens put in and the score."""


@dataclass(frozen=True)
class BlockSweep:
    """The layer study of one model and task."""

    estimates: dict[tuple[int, str, str], Estimate]
    """By block, score and metric."""
    papers_block: int
    """The block that the paper's rule chooses for this model."""
    n: int
    """The number of scored answers that were read at every block."""
    left_out: int
    """The number of answers that were studied under other settings."""

    @property
    def blocks(self) -> list[int]:
        return sorted({block for block, _, _ in self.estimates})


@dataclass(frozen=True)
class DoubtShares:
    """Each kind's share of the doubt, in the scored answers of all seeds."""

    by_tenth_of_thinking: dict[tuple[str, str, int], Interval]
    """By kind, "right" or "wrong", and tenth of the thinking, from 1."""
    at_readout: dict[str, Interval]
    """By kind, the wrong answers' mean share minus the right ones'.

    The intervals have a Bonferroni correction for the four kinds.
    """


class _Studied(NamedTuple):
    """What one study has stored for one cell under one set of settings."""

    cell: ScoredCell
    settings: Json
    values: dict[str, Floats]
    """By name, a value for each of the cell's rows, or NaN."""


def layer_study(scope: Scope) -> BlockSweep | None:
    """Measure A-cone and U-Lens at each block, or return None if no layer study is stored.

    Only answers that were read at the same blocks, with the same kind of basis, can be averaged.
    Of several such groups, the largest is taken.
    """
    groups = list(group_by(_stored(scope, "layers"), lambda each: digest(each.settings)).values())
    cells_by_group = [[_with_block_scores(studied) for studied in group] for group in groups]
    sizes = [sum(len(cell.rows) for cell in cells) for cells in cells_by_group]
    if not any(sizes):
        return None
    largest = int(np.argmax(sizes))
    settings = groups[largest][0].settings
    cells = [cell for cell in cells_by_group[largest] if cell.ids]
    estimates = Estimates(cells, scope.resamples)
    results = {}
    for block in settings["blocks"]:
        for score in LENS_SCORES:
            for metric in METRICS:
                results[block, score, metric] = estimates.average(cells, f"{score}@{block}", metric)
    return BlockSweep(
        results, settings["papers_block"], sizes[largest], sum(sizes) - sizes[largest]
    )


def padding_study(scope: Scope) -> PaddingEffects:
    """Measure how well each score tells padded answers from unpadded ones, over all seeds."""
    by_multiple: dict[int, list[_Studied]] = defaultdict(list)
    for cell, settings, values in _stored(scope, "padding"):
        names = _studied_names(cell, settings)
        for multiple in settings["multiples"]:
            padded = {
                name: values[f"{studied_name}@{multiple}"]
                for name, studied_name in names.items()
                if f"{studied_name}@{multiple}" in values
            }
            by_multiple[multiple].append(_Studied(cell, settings, padded))
    effects: PaddingEffects = {}
    for multiple, studied in sorted(by_multiple.items()):
        # Shards in separate folders each have their own median length, and so got different amounts
        # of filler. The number of tokens that is reported is the mean over all their answers.
        medians = [each.settings["median"] for each in studied]
        answer_counts = [int((~np.isnan(each.values["length"])).sum()) for each in studied]
        if any(answer_counts):
            tokens = round(np.mean(multiple * np.repeat(medians, answer_counts)))
            for name, effect in _padding_aurocs(scope, studied).items():
                effects[tokens, name] = effect
    return effects


def _studied_names(cell: ScoredCell, settings: Json) -> dict[str, str]:
    """Map each of a cell's scores to the name under which the padding study has stored it.

    A user's score is left out unless the same formula read the padded answers and the plain ones.
    """
    studied_versions = settings.get("formulas", {})
    names = {}
    for name in cell.scores:
        # Only a user's score has a formula on record.
        formula = cell.info.formulas.get(name)
        if formula is None:
            names[name] = name
        elif studied_versions.get(formula.name) == formula.version:
            names[name] = formula.name
    return names


def doubt_shares(scope: Scope) -> DoubtShares | None:
    """Compare the kinds of doubt in right and wrong answers, or return None without a lens."""
    if any(cell.info.shares_by_tenth is None for cell in scope.cells):
        return None
    # `measured_rows` marks the scored answers, or none if a cell's labels are no fair sample.
    cells = [cell.with_rows(cell.rows[cell.measured_rows]) for cell in scope.cells]
    # The shapes are [answers, tenths, kinds] for `by_tenth`, and [kinds, answers] for `at_readout`.
    by_tenth = np.concatenate([np.asarray(cell.shares_by_tenth) for cell in cells])
    at_readout = np.concatenate([cell.rows[list(DOUBT_SHARES)].to_numpy() for cell in cells]).T
    wrong = np.concatenate([cell.wrong for cell in cells])
    is_known = ~np.isnan(by_tenth).all(axis=(1, 2))
    if min((wrong & is_known).sum(), (~wrong & is_known).sum()) < _FEWEST_OF_EACH:
        return None

    # One row of shares for each kind and tenth, and then one for each kind at the read-out. Each
    # is resampled twice: with only the right answers' values, and with only the wrong ones'.
    places = [(kind, tenth) for kind in DOUBT_KINDS for tenth in range(1, TENTHS + 1)]
    shares = np.vstack([by_tenth.transpose(2, 1, 0).reshape(len(places), -1), at_readout])
    values = {"right": np.where(wrong, np.nan, shares), "wrong": np.where(wrong, shares, np.nan)}
    questions = number_questions(
        np.concatenate([cell.questions or cell.matched_ids for cell in cells])
    )
    stacked = mean_series(np.vstack(list(values.values())), scope.resamples, scope.seed, questions)
    means = dict(zip(values, np.split(stacked, 2), strict=True))

    by_tenth_of_thinking = {}
    for verdict in values:
        for row, (kind, tenth) in enumerate(places):
            n = _count(values[verdict][row])
            by_tenth_of_thinking[kind, verdict, tenth] = percentile_interval(
                means[verdict][row], LEVEL, n
            )
    gaps = {}
    level = bonferroni_level(len(DOUBT_KINDS))
    for row, kind in enumerate(DOUBT_KINDS, start=len(places)):
        gaps[kind] = percentile_interval(
            means["wrong"][row] - means["right"][row], level, _count(shares[row])
        )
    return DoubtShares(by_tenth_of_thinking, gaps)


def _stored(scope: Scope, study: str) -> Iterator[_Studied]:
    """Yield what a study has stored for each cell.

    A cell that is merged from several folders can have been studied under different settings. Each
    setting is yielded separately, and an answer has values only under the first that covers it.
    """
    # `run_folder_cells` has the cells from run folders, and `facts.parts` a cell's part in each
    # folder.
    for cell, run_facts in scope.run_folder_cells:
        stored = [each for part in run_facts.parts for each in stored_scores(part, STUDIES_FOLDER)]
        of_study = [each for each in stored if each.method == study]
        waiting = set(cell.ids)
        # The artifact's kind includes the settings, so each group has one set of settings.
        for alike in group_by(of_study, lambda each: each.artifact_kind).values():
            by_item: dict[str, Json] = {}
            for each in alike:
                records = each.records()
                by_item |= {item: records[item]["values"] for item in waiting & records.keys()}
            waiting -= by_item.keys()
            rows = [by_item.get(item_id, {}) for item_id in cell.ids]
            names = alike[0].scores
            values = {name: np.array([row.get(name) for row in rows], float) for name in names}
            yield _Studied(cell, alike[0].settings, values)


def _with_block_scores(studied: _Studied) -> ScoredCell:
    """Return the scored answers that have all of the study's values, with those as their scores."""
    cell = studied.cell.with_scores({"length": studied.cell.length, **studied.values})
    return cell.with_rows(cell.rows[cell.scored_rows_with(*studied.values)])


def _padding_aurocs(scope: Scope, studied: list[_Studied]) -> dict[str, Interval]:
    """Return each score's AUROC for being padded. An answer is resampled with its padded copy."""
    names = [name for name in scope.scores if all(name in each.values for each in studied)]
    plain = np.array([np.concatenate([each.cell.scores[n] for each in studied]) for n in names])
    padded = np.array([np.concatenate([each.values[n] for each in studied]) for n in names])
    questions = np.concatenate([each.cell.questions or each.cell.matched_ids for each in studied])
    has_both = ~np.isnan(plain) & ~np.isnan(padded)  # [scores, answers]
    was_padded = has_both.any(axis=0)
    halves = [np.where(has_both, values, np.nan)[:, was_padded] for values in (plain, padded)]
    # The padded copies take the place of the wrong answers, and length plays no part.
    is_copy = np.repeat([False, True], was_padded.sum())
    question_numbers = number_questions(np.tile(questions[was_padded], 2))
    data = Observations(is_copy, np.zeros(len(is_copy)), np.hstack(halves), question_numbers)
    aurocs = metric_series(data, ["auroc"], scope.resamples, scope.seed)[:, 0]
    counts = has_both.sum(axis=1).tolist()
    effects = {}
    for row, name in enumerate(names):
        if not counts[row]:
            continue
        effect = percentile_interval(aurocs[row], LEVEL, counts[row])
        # A score that the padding leaves as it is has an AUROC of exactly 0.5.
        is_unchanged = (plain[row] == padded[row])[has_both[row]].all()
        effects[name] = effect if is_unchanged else without_zero_width_on_few_items(effect)
    return effects


def _count(values: Floats) -> int:
    return int((~np.isnan(values)).sum())
