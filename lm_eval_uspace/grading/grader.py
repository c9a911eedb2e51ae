"""Look up the verdict of a stored answer, from a label, a judge, a string rule or a task's metric.

lm-eval's table, the report and the gate all get their verdicts from `Grader`, so that they agree.
By default a label comes first. An answer without a label is graded by the rule that `--grading`
names, or else by the rule that the cell recorded when it ran. Verdicts are kept in a `VerdictStore`
and reused. A stored verdict is *outdated* if another version of its rule made it.

In this module, a *metric* is one of a built-in task's lm-eval metrics, such as `exact_match`. Its
name can be used as a grading rule if its value is 0 or 1 on every item.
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
"""The default rule of a built-in task: a placeholder for its first metric that can grade."""
HOW_TO_LABEL = (
    "To supply labels, fill the column `correct` of the report's answers.csv with 1 and 0, and run "
    "`uspace grade FOLDER --labels answers.csv`."
)
NO_BINARY_METRIC_MESSAGE = f"none of its metrics is 0 or 1 on every item. {HOW_TO_LABEL}"
"""The end of the message for a built-in task whose answers cannot be graded."""
_STORED_FIELDS = ("prediction", "correct", "reason", "by")
"""The fields of a `Verdict` that are stored."""
_NO_MODEL = ""
"""The `by` field of a verdict that a rule reached without a judge's model."""


def split_grading(asked: str | None) -> tuple[str | None, bool]:
    """Split the value of `--grading` into a rule's name, and whether labels overrule that rule.

    Examples:
        None or "labels" gives (None, True), "judge" gives ("judge", False), and "judge+labels"
        gives ("judge", True).
    """
    if asked in (None, LABELS):
        return None, True
    rule = str(asked).removesuffix(f"+{LABELS}")
    labels_overrule = rule != asked
    return rule, labels_overrule


def check_grading(asked: str | None, allowed: Iterable[str] = RULES) -> None:
    """Raise an error if `--grading` names a rule that is not in `allowed`.

    Args:
        asked: The value of `--grading`.
        allowed: The names of rules, and of built-in tasks' metrics.
    """
    rule, _ = split_grading(asked)
    allowed_names = list(dict.fromkeys(allowed))  # Without repeats, in order.
    if rule and rule not in allowed_names:
        choices = ", ".join(f'"{name}"' for name in (*allowed_names, LABELS))
        raise UspaceError(f"There is no grading rule {rule!r} here: choose from {choices}.")


def check_grading_is_available(
    asked: str | None, cells: Sequence[Cell], store: VerdictStore, others: Iterable[str] = ()
) -> None:
    """Raise an error if `--grading` applies to none of the stored answers.

    Args:
        asked: The value of `--grading`.
        cells: The stored cells.
        store: The cells' stored verdicts. `--grading judge` needs at least one verdict of a judge
            here, and `--grading labels` needs at least one label.
        others: Further metrics that `--grading` may name, such as those of lm-eval's logs.
    """
    if not asked:
        return
    requested = asked.removesuffix(f"+{LABELS}")  # "judge+labels" works without any labels.
    if requested in (JUDGE, LABELS) and requested not in store.rules:
        option = "--rule judge" if requested == JUDGE else "--labels FILE"
        raise UspaceError(
            f"No verdict of {requested} is stored. First run `uspace grade FOLDER {option}`."
        )
    cell_rules = []  # `Grader.rules` omits the judge, which can grade any task.
    for cell in cells:
        cell_rules.extend(Grader([cell], store).rules)
    check_grading(asked, [*cell_rules, *others, JUDGE])


def open_cell(run: Run, task: TaskItems, seed: int) -> Cell:
    """Return the cell for a task and a seed, with the rule that the running command grades by.

    The cell's `grading` is set to the first of these that exists:

    1. The rule that the user named in lm-eval's `--metadata`, if it can grade this task.
    2. The rule that an earlier command recorded for the cell.
    3. The default rule.
    """
    is_builtin = task.item_set.is_builtin
    default_rule = FIRST_METRIC_RULE if is_builtin else DEFAULT_RULE
    # `item_metadata` is the part of `--metadata` that chose the items, such as the file's path.
    cell = run.cell(task.name, seed, task.item_set, default_rule, metadata=task.item_metadata)

    named_rule, _ = split_grading(task.grading)
    if named_rule and _applies(named_rule, is_builtin=is_builtin):
        return replace(cell, grading=named_rule)
    stored_cell = cell.stored()  # None unless an earlier command has saved this cell.
    if stored_cell:
        return replace(cell, grading=stored_cell.grading)
    return cell


def _applies(rule: str, *, is_builtin: bool) -> bool:
    """Return whether a rule can grade a task. `is_builtin` is False for one of our own tasks."""
    if rule == JUDGE:
        return True
    if is_builtin:
        # A name that is not one of our rules is assumed to be one of the task's metrics.
        return rule not in RULES
    return rule in RULES


