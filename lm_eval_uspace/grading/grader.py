"""Choose the grading rule for a cell, and find, compute and store the verdicts on its answers.

lm-eval's table, the report and the gate all get their verdicts from `Grader`, so that they agree.
The *grading option* is the value of `--grading`, or of `grading` in lm-eval's `--metadata`:

- Without the option, or with "labels", a label decides. An answer without a label is graded by the
  rule that the cell recorded when it ran.
- With a rule's name, such as "careful", that rule decides, and labels are ignored.
- With "careful+labels", a label decides, and `careful` grades the other answers.

In this module, a *metric* is one of a built-in task's lm-eval metrics, such as `exact_match`. A
metric is *usable* as a grading rule if all its values are 0 or 1. A stored verdict is *outdated* if
the rule's version has changed since the verdict was stored.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.task_results import TaskVerdicts
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.grading.judge import judge_all, open_judge
from lm_eval_uspace.grading.rules import DEFAULT_RULE, JUDGE, RULES, apply_rule
from lm_eval_uspace.grading.verdict import UNGRADED, Gold, Verdict
from lm_eval_uspace.store.cell import TASK_VERDICTS_KIND, Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.verdicts import LABELS, VerdictStore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, library_version

FIRST_METRIC_RULE = "task"
"""The default rule of a built-in task. It is a placeholder for the task's first usable metric."""
HOW_TO_LABEL = (
    "To supply labels, fill the column `correct` of the report's answers.csv with 1 and 0, and run "
    "`uspace grade FOLDER --labels answers.csv`."
)
NO_BINARY_METRIC_MESSAGE = f"none of its metrics is 0 or 1 on every item. {HOW_TO_LABEL}"
"""Why a built-in task has no AUROC. A caller puts words such as "TASK has no AUROC: " before it."""
_LABELS_SUFFIX = f"+{LABELS}"
_STORED_VERDICT_FIELDS = ("prediction", "correct", "reason", "by")
_NO_JUDGE_MODEL = ""
"""Takes the place of the judge model's name for an item that needs no such model."""


def split_grading(grading_option: str | None) -> tuple[str | None, bool]:
    """Split the grading option into a rule's name, and whether labels overrule that rule.

    Examples:
        None or "labels" gives (None, True), "judge" gives ("judge", False), and "judge+labels"
        gives ("judge", True).
    """
    if grading_option in (None, LABELS):
        return None, True
    # `str` is needed because a value from `--metadata` can be of any JSON type.
    rule = str(grading_option).removesuffix(_LABELS_SUFFIX)
    names_only_a_rule = grading_option == rule
    return rule, not names_only_a_rule


def check_grading(grading_option: str | None, allowed_rules: Iterable[str] = RULES) -> None:
    """Raise an error if the grading option names a rule that is not in `allowed_rules`.

    By default, the string rules and the judge are allowed.
    """
    named_rule, _ = split_grading(grading_option)
    distinct_rules = list(dict.fromkeys(allowed_rules))
    if named_rule and named_rule not in distinct_rules:
        choices = ", ".join(f'"{name}"' for name in (*distinct_rules, LABELS))
        raise UspaceError(f"There is no grading rule {named_rule!r} here: choose from {choices}.")


def check_grading_is_available(
    grading_option: str | None,
    cells: Sequence[Cell],
    store: VerdictStore,
    extra_metrics: Iterable[str] = (),
) -> None:
    """Raise an error if the grading option asks for verdicts that cannot be had.

    The judge's verdicts and labels are not made on demand, so `store` must already hold at least
    one. Any other rule must be able to grade one of the cells, or be among `extra_metrics`, such as
    the metrics in the files that lm-eval's `--log_samples` writes.
    """
    if not grading_option:
        return
    # The suffix asks for labels only where there are any, so "judge+labels" needs only the judge.
    required = grading_option.removesuffix(_LABELS_SUFFIX)
    if required in (JUDGE, LABELS) and required not in store.rules:
        option = "--rule judge" if required == JUDGE else "--labels FILE"
        raise UspaceError(
            f"No verdict of {required} is stored. First run `uspace grade FOLDER {option}`."
        )
    cell_rules = [rule for cell in cells for rule in _rules_except_judge([cell])]
    check_grading(grading_option, [*cell_rules, *extra_metrics, JUDGE])


