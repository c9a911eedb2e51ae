"""The figures of `uspace study`, and the kinds of doubt along the thinking."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lm_eval_uspace.analysis.numbers.estimates import LEVEL, Estimate, Estimates
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import ALONG, SHARES, TENTHS, ScoredCell
from lm_eval_uspace.analysis.stats.arrays import METRICS, Floats, Ints, Observations, numbered
from lm_eval_uspace.analysis.stats.bootstrap import mean_series, series
from lm_eval_uspace.analysis.stats.intervals import Interval, bonferroni_level, summarise
from lm_eval_uspace.store.stored_scores import STUDIES, stored_scores
from lm_eval_uspace.store.trace import CATEGORIES
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by

LENS_SCORES = ("a_cone", "ulens")
# With fewer right or wrong answers, an interval of their mean is not to be trusted.
_FEWEST = 10


@dataclass(frozen=True)
class BlockSweep:
    figures: dict[tuple[int, str, str], Estimate]
    """By block, score and metric."""
    papers_block: int
    n: int
    left_out: int
    """The answers that were studied under other settings."""

    @property
    def blocks(self) -> list[int]:
        return sorted({block for block, _, _ in self.figures})


def layers(scope: Scope) -> BlockSweep | None:
    """On the answers that were read at the same blocks, and with the same kind of basis."""
    studied = [(cell, *one) for cell in scope.cells for one in _stored(cell, "layers")]
    groups = [
        (own[0][1], [_with_scores(cell, values) for cell, _, values in own])
        for own in group_by(studied, lambda one: digest(one[1])).values()
    ]
    sizes = [sum(len(cell.ids) for cell in cells) for _, cells in groups]
    if not any(sizes):
        return None
    settings, cells = groups[int(np.argmax(sizes))]
    cells = [cell for cell in cells if cell.ids]
    names = {f"{n}@{block}": (block, n) for block in settings["blocks"] for n in LENS_SCORES}
    estimates = Estimates(cells, scope.resamples)
    figures = {
        (block, score, metric): estimates.of(cells, name, metric)
        for name, (block, score) in names.items()
        for metric in METRICS
    }
    return BlockSweep(figures, settings["papers_block"], max(sizes), sum(sizes) - max(sizes))


def _with_scores(cell: ScoredCell, values: dict[str, Floats]) -> ScoredCell:
    """The scored answers that have all these values, as its only scores beside length."""
    cell = replace(cell, scores={"length": cell.length, **values})
    return cell.only(cell.covers(*values))


PaddingEffects = dict[tuple[int, str], Interval]
"""By the tokens put in and the score: the AUROC of padded against unpadded answers."""


def padding(scope: Scope) -> PaddingEffects:
    """An answer is resampled together with its padded copy, and all seeds are pooled.

    Shards in separate folders each have a median of their own, so the tokens are their mean.
    """
    pairs: dict[int, list[tuple[ScoredCell, dict[str, Floats]]]] = defaultdict(list)
    put_in: dict[int, list[int]] = defaultdict(list)
    for cell in scope.cells:
        for settings, values in _stored(cell, "padding"):
            for multiple in settings["multiples"]:
                own = {n: values[key] for n in cell.scores if (key := f"{n}@{multiple}") in values}
                pairs[multiple].append((cell, own))
                read = int((~np.isnan(own["length"])).sum())
                put_in[multiple] += [multiple * settings["median"]] * read
    found: PaddingEffects = {}
    for multiple, own_pairs in sorted(pairs.items()):
        if not put_in[multiple]:
            continue
        tokens = round(np.mean(put_in[multiple]))
        names = [name for name in scope.scores if all(name in own for _, own in own_pairs)]
        plain = np.array([np.concatenate([c.scores[n] for c, _ in own_pairs]) for n in names])
        padded = np.array([np.concatenate([own[n] for _, own in own_pairs]) for n in names])
        asked = np.concatenate([cell.questions or cell.ids for cell, _ in own_pairs])
        is_pair = ~np.isnan(plain) & ~np.isnan(padded)
        is_read = is_pair.any(0)
        scores = np.hstack([np.where(is_pair, one, np.nan)[:, is_read] for one in (plain, padded)])
        is_padded = np.repeat([False, True], is_read.sum())
        data = Observations(
            is_padded, 0.0 * is_padded, scores, numbered(np.tile(asked[is_read], 2))
        )
        aurocs = series(data, ["auroc"], scope.resamples, scope.seed)[:, 0]
        for name, one, n in zip(names, aurocs, is_pair.sum(1).tolist(), strict=True):
            found |= {(tokens, name): summarise(one, LEVEL, n)} if n else {}
    return found


def _stored(cell: ScoredCell, study: str) -> Iterator[tuple[Json, dict[str, Floats]]]:
    """For each of a study's settings, its values by the cell's rows, with NaN for none.

    Parts in several folders can differ in their settings. An answer counts under only one.
    """
    parts = cell.facts.parts if cell.facts else ()
    every = [a for part in parts for a in stored_scores(part, STUDIES) if a.method == study]
    waiting = set(cell.ids)
    for own in group_by(every, lambda added: added.artifact_kind).values():
        records = {id_: one["values"] for added in own for id_, one in added.records().items()}
        rows: list[Json] = [records.get(id_, {}) if id_ in waiting else {} for id_ in cell.ids]
        waiting -= records.keys()
        columns = {name: np.array([row.get(name) for row in rows], float) for name in own[0].scores}
        yield own[0].settings, columns


@dataclass(frozen=True)
class DoubtShares:
    """Each kind's share of the doubt, in the scored answers of all seeds."""

    along: dict[tuple[str, str, int], Interval]
    """By kind, "right" or "wrong", and tenth of the thinking, from 1."""
    at_readout: dict[str, Interval]
    """By kind, the wrong answers' mean share minus the right ones'. The level allows for four."""


