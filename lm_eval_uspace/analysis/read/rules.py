"""Decide which rule grades each task. Results under different rules cannot be compared.

All of our own tasks get one rule. A built-in task gets one of its own metrics, which is the same
for every run and log of that task.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lm_eval_uspace.data.logs import SampleLog
from lm_eval_uspace.grading.grader import Grader, choose_metric, split_grading, usable_metrics
from lm_eval_uspace.grading.rules import DEFAULT_RULE, JUDGE, RULES
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.verdicts import LABELS, VerdictStore


@dataclass(frozen=True)
class RuleChoice:
    """The rules of one table, and the graders that apply them."""

    store: VerdictStore
    asked: str | None
    """The value of `--grading`, such as `careful` or `careful+labels`. None if it was not given."""
    our_rule: str
    """The rule for our own tasks."""
    explanation: str
    """That rule and why it was chosen, as a phrase. Empty if no run has one of our tasks."""
    task_rules: dict[str, str]
    """The metric, or the judge, for each built-in task whose runs and logs have one in common."""

    def grader(self, parts: Sequence[Cell]) -> Grader:
        """Return the grader for a stored cell, or for the parts of one."""
        if parts[0].items.is_builtin:
            # A grader goes by the rule that its cell recorded, unless `asked` names one.
            rule = self.task_rules.get(parts[0].task, parts[0].grading)
            return Grader([replace(part, grading=rule) for part in parts], self.store, self.asked)
        _, labels_overrule = split_grading(self.asked)  # Whether stored labels overrule the rule.
        asked = f"{self.our_rule}+{LABELS}" if labels_overrule else self.our_rule
        return Grader(parts, self.store, asked)

    def log_metric(self, log: SampleLog) -> str | None:
        """Return the metric that grades a log, or None if none of its metrics is 0 or 1."""
        named, _ = split_grading(self.asked)
        return choose_metric(usable_metrics(log.metrics), named, self.task_rules.get(log.task))


def choose_rules(
    cells: Sequence[Cell],
    logs: Sequence[SampleLog],
    store: VerdictStore,
    asked: str | None,
    gate_rules: Sequence[str] = (),
    notes: list[str] | None = None,
) -> RuleChoice:
    """Choose the rules for some stored cells and logs.

    Args:
        cells, logs: All that goes into one table.
        store: The stored verdicts and labels.
        asked: The value of `--grading`. Where it names a rule that applies, that rule decides.
        gate_rules: The rules that a gate was made under. They come before the recorded ones.
        notes: Gets a sentence for each built-in task whose runs recorded different metrics.
    """
    named, _ = split_grading(asked)  # The rule's name, without any "+labels".
    # `cell.grading` is the rule that was recorded when the cell was run.
    recorded_rules = {cell.grading for cell in cells if not cell.items.is_builtin}
    of_gate = [rule for rule in gate_rules if rule in RULES]
    if named in RULES:
        our_rule, why = str(named), "as --grading asks"
    elif of_gate:
        our_rule, why = of_gate[0], "as the gate was made"
    elif len(recorded_rules) == 1:
        our_rule, why = next(iter(recorded_rules)), "as the runs recorded"
    else:
        our_rule = DEFAULT_RULE
        why = "since the runs recorded different rules; --grading chooses"
    explanation = f"the {our_rule} rule, {why}" if recorded_rules else ""

    # For each built-in task, each run's or log's usable metrics, and the rule that it would use.
    usable: dict[str, list[list[str]]] = defaultdict(list)
    preferred: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        if not cell.items.is_builtin:
            continue
        grader = Grader([cell], store)
        # `grader.rules` lists the metrics that can grade this cell, and `grader.rule` is the one in
        # use.
        if grader.rules:
            usable[cell.task].append(grader.rules)
            preferred[cell.task].add(grader.rule)
    for log in logs:
        metrics = usable_metrics(log.metrics)
        if metrics:
            usable[log.task].append(metrics)
            preferred[log.task].add(metrics[0])

    # A task gets the rule that `--grading` or the gate wishes for, if all its runs and logs have
    # it. Else it gets the one that they all prefer, or else the first metric that they share.
    task_rules = {}
    for task, metric_lists in usable.items():
        shared = [name for name in metric_lists[0] if all(name in each for each in metric_lists)]
        wishes = [rule for rule in (named, *gate_rules) if rule in shared]
        # The judge is no metric of a task, so it is not among the `shared` ones.
        if JUDGE in gate_rules:
            wishes.append(JUDGE)
        if wishes:
            task_rules[task] = str(wishes[0])
        elif len(preferred[task]) == 1:
            task_rules[task] = next(iter(preferred[task]))
        elif shared:
            task_rules[task] = shared[0]
            if notes is not None and named != JUDGE:
                notes.append(
                    f"The runs of {task} recorded different metrics. To be comparable, all are "
                    f"graded by {shared[0]} here. --grading chooses another."
                )
    return RuleChoice(store, asked, our_rule, explanation, task_rules)
