"""The numbers of a report, before any of them is put into words.

An `Analysis` computes each result on first use and caches it, so no time is spent on tables that
the user never looks at.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from lm_eval_uspace.analysis import columns, counting
from lm_eval_uspace.analysis.cell import ScoredCell, comparable_groups
from lm_eval_uspace.analysis.numbers.agreement import graded_by, rules_of
from lm_eval_uspace.analysis.numbers.cascade import Cascade, measure_cascades
from lm_eval_uspace.analysis.numbers.cascade_plan import plan_cascade
from lm_eval_uspace.analysis.numbers.comparisons import (
    ScoreComparison,
    compare_in_scopes,
    compare_ulens_with_length,
)
from lm_eval_uspace.analysis.numbers.controls import (
    ENTROPY,
    Control,
    control_names,
    make_controls,
)
from lm_eval_uspace.analysis.numbers.controls import entropy_control as make_entropy_control
from lm_eval_uspace.analysis.numbers.families import (
    ComparisonFamily,
    lens_family,
    main_family,
    resolve_name,
)
from lm_eval_uspace.analysis.numbers.fitted import check_chosen_scores, with_fitted_scores
from lm_eval_uspace.analysis.numbers.headline import ScoreRanking, rank_scores
from lm_eval_uspace.analysis.numbers.layout import make_layout
from lm_eval_uspace.analysis.numbers.model_names import find_two_models
from lm_eval_uspace.analysis.numbers.paired import ModelComparison, compare_models
from lm_eval_uspace.analysis.numbers.random_bases import among_random as measure_random_bases
from lm_eval_uspace.analysis.numbers.scopes import Scope, ScopeLayout
from lm_eval_uspace.analysis.options import ReportOptions
from lm_eval_uspace.analysis.read.inputs import read_inputs
from lm_eval_uspace.analysis.read.leaderboard import LeaderboardResult, read_leaderboard
from lm_eval_uspace.analysis.score_names import (
    FITTED_SCORES,
    fitted_names,
    score_names,
    unfitted_names,
)
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.analysis.stats.intervals import check_resampling
from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.parallel import in_parallel

T = TypeVar("T")
Selection = Callable[[list[ScoredCell]], list[ScoredCell]]
"""A function that returns a group of cells with some answers removed, included or regraded.

