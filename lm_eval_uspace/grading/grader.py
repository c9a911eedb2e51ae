"""The one lookup of an answer's verdict: a label, a judge's, a string rule's or a stock task's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.logs import TaskVerdicts
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.grading.judge import judge_all, open_judge
from lm_eval_uspace.grading.rules import DEFAULT_RULE, JUDGE, RULES, apply_rule
from lm_eval_uspace.grading.verdict import UNGRADED, Gold, Verdict
from lm_eval_uspace.store.cell import TASK_VERDICTS, Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.verdicts import LABELS, VerdictStore
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, library_version

FIRST_METRIC = "task"
"""In place of a rule's name: a stock task's first metric that is 0 or 1 on every item."""
HOW_TO_LABEL = (
    "To supply labels, fill the column `correct` of the report's answers.csv with 1 and 0, and run "
    "`uspace grade FOLDER --labels answers.csv`."
)
_STORED = ("prediction", "correct", "reason", "by")
NO_VERDICT = f"none of its metrics is 0 or 1 on every item. {HOW_TO_LABEL}"


def split_grading(asked: str | None) -> tuple[str | None, bool]:
    """From `--grading`: the rule that it names, if any, and whether labels count.

    They count unless a rule is named, and also after one, as in `judge+labels`.
    """
    if asked in (None, LABELS):
        return None, True
    rule = str(asked).removesuffix(f"+{LABELS}")
    return rule, rule != asked


def check_grading(asked: str | None, known: Iterable[str] = RULES) -> None:
    """`known` are the rules and the tasks' metrics that apply to anything here."""
    rule, names = split_grading(asked)[0], dict.fromkeys(known)
    if rule and rule not in names:
        choices = ", ".join(f'"{name}"' for name in (*names, LABELS))
        raise UspaceError(f"There is no grading rule {rule!r} here: choose from {choices}.")


def check_stored(
    asked: str | None, cells: Sequence[Cell], store: VerdictStore, others: Iterable[str] = ()
) -> None:
    """`--grading` must apply to something that is stored. `others` are metrics in no cell."""
    named = split_grading(asked)[0] or asked
    if named in (JUDGE, LABELS) and named not in store.rules:
        option = "--rule judge" if named == JUDGE else "--labels FILE"
        raise UspaceError(
            f"No verdict of {named} is stored. First run `uspace grade FOLDER {option}`."
        )
    if asked:
        names = [name for cell in cells for name in Grader([cell], store).rules]
        check_grading(asked, [*names, *others, JUDGE])


def open_cell(run: Run, task: TaskItems, seed: int) -> Cell:
    """A command's cell. It keeps the rule that it recorded, unless the task names one for it."""
    is_builtin, rule = task.item_set.is_builtin, split_grading(task.grading)[0]
    usual = FIRST_METRIC if is_builtin else DEFAULT_RULE
    cell = run.cell(task.name, seed, task.item_set, usual, task.chosen_by)
    if rule and (rule == JUDGE or (rule in RULES) != is_builtin):
        return replace(cell, grading=rule)
    return replace(cell, grading=stored.grading) if (stored := cell.stored()) else cell


