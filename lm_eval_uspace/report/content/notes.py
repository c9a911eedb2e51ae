"""What a reader must know before quoting a number."""

from collections.abc import Iterator

from lm_eval_uspace.analysis.numbers.analysis import Analysis
from lm_eval_uspace.analysis.numbers.fitted import feature_names, unused_sentences
from lm_eval_uspace.analysis.scored import (
    COMBINED,
    RunFacts,
    ScoredCell,
    how_to_complete,
    repeat_sentences,
    unfitted_names,
    why_unfair,
)
from lm_eval_uspace.analysis.stats.bins import LOW_USABLE_SHARE, collapse_of_bins
from lm_eval_uspace.analysis.stats.logistic import FEWEST_OF_EACH
from lm_eval_uspace.report.content.grading import grading_notes
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.scores.registry import absence_sentences
from lm_eval_uspace.utils.formatting import (
    counted,
    flattened,
    join_with_and,
    percent,
    shortened,
    untagged,
    utc_time,
)
from lm_eval_uspace.utils.grouping import group_by

Recorded = list[tuple[ScoredCell, RunFacts]]


def notes(analysis: Analysis) -> list[str]:
    """The weightiest come first, since the terminal has room for only a few."""
    recorded = [(cell, cell.facts) for cell in analysis.cells if cell.facts]
    found = [
        *(f"{cell.name}: {text}" for cell, facts in recorded for text in facts.leaks.sentences()),
        *_mixed_rules(recorded),
        *_progress(recorded),
        *_samples(analysis),
        *analysis.inputs.notes,
        *_fitted(analysis.cells, analysis.fit_on),
        *(
            f"{c.model}: {text}"
            for c, facts in recorded
            for text in absence_sentences({title(name): why for name, why in facts.absent.items()})
        ),
        *_settings(recorded),
        *_item_sets(recorded),
        *_averages(analysis),
        *_seeds(analysis.cells),
        *_coverage(analysis),
        *_added(recorded),
        *grading_notes(analysis),
    ]
    return list(dict.fromkeys(found))


def _mixed_rules(recorded: Recorded) -> Iterator[str]:
    ours = [facts for _, facts in recorded if not facts.cell.items.is_builtin]
    if len(rules := sorted({facts.cell.grading for facts in ours})) > 1:
        yield (
            f"The runs recorded different rules, {join_with_and(rules)}. To be comparable, "
            "all are graded "
            f"by {ours[0].base_rule} here. --grading chooses another."
        )


def _progress(recorded: Recorded) -> Iterator[str]:
    for cell, facts in recorded:
        if cell.pending:
            yield (
                f"{cell.name} is unfinished: {len(cell.ids):,} of {cell.n_asked:,} items "
                f"({percent(len(cell.ids) / cell.n_asked)}%) count. They are the longest beginning "
                "of its shuffled order in which all have ended, since short answers end first. Run "
                "the same command again to finish it."
            )
        if cell.of_other_shards:
            yield (
                f"{cell.name} is only a part: its shards hold {cell.n_asked:,} of "
                f"{cell.n_asked + cell.of_other_shards:,} items. Run the other shards, and report "
                "on all their folders together."
            )
        if facts.retokenised:
            yield (
                f"{cell.name}: {counted(facts.retokenised, 'answer')} came as text and had to be "
                "tokenised again. The model may have written other tokens, so their scores are "
                "close to the true ones but not the same."
            )
        if facts.unlisted:
            yield (
                f"{cell.name}: the server counted {counted(sum(facts.unlisted), 'token')} in "
                f"{counted(len(facts.unlisted), 'answer')} but left them unlisted, as it "
                "can with a "
                "stop token or part of a character. They count in length; the other scores come "
                "from the listed tokens, which spell the whole text."
            )
        for why, n in facts.problems.items():
            yield f"{cell.name}: {n:,} of the replies are kept but count as missing, since {why}."
        for path in cell.damaged:
            yield f"{path} is damaged and left out. The same lm_eval command generates it again."


