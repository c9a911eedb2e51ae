"""Decide which rule grades each task. Results under different rules cannot be compared.

All of our tasks share one rule. A built-in task is graded by one of its lm-eval metrics, such as
`exact_match`, and the same metric is used for every run and log of that task. A *log* is a file of
answers that lm-eval wrote with `--log_samples`.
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
    """The grading rules for one answer table, and the graders that apply them."""

    store: VerdictStore
    asked: str | None
    """The value of `--grading`, such as `careful` or `careful+labels`. None if it was not given."""
    our_rule: str
    """The rule for our own tasks."""
    explanation: str
    """A phrase such as "the careful rule, as --grading asks". Empty if no run has our tasks."""
    task_rules: dict[str, str]
    """The rule for each built-in task: the name of a metric, or `JUDGE`.

    A task is absent if its runs and logs have no rule in common.
    """

    def grader(self, parts: Sequence[Cell]) -> Grader:
        """Return the grader for one cell. It has several `parts` if it spans several folders."""
        if parts[0].items.is_builtin:
            # A `Grader` uses the rule in `part.grading`, unless `asked` names another. So the
            # chosen rule is passed in that field of a copy of each part.
            rule = self.task_rules.get(parts[0].task, parts[0].grading)
            return Grader([replace(part, grading=rule) for part in parts], self.store, self.asked)
        _, labels_overrule = split_grading(self.asked)  # False for a bare rule, like `careful`.
        asked = f"{self.our_rule}+{LABELS}" if labels_overrule else self.our_rule
        return Grader(parts, self.store, asked)

    def log_metric(self, log: SampleLog) -> str | None:
        """Return the metric that grades a log, or None if the log has no binary (0/1) metric."""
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
        cells, logs: The inputs of one answer table.
        store: The stored verdicts and labels.
        asked: The value of `--grading`. A rule that it names is used wherever it applies.
        gate_rules: The rules that graded the answers from which a gate was made, or empty if no
            gate is used. They take priority over the rules that the runs recorded.
        notes: If given, a sentence is appended to this list for each built-in task whose runs
            recorded different metrics.
    """
    named, _ = split_grading(asked)  # The rule's name, without any "+labels".
    # `cell.grading` is the rule that was recorded when the cell was run.
    recorded_rules = {cell.grading for cell in cells if not cell.items.is_builtin}
    # `RULES` are the rules for our tasks, so this drops the metrics of built-in tasks.
    our_gate_rules = [rule for rule in gate_rules if rule in RULES]
    if named in RULES:
        our_rule, why = str(named), "as --grading asks"
    elif our_gate_rules:
        our_rule, why = our_gate_rules[0], "as the gate was made"
    elif len(recorded_rules) == 1:
        our_rule, why = next(iter(recorded_rules)), "as the runs recorded"
    else:
        our_rule = DEFAULT_RULE
        why = "since the runs recorded different rules; --grading chooses"
    explanation = f"the {our_rule} rule, {why}" if recorded_rules else ""

    # Both dicts are keyed by built-in task. For each run or log, `usable` lists the binary metrics
    # that could grade it, and `preferred` has the rule that would grade it if it were read alone.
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

    # A task gets the rule that `--grading` or the gate requests, if all its runs and logs have that
    # rule. The next choices are the rule that they all prefer, and the first metric they share.
    task_rules = {}
    for task, metric_lists in usable.items():
        shared = [name for name in metric_lists[0] if all(name in each for each in metric_lists)]
        requested = [rule for rule in (named, *gate_rules) if rule in shared]
        # The judge can grade any task, but it is not a metric and so is never in `shared`.
        if JUDGE in gate_rules:
            requested.append(JUDGE)
        if requested:
            task_rules[task] = str(requested[0])
        elif len(preferred[task]) == 1:
            task_rules[task] = next(iter(preferred[task]))
        elif shared:
            task_rules[task] = shared[0]
            # With `--grading judge`, the metric alone does not decide, so the note is omitted.
            if notes is not None and named != JUDGE:
                notes.append(
                    f"The runs of {task} recorded different metrics. To be comparable, all are "
                    f"graded by {shared[0]} here. --grading chooses another."
                )
    return RuleChoice(store, asked, our_rule, explanation, task_rules)