class Grader:
    """Gives the verdicts on the answers to one task under one seed.

    Args:
        cells: The cell, or the cells of its parts.
        store: Where labels and the rules' verdicts are looked up.
        asked: `--grading`. Where it names no rule that applies, the recorded one does.
    """

    def __init__(
        self, cells: Sequence[Cell], store: VerdictStore, asked: str | None = None
    ) -> None:
        self.store = store
        named, self.labels_count = split_grading(asked)
        recorded = cells[0].grading
        self.metric: str | None = None
        """For a stock task, its own metric. The judge reads only the answers that it rejects."""
        self.rules = [name for name in RULES if name != JUDGE]
        """Those that apply here and need no model."""
        if cells[0].items.is_builtin:
            records = (one for cell in cells for one in cell.records(TASK_VERDICTS).values())
            self.rules = usable_names(one["verdicts"] for one in records)
            self.metric = choose_name(self.rules, named, recorded) or FIRST_METRIC
        wishes = [name for name in (named, recorded) if name in (*self.rules, JUDGE)]
        self.rule = next(iter(wishes), None) or self.metric or DEFAULT_RULE
        """What judges an answer that has no label."""

    def verdict(self, cell: Cell, trace: Trace, *, keep: bool = False) -> Verdict:
        """The verdict that counts. `keep` is as for `under`."""
        label = self.label(cell, trace) if self.labels_count else None
        return label or self.under(self.rule, cell, trace, keep=keep)

    def label(self, cell: Cell, trace: Trace) -> Verdict | None:
        """A person's verdict, if the answer has one."""
        record = None if trace.fault else self.store.find(LABELS, cell, trace)
        return _stored_verdict(record) if record else None

    def under(self, rule: str, cell: Cell, trace: Trace, *, keep: bool = False) -> Verdict:
        """One rule's verdict. With `keep` a new one is stored, and only then is the judge asked."""
        if known := self.known(rule, cell, trace, "" if keep else None):
            return known
        if keep:
            return self.grade(rule, cell, [trace])[0]
        if rule == JUDGE and trace.item.kind == "short":
            return Verdict.none(UNGRADED, "the judge has not seen it")
        return apply_rule(rule, trace.answer, self._gold(trace))

    def known(
        self, rule: str, cell: Cell, trace: Trace, judge: str | None = None
    ) -> Verdict | None:
        """The verdict, if it takes no grading.

        Args:
            judge: The judge whose verdict is wanted, or "" for any that is up to date. With None
                an outdated one counts too, since a report cannot ask for another.
        """
        if trace.fault:
            return Verdict.none(trace.fault)
        if self.metric:
            name = self.metric if rule == JUDGE else rule
            correct = cell.task_verdicts(trace.item_id, trace.answer).get(name)
            if rule != JUDGE or correct or not self._gold(trace).answers:
                return Verdict.of_task(correct, name)
        if not trace.item.golds:
            return Verdict.none(UNGRADED, "there is no gold")
        if not (record := self.store.find(rule, cell, trace)):
            return None
        is_current = record.get("version") == _version(rule) or (rule == JUDGE and judge is None)
        is_other_judge = judge and record.get("by") not in ("", judge)
        return _stored_verdict(record) if is_current and not is_other_judge else None

    def grade(
        self, rule: str, cell: Cell, traces: Sequence[Trace], judge: str | None = None
    ) -> list[Verdict]:
        """Grade finished answers that have a gold, and store the verdicts."""
        answers = [(trace.answer, self._gold(trace)) for trace in traces]
        if rule == JUDGE:
            verdicts = [
                replace(verdict, by=judge_name(trace.item, judge))
                for trace, verdict in zip(traces, judge_all(answers, judge), strict=True)
            ]
        else:
            verdicts = [apply_rule(rule, *answer) for answer in answers]
        for trace, verdict in zip(traces, verdicts, strict=True):
            if not verdict.problem:  # Otherwise it is tried again, and may finish elsewhere.
                self.save(rule, cell, trace, verdict)
        return verdicts

    def save(self, rule: str, cell: Cell, trace: Trace, verdict: Verdict) -> None:
        """A rule's verdict, or under `LABELS` a person's."""
        record = {name: getattr(verdict, name) for name in _STORED}
        version = {} if rule == LABELS else {"version": _version(rule)}
        self.store.save(rule, cell, trace, record | version)

    def _gold(self, trace: Trace) -> Gold:
        return Gold.of_builtin_task(trace.item) if self.metric else Gold.of(trace.item)


def judge_name(item: Item, judge: str | None) -> str:
    """The model that the judge rule uses for this item. Only short answers go to one."""
    return open_judge(judge).name if item.kind == "short" else ""


def usable_names(answers: Iterable[TaskVerdicts]) -> list[str]:
    """A task's metrics that are 0 or 1 on every answer that has them, in the task's own order."""
    usable: dict[str, bool] = {}
    for name, verdict in (pair for verdicts in answers for pair in verdicts.items()):
        usable[name] = usable.get(name, True) and verdict is not None
    return [name for name, is_usable in usable.items() if is_usable]


def choose_name(usable: Sequence[str], *wishes: str | None) -> str | None:
    """The first of `wishes` that is usable, or else the first that is."""
    return next((name for name in (*wishes, *usable) if name in usable), None)


def _stored_verdict(record: Json) -> Verdict:
    reason = record.get("reason", "")
    if record.get("folder") and record.get("by"):
        reason += f", as stored in {record['folder']}"
    return Verdict(record.get("prediction"), record["correct"], None, reason, record.get("by", ""))


def _version(rule: str) -> str:
    return f"{RULES[rule].version}, math-verify {library_version('math-verify')}"