def _settings(recorded: Recorded) -> Iterator[str]:
    runs = {facts.run.settings.fingerprint: facts.run for _, facts in recorded}
    for run in runs.values():
        generation = run.settings.generation
        if run.settings.source == "api" and generation:
            is_neutral = generation.request_fields is not None
            if theirs := generation.servers_own if is_neutral else ["penalties", "cut-offs"]:
                yield f"{run.model} was decoded with the server's own {join_with_and(theirs)}."
    for model, own in group_by(runs.values(), lambda run: run.model).items():
        if len(own) > 1:
            settings = [flattened(run.settings.to_json()) for run in own]
            values = {k: [s.get(k, "unset") for s in settings] for one in settings for k in one}
            differing = [
                f"{key} ({', '.join(shortened(text, 40) for text in texts)})"
                for key, texts in values.items()
                if len(set(texts)) > 1
            ]
            yield (
                f"{model} was run under {len(own)} settings, which are kept apart "
                f"(fingerprints {', '.join(run.fingerprint for run in own)}). "
                f"They differ in {join_with_and(differing)}."
            )


def _item_sets(recorded: Recorded) -> Iterator[str]:
    for task, labels in group_by(sorted({cell.task for cell, _ in recorded}), untagged).items():
        if len(labels) > 1:
            dated = {
                cell.task: facts for cell, facts in sorted(recorded, key=lambda one: one[1].date)
            }
            each = "; ".join(
                f"{label} from {dated[label].cell.items.source}, last run "
                f"{utc_time(dated[label].date)}"
                for label in sorted(labels, key=lambda label: dated[label].date, reverse=True)
            )
            yield f"{task} has {len(labels)} sets of items, kept apart. The latest first: {each}."
    sets = {cell.task: facts.cell.items for cell, facts in recorded}
    if others := [task for task, one in sets.items() if not (one.is_paper or one.is_builtin)]:
        yield (
            f"{join_with_and(others)} {'are' if others[1:] else 'is'} not the paper's set "
            "of items, so "
            "the figures cannot be set against the paper's."
        )
    for task, items in sets.items():
        if items.left_out:
            yield f"{task} lacks {counted(items.left_out, 'row')} with no question or gold."
    limited = [
        (c, f) for c, f in recorded if c.n_asked < f.cell.items.size and not c.of_other_shards
    ]
    for (model, task, asked), own in group_by(limited, _limit).items():
        seeds = join_with_and(cell.seed for cell, _ in own)
        yield (
            f"{model}, {task} was asked for only {asked:,} of its {own[0][1].cell.items.size:,} "
            f"items (seed {seeds})."
        )


def _limit(pair: tuple[ScoredCell, RunFacts]) -> tuple[str, str, int]:
    return pair[0].model, pair[0].task, pair[0].n_asked


def _averages(analysis: Analysis) -> Iterator[str]:
    layout = analysis.layout
    for scope in layout.every:
        if scope.apart:
            yield f"{scope.name} is set apart from the averages: {scope.apart}."
        yield from (f"{scope.name}: {remark}" for remark in scope.remarks)
        tasks = group_by(scope.cells, lambda cell: cell.task)
        uneven = [task for task, own in tasks.items() if _uneven(own)]
        if uneven and scope in (*layout.tasks, layout.overall):
            yield (
                f"{scope.name}: the runs of {join_with_and(uneven)} do not all hold the same items."
            )
    if len(layout.means) > 1 and not layout.overall:
        yield "There is no mean across models, since they share no usable task."
    averaged = {scope.model for scope in layout.means}
    if layout.overall and (others := sorted({c.model for c in analysis.cells} - averaged)):
        yield (
            f"The mean across models leaves out {join_with_and(others)}, for want of a usable task."
        )
    collapsed = group_by(
        analysis.cells, lambda c: collapse_of_bins(c.wrong[c.scored], c.length[c.scored])
    )
    for collapse, own in collapsed.items():
        if collapse:
            yield f"{shortened('; '.join(cell.name for cell in own))}: {collapse}."
    for scope in layout.tasks:
        shares = [cell.usable_share for cell in scope.cells]
        if low := [share for share in shares if 0 < share < LOW_USABLE_SHARE]:
            where = f", in {len(low)} of its seeds" if shares[1:] else ""
            yield (
                f"{scope.name}{where}: length-controlled AUROC rests on only {percent(min(low))}% "
                f"of the scored items{' at worst' * bool(low[1:])}. The other bins are too small, "
                "or all right or all wrong."
            )