class Grader:
    """Gives the verdicts on the answers to one task under one seed.

    Args:
        cells: A list with the one cell, or with its parts (such as shards) if the cell is spread
            over several run folders.
        store: Where labels and the rules' verdicts are looked up.
        asked: The value of `--grading`. If it names no rule that applies, the cell's recorded
            rule is used.

    Attributes:
        rules: The rules that can grade this task, apart from the judge. These are the string rules
            for our tasks, and the usable metrics for a built-in task.
        metric: The metric that grades a built-in task, or None for our tasks. Under the `judge`
            rule, the judge reads only the answers that this metric has not found correct.
        rule: The rule that grades an answer that has no label.
        labels_overrule: Whether a label overrules that rule.
    """

    def __init__(
        self, cells: Sequence[Cell], store: VerdictStore, asked: str | None = None
    ) -> None:
        self.store = store
        named_rule, self.labels_overrule = split_grading(asked)
        # All entries of `cells` are parts of the same cell, so it is enough to look at the first.
        recorded_rule = cells[0].grading
        self._is_builtin = cells[0].items.is_builtin

        self.metric: str | None
        if self._is_builtin:
            self.rules = usable_metrics(_stored_task_verdicts(cells))
            chosen_metric = choose_metric(self.rules, named_rule, recorded_rule)
            # If no metric is usable, keep the placeholder's name. No verdicts are stored under that
            # name, so it leaves every answer ungraded.
            self.metric = chosen_metric or FIRST_METRIC_RULE
        else:
            self.rules = [name for name in RULES if name != JUDGE]
            self.metric = None

        applicable_rules = [*self.rules, JUDGE]
        if named_rule and named_rule in applicable_rules:
            self.rule = named_rule
        elif recorded_rule in applicable_rules:
            self.rule = recorded_rule
        else:  # For example, a built-in task's cell recorded the placeholder `FIRST_METRIC_RULE`.
            self.rule = self.metric or DEFAULT_RULE

    def verdict(self, cell: Cell, trace: Trace, *, keep: bool = False) -> Verdict:
        """Return the answer's final verdict: its label, or else the verdict of `self.rule`.

        With `keep`, a newly computed verdict is stored, and the judge's model is run if needed.
        """
        if self.labels_overrule:
            label = self.label(cell, trace)
            if label:
                return label
        return self.verdict_by_rule(self.rule, cell, trace, keep=keep)

    def label(self, cell: Cell, trace: Trace) -> Verdict | None:
        """Return a person's verdict on the answer, or None if it has no label."""
        if trace.failure_status:  # A status such as `truncated`: there is no answer to label.
            return None
        record = self.store.find(LABELS, cell, trace)
        return _stored_verdict(record) if record else None

    def verdict_by_rule(
        self, rule: str, cell: Cell, trace: Trace, *, keep: bool = False
    ) -> Verdict:
        """Return the verdict of one rule, whether or not the answer has a label.

        Args:
            keep: Whether to store a verdict that had to be computed. The judge's model is asked
                only if this is True. If it is False, a judge's outdated verdict cannot be replaced,
                and so is used as it is.
        """
        direct_verdict = self._direct_verdict(rule, cell, trace)
        if direct_verdict:
            return direct_verdict

        record = self.store.find(rule, cell, trace)
        accepts_outdated = rule == JUDGE and not keep
        if record and (_is_up_to_date(record, rule) or accepts_outdated):
            return _stored_verdict(record)

        if keep:
            return self.grade(rule, cell, [trace])[0]
        # The `judge` rule grades the kinds "choice" and "math" without a model.
        needs_judge_model = rule == JUDGE and trace.item.kind == "short"
        if needs_judge_model:
            return Verdict.none(UNGRADED, "the judge has not seen it")
        return apply_rule(rule, trace.answer, self._gold(trace))

    def known(
        self, rule: str, cell: Cell, trace: Trace, judge: str | None = None
    ) -> Verdict | None:
        """Return a rule's verdict if it is already known, or None if the answer needs grading.

        Unlike `verdict_by_rule`, this method never runs a string rule or the judge, and never
        returns an outdated verdict.

        Args:
            judge: A model's name from `judge_name`. If it is given, a verdict that a different
                judge's model made does not count as known.
        """
        direct_verdict = self._direct_verdict(rule, cell, trace)
        if direct_verdict:
            return direct_verdict

        record = self.store.find(rule, cell, trace)
        if not record or not _is_up_to_date(record, rule):
            return None
        if rule == JUDGE and judge and record.get("by") not in (judge, _NO_MODEL):
            return None
        return _stored_verdict(record)

    def _direct_verdict(self, rule: str, cell: Cell, trace: Trace) -> Verdict | None:
        """Return the verdict if neither a string rule nor the judge is needed, or else None.

        Neither is needed if the answer failed, if a built-in task's metric decides, or if there is
        no gold.
        """
        if trace.failure_status:
            return Verdict.none(trace.failure_status)
        if self.metric:
            # This is a built-in task, so `rule` is either a metric's name or the judge. The judge
            # reads only the answers that have a gold and that `self.metric` has not found correct.
            metric = self.metric if rule == JUDGE else rule
            # `correct` is None if the task has not stored a 0 or 1 for this answer.
            correct = cell.task_verdicts(trace.item_id, trace.answer).get(metric)
            needs_judge = rule == JUDGE and not correct and bool(self._gold(trace).answers)
            return None if needs_judge else Verdict.from_task_metric(correct, metric)
        if not trace.item.golds:
            return Verdict.none(UNGRADED, "there is no gold")
        return None

    def grade(
        self, rule: str, cell: Cell, traces: Sequence[Trace], judge: str | None = None
    ) -> list[Verdict]:
        """Grade finished answers that have a gold, store the verdicts and return them.

        `judge` is the value of `--judge`, which chooses the model of the `judge` rule. None
        chooses the default model.
        """
        answers = [(trace.answer, self._gold(trace)) for trace in traces]
        if rule == JUDGE:
            verdicts = [
                replace(verdict, by=judge_name(trace.item, judge))
                for trace, verdict in zip(traces, judge_all(answers, judge), strict=True)
            ]
        else:
            verdicts = [apply_rule(rule, text, gold) for text, gold in answers]
        for trace, verdict in zip(traces, verdicts, strict=True):
            # `problem` is set if grading did not finish, as after a timeout. Such a verdict is not
            # stored, since another try may finish.
            if not verdict.problem:
                self.save(rule, cell, trace, verdict)
        return verdicts

    def save(self, rule: str, cell: Cell, trace: Trace, verdict: Verdict) -> None:
        """Store a rule's verdict, with the rule's version."""
        record = {name: getattr(verdict, name) for name in _STORED_FIELDS}
        if verdict.status == UNGRADED:
            # Without this key, a verdict that has no prediction would be read back as `no_answer`.
            record["status"] = UNGRADED
        record["version"] = _rule_version(rule)
        self.store.save(rule, cell, trace, record)

    def _gold(self, trace: Trace) -> Gold:
        if self._is_builtin:
            return Gold.from_builtin_task(trace.item)
        return Gold.from_item(trace.item)