def open_cell(run: Run, task: TaskItems, seed: int) -> Cell:
    """Return the cell for a task and a seed, with the rule that the running command grades by.

    The cell's `grading` is set to the first of these that exists:

    1. The rule that the task's grading option names, if the rule suits this type of task.
    2. The rule that an earlier command recorded for the cell.
    3. The default rule.
    """
    is_builtin_task = task.item_set.is_builtin
    default_rule = FIRST_METRIC_RULE if is_builtin_task else DEFAULT_RULE
    # `item_metadata` is the part of `--metadata` that chose the items, such as the file's path.
    cell = run.cell(task.name, seed, task.item_set, default_rule, metadata=task.item_metadata)

    named_rule, _ = split_grading(task.grading)
    if named_rule and _suits_task_type(named_rule, is_builtin_task=is_builtin_task):
        return replace(cell, grading=named_rule)
    cell_on_disk = cell.stored()
    if cell_on_disk:
        return replace(cell, grading=cell_on_disk.grading)
    return cell


def _suits_task_type(rule: str, *, is_builtin_task: bool) -> bool:
    """Return whether a rule is meant for this type of task.

    The judge suits any task, and the string rules suit our tasks. Any other name is assumed to be a
    metric, and so suits a built-in task.
    """
    if rule == JUDGE:
        return True
    if is_builtin_task:
        return rule not in _string_rules()
    return rule in _string_rules()