def _uneven(cells: list[ScoredCell]) -> bool:
    return len({frozenset(cell.ids) for cell in cells if cell.has_ids}) > 1


def _samples(analysis: Analysis) -> Iterator[str]:
    for scope in analysis.layout.tasks:
        yield from (f"{scope.name}: {sentence}" for sentence in repeat_sentences(scope.cells))
    for cell in [cell for cell in analysis.cells if cell.missing]:
        yield f"{cell.name}: {why_unfair([cell])}. {how_to_complete([cell])}"


def _seeds(cells: list[ScoredCell]) -> Iterator[str]:
    for model, own in group_by(cells, lambda cell: cell.model).items():
        if len({cell.seed for cell in own if cell.facts and cell.facts.greedy}) > 1:
            yield (
                f"{model} is greedy (temperature 0), so its seeds are not independent repeats, "
                "and their s.d. says nothing about sampling."
            )
    for task, own in group_by(cells, lambda cell: cell.task).items():
        if len(own) > 1 and not all(cell.has_ids for cell in own):
            yield (
                f"{task} has rows without an id, so it is not known which questions its seeds and "
                "models share. Their averages get the widest interval that they could have: add an "
                "id column to narrow it."
            )


def _coverage(analysis: Analysis) -> Iterator[str]:
    for model, own in group_by(analysis.cells, lambda cell: cell.model).items():
        total = sum(cell.n_scored for cell in own)
        covered = {n: sum(int(cell.covers(n).sum()) for cell in own) for n in unfitted_names(own)}
        for n, names in group_by(covered, covered.__getitem__).items():
            if n < total:
                yield (
                    f"{model}: only {n:,} of the {total:,} scored items have "
                    f"{join_with_and(map(title, names))}. "
                    "Figures on different items cannot be ranked: see the paired comparisons and "
                    "the like-for-like table."
                )
    for model in analysis.subsets["unforced"].unscored_models:
        yield f"{model} has no figures without forced answers, since every scored one was forced."
    for model in analysis.subsets["like_for_like"].unscored_models:
        yield f"{model} has no like-for-like table, since no item has every score."


def _added(recorded: Recorded) -> Iterator[str]:
    uses = [(cell, facts, added) for cell, facts in recorded for added in facts.added]
    for method, own in group_by(uses, lambda use: use[2].method).items():
        if len(variants := {added.artifact_kind for _, _, added in own}) > 1:
            yield (
                f"{method} was added under {len(variants)} different settings, and averages mix "
                "them. The table of added scores lists each."
            )
    for cell, facts, added in uses:
        if added.settings.get("grading", facts.rule) not in (facts.rule, facts.base_rule):
            yield (
                f"{cell.model}, {cell.task}: {added.method} was fitted on labels from the "
                f"{added.settings['grading']} rule, but is judged here by the {facts.rule} rule."
            )


def _fitted(cells: list[ScoredCell], chosen: list[str] | None) -> Iterator[str]:
    by_task = group_by([cell for cell in cells if cell.n_scored], lambda c: f"{c.model}, {c.task}")
    lacking = [
        n
        for n, own in by_task.items()
        if feature_names(own, chosen) and COMBINED not in own[0].scores
    ]
    for name, own in by_task.items():
        if COMBINED in own[0].fitted:
            yield from (
                f"{name}, {title(COMBINED)}: {sentence}"
                for sentence in unused_sentences(own, chosen)
            )
    if lacking:
        yield (
            f"Nothing was fitted for {shortened('; '.join(lacking))}. Each of the five fits "
            f"of Combined needs {FEWEST_OF_EACH} right and {FEWEST_OF_EACH} wrong answers that "
            "have every score."
        )