A group is one model's cells, either of the tasks in which it generated text or of those in which
it ranked options by likelihood. The function returns an empty list to leave the group out, for
example because it would change nothing.
"""


class Analysis:
    """Some answers, and the results that follow from them.

    The constructor reads the inputs and checks the options. It resamples nothing, and it computes
    the fitted scores only if `--show` names one of them.

    Args:
        inputs: Run folders, score tables, logs or DataFrames.
        options: The flags of `uspace report`.
    """

    def __init__(self, inputs: Sequence[Path | pd.DataFrame], options: ReportOptions) -> None:
        check_resampling(options.resamples)
        self.options = options
        self.leaderboard: list[LeaderboardResult] = []
        for path in dict.fromkeys(options.leaderboard):
            self.leaderboard += read_leaderboard(path)
        self.inputs = read_inputs(
            inputs, options, same_tasks=options.same_task, controls=options.control
        )
        table = self.inputs.table
        has_answers = any(cell.ids for cell in table.cells)
        if not has_answers:
            raise UspaceError(
                f"None of the {sum(cell.n_asked for cell in table.cells):,} items asked for has a "
                "readable trace yet. Let the lm_eval command run, or run it again."
            )
        features_of_combined = check_chosen_scores(table, table.cells, options.scores)
        self.fit_on = features_of_combined
        """The scores that `--scores` names as features of `combined`. None without that flag."""
        _check_compared_names(options.compare, table)
        self._compared_models = None
        if options.compare_models:
            flag = "--compare-models"
            self._compared_models = find_two_models(options.compare_models, table, flag)
        self.cascade_plan = plan_cascade(options.cascade, options.cost, table)
        self._control_names = control_names(options.control, table, self.inputs.columns)
        if options.control:
            # Build the controls now, so that an error in them is raised before any slow work.
            _ = self.controls
        self._by_task_cache: dict[object, Any] = {}
        self.show = self._checked_show(options.show) if options.show else None
        """The scores that `--show` names, in the table's spelling. None without that flag."""

    @cached_property
    def table(self) -> AnswerTable:
        """The answers, with the fitted scores."""
        return with_fitted_scores(self.inputs.table, self.fit_on)

    @property
    def cells(self) -> list[ScoredCell]:
        return self.table.cells

    @cached_property
    def layout(self) -> ScopeLayout:
        """All scopes of the report.

        `layout.tasks` has a scope for each model and task. `layout.main` has the *main scopes*:
        each model's mean over tasks, each task that is in no mean, and the means across models.
        """
        return make_layout(self.table, self.options.resamples, show=self.show)

    @cached_property
    def unfitted_layout(self) -> ScopeLayout:
        """The same scopes as `layout`, but without the fitted scores, which are slow to compute."""
        return make_layout(self.inputs.table, self.options.resamples)

    @cached_property
    def controls(self) -> dict[str, Control]:
        """The controls that `--control` names, by name.

        The control `difficulty` is added automatically if there are enough models to estimate it.
        For each model, a question's difficulty comes from the verdicts of the other models.
        """
        return make_controls(self._control_names, self.inputs.table, self.unfitted_layout)

    @cached_property
    def entropy_control(self) -> Control | None:
        """The control that measures A-cone within bins of similar thinking entropy.

        The control from `--control think_entropy` is reused if there is one. If not, a new control
        is built, or None is returned when the answers lack A-cone or the thinking entropy.
        """
        return self.controls.get(ENTROPY) or make_entropy_control(self.unfitted_layout)

    @cached_property
    def comparisons(self) -> list[ScoreComparison]:
        """The comparisons that `--compare` asks for, or the default ones, in each main scope."""
        if self.options.compare:
            family = _chosen_family(self.options.compare, score_names(self.cells))
            return compare_in_scopes(family, self.layout.main)
        # In some tasks the model ranks the options by likelihood, and generates no text. These
        # tasks have different scores, so their default comparisons are chosen separately.
        comparisons = []
        for ranks_options in (False, True):
            cells = [cell for cell in self.cells if cell.info.ranks_options == ranks_options]
            comparisons += compare_in_scopes(
                _default_family(cells), self._main_scopes(ranks_options)
            )
        return comparisons

    @cached_property
    def against_length(self) -> dict[Scope, ScoreComparison]:
        """The comparison of U-Lens with answer length, in each main scope that has U-Lens."""
        # Where `self.comparisons` already has this comparison, it is reused.
        return compare_ulens_with_length(self.layout.main, self.comparisons)

    @cached_property
    def lens_comparisons(self) -> list[ScoreComparison]:
        """The comparisons of U-Lens with thinking entropy, in each main scope of generated answers.

        U-Lens is A-cone times that entropy, so the difference shows what A-cone contributes.
        """
        family = lens_family(score_names(self.cells))
        return compare_in_scopes(family, self._main_scopes(ranks_options=False))

    @cached_property
    def among_random(self) -> dict[Scope, dict[str, Floats]]:
        """A-cone's metrics when its basis is replaced by random directions.

        `among_random[scope][metric]` has one value for each random basis.
        """
        return measure_random_bases(self.table, self.layout)

    @cached_property
    def rankings(self) -> dict[Scope, ScoreRanking | None]:
        """The ranking of the scores in each main scope, or None where no score can be ranked."""
        reusable_comparisons = [*self.comparisons, *self.against_length.values()]
        return rank_scores(self.layout.main, reusable_comparisons)

    @cached_property
    def subset_layouts(self) -> dict[str, ScopeLayout]:
        """A layout for each of three other choices of which answers to measure.

        - `like_for_like`: only the answers that have every available score, apart from the fitted
          ones. These scores are then all measured on the same answers.
        - `unforced`: only the answers in which the marker was not forced.
        - `with_truncated`: the scored answers, plus the failed ones that a built-in task graded.

        A group of cells (see `Selection`) is left out of a layout if the choice does not change it.
        """
        return {
            "like_for_like": self._lay_out(_with_every_score),
            "unforced": self._lay_out(_without_forced),
            "with_truncated": self._lay_out(_with_task_verdicts),
        }

    @cached_property
    def by_rule(self) -> dict[str, ScopeLayout]:
        """A layout for each grading rule, with the answers regraded by that rule.

        A group of cells is left out of a rule's layout if the rule would change no verdict in the
        group, or would leave no answer scored.
        """
        rules = rules_of(self.cells)
        return {rule: self._lay_out(partial(graded_by, rule, self.table)) for rule in rules}

    @cached_property
    def paired(self) -> ModelComparison | None:
        """The comparison of the two models that `--compare-models` names. None without the flag."""
        return compare_models(self._compared_models, self.layout) if self._compared_models else None

    @cached_property
    def cascades(self) -> list[Cascade]:
        """The cascade that `--cascade` names, on each task that both of its models have."""
        plan = self.cascade_plan
        return measure_cascades(plan, self.options.resamples) if plan else []

    def by_task(self, measure: Callable[[Scope], T | None]) -> dict[Scope, T]:
        """Return `measure(scope)` for each model and task, except where it is None or empty.

        The results are cached for each `measure`.
        """
        if measure not in self._by_task_cache:
            calls = {scope: partial(measure, scope) for scope in self.layout.tasks}
            results = in_parallel("Measuring", calls)
            self._by_task_cache[measure] = {
                scope: results[scope] for scope in calls if results[scope]
            }
        return dict(self._by_task_cache[measure])

    def lead(self, scope: Scope) -> ScoreComparison | None:
        """Return U-Lens's lead over length in a main scope, as a comparison of the two scores.

        If the scope has no U-Lens, its best-ranked score is used instead. The result is None if no
        score could be ranked, or if the best score was not compared with length.
        """
        if scope in self.against_length:
            return self.against_length[scope]
        ranking = self.rankings[scope]
        return ranking.against_length if ranking else None

    def _checked_show(self, typed_names: Sequence[str]) -> list[str]:
        """Check the names in `--show`, and return them in the table's spelling."""
        needs_fit = any(name.lower() in FITTED_SCORES for name in typed_names)
        # Reading `self.table` starts the slow fit, so avoid it unless a fitted score is named.
        table = self.table if needs_fit else self.inputs.table
        names = score_names(table.cells)
        chosen = [resolve_name(typed, names, "score", flag="--show") for typed in typed_names]
        return list(dict.fromkeys(chosen))

    def _main_scopes(self, ranks_options: bool) -> list[Scope]:
        # All cells of a scope have the same `ranks_options`, so checking the first is enough.
        return [s for s in self.layout.main if s.cells[0].info.ranks_options == ranks_options]

    def _lay_out(self, selection: Selection) -> ScopeLayout:
        """Apply a selection to each group of cells, and return the scopes of the new cells."""
        cells = [cell for group in comparable_groups(self.cells) for cell in selection(group)]
        return make_layout(self.table, self.options.resamples, cells, show=self.show)