class Grader:
    """Gives the verdicts on the answers of one cell.

    `verdict` is the main method. It chooses between `label` and `verdict_by_rule`. To grade many
    answers at once, skip those whose verdict is `known`, and pass the others to `grade`. The
    argument `cell` of each method is the part that holds the trace.

    Args:
        parts: The cell as it is stored in each run folder. There is usually one part, but shards
            can be in separate folders. The first part supplies the recorded rule.
        store: Where labels and the rules' verdicts are looked up and stored.
        grading_option: If it names no rule that can grade the task, the recorded rule is used.

    Attributes:
        rule: The chosen grading rule.
        labels_overrule: Whether a label overrules the chosen rule.
        rules: The rules that can grade this task, apart from the judge. These are the string rules
            for our tasks, and the usable metrics for a built-in task.
        metric: The chosen metric of a built-in task, or None for our tasks. If no metric is usable,
            it is `FIRST_METRIC_RULE`, which finds no answer right or wrong.
    """

    def __init__(
        self, parts: Sequence[Cell], store: VerdictStore, grading_option: str | None = None
    ) -> None:
        self.store = store
        self.rules = _rules_except_judge(parts)
        self._is_builtin_task = parts[0].items.is_builtin
        named_rule, self.labels_overrule = split_grading(grading_option)
        recorded_rule = parts[0].grading

        self.metric: str | None = None
        default_rule = DEFAULT_RULE
        if self._is_builtin_task:
            self.metric = choose_metric(self.rules, named_rule, recorded_rule) or FIRST_METRIC_RULE
            default_rule = self.metric

        possible_rules = [*self.rules, JUDGE]
        if named_rule and named_rule in possible_rules:
            self.rule = named_rule
        elif recorded_rule in possible_rules:
            self.rule = recorded_rule
        else:  # For example, the recorded rule is the placeholder `FIRST_METRIC_RULE`.
            self.rule = default_rule

    def verdict(self, cell: Cell, trace: Trace, *, keep: bool = False) -> Verdict:
        """Return the answer's label if it has one and labels overrule, or else the rule's verdict.

        `keep` is passed on to `verdict_by_rule`.
        """
        if self.labels_overrule:
            label = self.label(cell, trace)
            if label is not None:
                return label
        return self.verdict_by_rule(self.rule, cell, trace, keep=keep)

    def label(self, cell: Cell, trace: Trace) -> Verdict | None:
        """Return a person's verdict on the answer, or None if there is none or it was withdrawn."""
        if trace.failure_status:  # The trace has no complete answer, as when it is truncated.
            return None
        record = self.store.find(LABELS, cell, trace)
        return _verdict_from_record(record) if record else None

    def verdict_by_rule(
        self, rule: str, cell: Cell, trace: Trace, *, keep: bool = False
    ) -> Verdict:
        """Return the verdict of one rule, whether or not the answer has a label.

        A stored verdict is reused if it is up to date. Otherwise, a string rule grades the answer,
        and `keep` says whether to store the new verdict.

        The default judge's model runs only with `keep=True`. With `keep=False`, the `judge` rule
        falls back on an outdated verdict. If there is none, an answer that needs the model is
        ungraded.
        """
        verdict = self._verdict_without_grading(rule, cell, trace)
        if verdict is not None:
            return verdict

        record = self.store.find(rule, cell, trace)
        if record and _is_up_to_date(record, rule):
            return _verdict_from_record(record)
        if keep:
            return self.grade(rule, cell, [trace])[0]

        if rule == JUDGE:
            if record:
                return _verdict_from_record(record)
            if _needs_judge_model(trace.item):
                return Verdict.none(UNGRADED, "the judge has not seen it")
            # For an item that needs no model, the `judge` rule only runs `careful`.
        return apply_rule(rule, trace.answer, self._gold(trace))

    def known(
        self, rule: str, cell: Cell, trace: Trace, judge_model: str | None = None
    ) -> Verdict | None:
        """Return a rule's verdict if it is already known, or None if the answer needs grading.

        This method never grades, and an outdated verdict does not count as known.

        `judge_model` is a name that `judge_name` returned. If it is given, the verdict of another
        judge model does not count as known either.
        """
        verdict = self._verdict_without_grading(rule, cell, trace)
        if verdict is not None:
            return verdict

        record = self.store.find(rule, cell, trace)
        if not record or not _is_up_to_date(record, rule):
            return None
        if rule == JUDGE and judge_model:
            is_by_another_model = record.get("by") not in (judge_model, _NO_JUDGE_MODEL)
            if is_by_another_model:
                return None
        return _verdict_from_record(record)

    def grade(
        self, rule: str, cell: Cell, traces: Sequence[Trace], judge_option: str | None = None
    ) -> list[Verdict]:
        """Grade answers by a string rule or the judge, store the verdicts and return them.

        Every answer must be complete and have a gold. `judge_option` is the value of `--judge`, or
        None for the default judge. A verdict with a `problem`, such as a timeout, is not stored,
        since another try may succeed.
        """
        answers_and_golds = [(trace.answer, self._gold(trace)) for trace in traces]
        if rule == JUDGE:
            judge_verdicts = judge_all(answers_and_golds, judge_option)
            verdicts = []
            for trace, verdict in zip(traces, judge_verdicts, strict=True):
                verdicts.append(replace(verdict, by=judge_name(trace.item, judge_option)))
        else:
            verdicts = [apply_rule(rule, answer, gold) for answer, gold in answers_and_golds]

        for trace, verdict in zip(traces, verdicts, strict=True):
            if not verdict.problem:
                self.save(rule, cell, trace, verdict)
        return verdicts

    def save(self, rule: str, cell: Cell, trace: Trace, verdict: Verdict) -> None:
        """Store the verdict of a string rule or the judge."""
        self.store.save(rule, cell, trace, _record_from_verdict(verdict, rule))

    def _verdict_without_grading(self, rule: str, cell: Cell, trace: Trace) -> Verdict | None:
        """Return the verdict if the answer failed, has no gold, or is decided by a task's metric.

        None means that a string rule or the judge has to decide.
        """
        if trace.failure_status:
            return Verdict.none(trace.failure_status)
        if self._is_builtin_task:
            return self._builtin_task_verdict(rule, cell, trace)
        if not self._has_gold(trace):
            return Verdict.none(UNGRADED, "there is no gold")
        return None

    def _builtin_task_verdict(self, rule: str, cell: Cell, trace: Trace) -> Verdict | None:
        """Return the verdict of a built-in task's metric, or None if the judge has to decide.

        `rule` is either the name of a metric or `JUDGE`.
        """
        # A metric is absent or None here if lm-eval has not given this answer a 0 or 1 for it.
        correct_by_metric = cell.task_verdicts(trace.item_id, trace.answer)
        if rule != JUDGE:
            return Verdict.from_task_metric(correct_by_metric.get(rule), rule)

        # The judge gives a second opinion on the answers that the chosen metric has not accepted.
        assert self.metric is not None
        correct = correct_by_metric.get(self.metric)
        if not correct and self._has_gold(trace):
            return None
        return Verdict.from_task_metric(correct, self.metric)

    def _has_gold(self, trace: Trace) -> bool:
        golds = self._gold(trace).answers if self._is_builtin_task else trace.item.golds
        return bool(golds)

    def _gold(self, trace: Trace) -> Gold:
        """Return the item's golds, together with all else that a rule needs for grading."""
        if self._is_builtin_task:
            return Gold.from_builtin_task(trace.item)
        return Gold.from_item(trace.item)