def judge_name(item: Item, judge: str | None) -> str:
    """Return the name of the model that the `judge` rule uses for an item, or "" for no model.

    Only items of the kind "short" need a model. `judge` is the value of `--judge`, or None for the
    default model.
    """
    return open_judge(judge).name if item.kind == "short" else _NO_MODEL


def usable_metrics(answers: Iterable[TaskVerdicts]) -> list[str]:
    """Return the names of a built-in task's metrics that can grade, in the task's own order.

    A metric can grade if it is 0 or 1 on every answer that has it.

    Args:
        answers: One dict for each answer, from a metric's name to its verdict. The verdict is None
            if the metric's value was neither 0 nor 1.
    """
    is_usable: dict[str, bool] = {}
    for verdicts in answers:
        for name, verdict in verdicts.items():
            was_usable_so_far = is_usable.get(name, True)
            is_usable[name] = was_usable_so_far and verdict is not None
    return [name for name in is_usable if is_usable[name]]


def choose_metric(usable: Sequence[str], *preferred: str | None) -> str | None:
    """Return the first preferred metric that is usable, else the first usable one, else None."""
    for name in preferred:
        if name in usable:
            return name
    return usable[0] if usable else None


def _stored_task_verdicts(cells: Sequence[Cell]) -> Iterator[TaskVerdicts]:
    """Yield, for each answer in the cells, the verdicts of the built-in task's metrics."""
    for cell in cells:
        for record in cell.records(TASK_VERDICTS_KIND).values():
            yield record["verdicts"]


def _is_up_to_date(record: Json, rule: str) -> bool:
    """Return whether the current version of the rule made this stored verdict."""
    return record.get("version") == _rule_version(rule)


def _stored_verdict(record: Json) -> Verdict:
    """Turn a record of the `VerdictStore` back into a verdict."""
    reason = record.get("reason", "")
    is_from_another_run = bool(record.get("folder"))
    is_from_judge_or_label = bool(record.get("by"))  # `by` is a judge's model or a label's file.
    # A string rule gives the same verdict in every run, so its origin is not worth naming.
    if is_from_another_run and is_from_judge_or_label:
        reason += f", as stored in {record['folder']}"
    return Verdict(
        prediction=record.get("prediction"),
        correct=record["correct"],
        reason=reason,
        by=record.get("by", ""),
        # This field becomes the status only if `prediction` and `correct` are both None.
        status_if_ungraded=record.get("status", "no_answer"),
    )


def _rule_version(rule: str) -> str:
    """Return the version that is stored with a rule's verdicts, to tell when they are outdated."""
    # The rules compare maths answers with the library math-verify, so its version matters too.
    return f"{RULES[rule].version}, math-verify {library_version('math-verify')}"