def _chosen_family(compare: Sequence[str], known_scores: list[str]) -> ComparisonFamily:
    """Return the pairs of scores that `--compare` names. An unknown name raises an error."""
    return main_family(asked=compare, scores=known_scores, fitted=[])


def _default_family(cells: list[ScoredCell]) -> ComparisonFamily:
    """Return the pairs of scores that are compared if `--compare` is not given."""
    return main_family(asked=[], scores=score_names(cells), fitted=fitted_names(cells))


def _check_compared_names(compare: Sequence[str], table: AnswerTable) -> None:
    """Refuse a mistyped name in `--compare` before any slow work is done."""
    # Nothing is fitted yet, so the names of all fitted scores are allowed.
    known_names = list(dict.fromkeys([*score_names(table.cells), *FITTED_SCORES]))
    _chosen_family(compare, known_names)  # Called only to check the names.


def _with_every_score(cells: list[ScoredCell]) -> list[ScoredCell]:
    """Select the scored answers that have every available score, apart from the fitted ones."""
    # `scored_rows_with` marks the scored answers that have all of the named scores.
    available_scores = [
        name
        for name in unfitted_names(cells)
        if any(cell.scored_rows_with(name).any() for cell in cells)
    ]
    keeps_every_scored_answer = all(
        (cell.scored_rows_with(*available_scores) == cell.scored).all() for cell in cells
    )
    if keeps_every_scored_answer:
        return []
    return [cell.with_rows(cell.rows[cell.scored_rows_with(*available_scores)]) for cell in cells]


def _without_forced(cells: list[ScoredCell]) -> list[ScoredCell]:
    """Select the answers whose thinking was not ended by `think_budget`."""
    if not any(cell.forced.any() for cell in cells):
        return []
    return [cell.with_rows(cell.rows[~cell.forced]) for cell in cells]


def _with_task_verdicts(cells: list[ScoredCell]) -> list[ScoredCell]:
    """Treat a failed answer, such as a truncated one, as scored if a built-in task graded it."""
    if not any(cell.task_graded_failures.any() for cell in cells):
        return []
    selected = []
    for cell in cells:
        # The column `COUNTS_AS` holds each answer's class. Set it to `SCORED` for those answers.
        classes = cell.rows[columns.COUNTS_AS].mask(cell.task_graded_failures, counting.SCORED)
        selected.append(cell.with_rows(cell.rows.assign(**{columns.COUNTS_AS: classes})))
    return selected