def judge_name(item: Item, judge_option: str | None) -> str:
    """Return the name of the model that the `judge` rule uses for an item, or "" for no model.

    `judge_option` is the value of `--judge`, or None for the default judge. No weights are loaded.
    """
    return open_judge(judge_option).name if _needs_judge_model(item) else _NO_JUDGE_MODEL


def _needs_judge_model(item: Item) -> bool:
    """Return whether the `judge` rule may ask a model. For other items, it only runs `careful`."""
    return item.kind == "short"


def usable_metrics(verdicts_by_answer: Iterable[TaskVerdicts]) -> list[str]:
    """Return the names of a built-in task's usable metrics, in the task's own order.

    Args:
        verdicts_by_answer: One dict for each answer, from a metric's name to True or False. The
            value is None if the metric was neither 0 nor 1, which makes the metric unusable.
    """
    is_usable: dict[str, bool] = {}
    for correct_by_metric in verdicts_by_answer:
        for name, correct in correct_by_metric.items():
            was_usable_so_far = is_usable.get(name, True)
            is_usable[name] = was_usable_so_far and correct is not None
    return [name for name in is_usable if is_usable[name]]


def choose_metric(usable: Sequence[str], *preferred: str | None) -> str | None:
    """Return the first preferred metric that is usable, else the first usable one, else None."""
    for name in preferred:
        if name in usable:
            return name
    return usable[0] if usable else None


def _rules_except_judge(parts: Sequence[Cell]) -> list[str]:
    """Return the usable metrics for a cell of a built-in task, or else the string rules."""
    if parts[0].items.is_builtin:
        return usable_metrics(_metric_verdicts(parts))
    return _string_rules()


def _string_rules() -> list[str]:
    return [name for name in RULES if name != JUDGE]


def _metric_verdicts(parts: Sequence[Cell]) -> Iterator[TaskVerdicts]:
    """Yield the verdicts that a built-in task's metrics gave to each answer of a cell."""
    for part in parts:
        for record in part.records(TASK_VERDICTS_KIND).values():
            yield record["verdicts"]


def _record_from_verdict(verdict: Verdict, rule: str) -> Json:
    """Turn the verdict of a string rule or the judge into a record for the `VerdictStore`."""
    record = {name: getattr(verdict, name) for name in _STORED_VERDICT_FIELDS}
    # If `prediction` and `correct` are both None, the status is either `no_answer` or `ungraded`.
    # The key "status" tells these apart. Without it, the record is read as `no_answer`.
    if verdict.status == UNGRADED:
        record["status"] = UNGRADED
    record["version"] = _rule_version(rule)
    return record


def _verdict_from_record(record: Json) -> Verdict:
    """Turn a record that `VerdictStore.find` returned into a verdict.

    If a label or a judge's verdict comes from another run, the reason names that run's folder. A
    string rule gives the same verdict in every run, so its origin is not worth naming.
    """
    reason = record.get("reason", "")
    other_run_folder = record.get("folder")  # `find` adds this key to another run's record.
    judge_model_or_label_file = record.get("by", "")  # "" for a string rule's verdict.
    if other_run_folder and judge_model_or_label_file:
        reason += f", as stored in {other_run_folder}"
    return Verdict(
        prediction=record.get("prediction"),
        correct=record["correct"],
        reason=reason,
        by=judge_model_or_label_file,
        status_if_ungraded=record.get("status", "no_answer"),
    )


def _is_up_to_date(record: Json, rule: str) -> bool:
    return record.get("version") == _rule_version(rule)


def _rule_version(rule: str) -> str:
    """Return the current version of a string rule or the judge."""
    # The rules compare maths answers with the library math-verify, so its version matters too.
    return f"{RULES[rule].version}, math-verify {library_version('math-verify')}"