def kinds(scope: Scope) -> DoubtShares | None:
    if not all(ALONG in cell.columns for cell in scope.cells):
        return None
    cells = [cell.only(cell.scored) for cell in scope.cells]
    along = np.concatenate([cell.columns[ALONG] for cell in cells])
    last = np.array([np.concatenate([cell.columns[name] for cell in cells]) for name in SHARES])
    wrong, is_known = np.concatenate([cell.wrong for cell in cells]), ~np.isnan(along).all((1, 2))
    if min((wrong & is_known).sum(), (~wrong & is_known).sum()) < _FEWEST:
        return None
    questions = numbered(np.concatenate([cell.questions or cell.ids for cell in cells]))
    rows = np.vstack([along.transpose(2, 1, 0).reshape(-1, len(wrong)), last])
    right_rows, wrong_rows = np.where(wrong, np.nan, rows), np.where(wrong, rows, np.nan)
    both = np.vstack([right_rows, wrong_rows])
    of_right, of_wrong = np.split(mean_series(both, scope.resamples, scope.seed, questions), 2)
    places = [(kind, tenth) for kind in CATEGORIES for tenth in range(1, TENTHS + 1)]
    found: dict[tuple[str, str, int], Interval] = {}
    for verdict, means, values in (
        ("right", of_right, right_rows),
        ("wrong", of_wrong, wrong_rows),
    ):
        each = _intervals(means, (~np.isnan(values)).sum(1), LEVEL)
        found |= {(kind, verdict, tenth): next(each) for kind, tenth in places}
    gaps = (of_wrong - of_right)[len(places) :]
    each = _intervals(gaps, (~np.isnan(last)).sum(1), bonferroni_level(len(CATEGORIES)))
    return DoubtShares(found, dict(zip(CATEGORIES, each, strict=True)))


def _intervals(rows: Floats, counts: Ints, level: float) -> Iterator[Interval]:
    for row, n in zip(rows, counts.tolist(), strict=True):
        yield summarise(row, level, n)
