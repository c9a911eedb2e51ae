"""Grade each sample of a built-in task with `repeats` on its own.

Such a task asks for several answers to an item. Its *filters* reduce them to one prediction, as by
a majority vote, and its metrics grade only that. A score belongs to a single answer, so each answer
needs its own verdict. We get it by passing that answer alone through the same filters and metrics.

`builtin_task.py` does this with the running task. `uspace import` has only a log, so
`grade_logged_repeats` first rebuilds the task's grading from the configuration in its results file.
"""

import ast
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import lm_eval
from lm_eval.api.filter import FilterEnsemble
from lm_eval.api.metrics import exact_match_fn
from lm_eval.filters import build_filter_ensemble
from lm_eval.filters.selection import TakeKFilter

from lm_eval_uspace.data.logs import LoggedItem, LoggedTexts, SampleLog
from lm_eval_uspace.data.task_results import task_predictions
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

Metrics = Callable[[LoggedTexts, object], Json]
"""Computes a task's metrics by name, from a logged item and a filter's output for it."""
_DEFAULT_FILTERS: list[Json] = [{"name": "none", "filter": [{"function": "take_first"}]}]
"""The filters of a task that lists none."""
_EXACT_MATCH_OPTIONS = ("regexes_to_ignore", "ignore_case", "ignore_punctuation", "ignore_numbers")


def apply_filter(task_filter: FilterEnsemble, answers: Sequence[str], doc: Json) -> object:
    """Return what a filter makes of some answers to the item whose data set row is `doc`."""
    outputs = [list(answers)]  # A filter's steps take a list with an entry for each item.
    for make_step in task_filter.filters:
        step = make_step()
        # "Take the first k" fails on fewer than k answers, and has nothing to do for one.
        if len(answers) > 1 or not isinstance(step, TakeKFilter):
            outputs = list(step.apply(outputs, [doc]))
    return outputs[0]


def grade_logged_repeats(log: SampleLog) -> list[dict[str, LoggedItem]]:
    """Return the log's items once for each sample, with that sample's verdicts and predictions.

    A rebuilt grading is used only if it gives the log's own verdict on every item. If none does,
    the samples have no verdicts, and a warning says so.
    """
    for metrics in _possible_metrics(log.task_config):
        try:
            filters = _build_filters(log.task_config)
            items = log.items.values()
            if all(_gives_logged_verdicts(log, item, filters, metrics) for item in items):
                return _grade_samples(log, filters, metrics)
        except Exception as error:  # A task's filters and metrics can raise anything.
            logger.debug("The grading of %s could not be rebuilt: %r", log.task, error)

    logger.warning(
        "%s has one verdict for all %d samples of an item, and its results file does not show how "
        "to grade each one. They are imported ungraded. Label them, use the judge, or run the task "
        "with record=True.",
        log.path,
        log.repeats,
    )
    ungraded = {item_id: _without_grades(item) for item_id, item in log.items.items()}
    return [ungraded] * log.repeats


def _gives_logged_verdicts(
    log: SampleLog, item: LoggedItem, filters: list[FilterEnsemble], metrics: Metrics
) -> bool:
    """Return whether grading all of an item's answers together gives the verdicts in the log."""
    # `texts` has the item's `answers`, its `target` (the gold) and its data set row, `doc`.
    texts = item.read_texts()
    verdicts: dict[str, bool | None] = {}
    for task_filter in filters:
        output = apply_filter(task_filter, texts.answers, texts.doc)
        verdicts.update(log.verdicts_from_metrics(metrics(texts, output), task_filter.name))
    # The log may have more metrics than were rebuilt, so ours need only be a subset of its own.
    return bool(verdicts) and verdicts.items() <= item.verdicts.items()


def _grade_samples(
    log: SampleLog, filters: list[FilterEnsemble], metrics: Metrics
) -> list[dict[str, LoggedItem]]:
    """Grade every answer alone, and return the items by id for each sample."""
    metric_list = log.task_config.get("metric_list")
    samples: list[dict[str, LoggedItem]] = [{} for _ in range(log.repeats)]
    for item_id, item in log.items.items():
        texts = item.read_texts()
        # Any answers beyond `repeats` are dropped. They are duplicates, with which lm-eval evens
        # out the work of several processes.
        for sample, answer in zip(samples, texts.answers, strict=False):
            graded = _without_grades(item)
            for task_filter in filters:
                output = apply_filter(task_filter, [answer], texts.doc)
                graded.verdicts.update(
                    log.verdicts_from_metrics(metrics(texts, output), task_filter.name)
                )
                graded.predictions |= task_predictions(
                    output, answer, task_filter.name, metric_list
                )
            sample[item_id] = graded
    return samples


def _without_grades(item: LoggedItem) -> LoggedItem:
    return replace(item, verdicts={}, predictions={})


def _build_filters(task_config: Json) -> list[FilterEnsemble]:
    """Build a task's filters from their names and options, as lm-eval does."""
    filters = []
    for entry in task_config.get("filter_list") or _DEFAULT_FILTERS:
        steps: list[tuple[str, Json | None]] = []
        for step in entry["filter"]:
            options = {name: value for name, value in step.items() if name != "function"}
            steps.append((step["function"], options))
        filters.append(build_filter_ensemble(entry["name"], steps))
    return filters


def _possible_metrics(task_config: Json) -> Iterator[Metrics]:
    """Yield each way in which a task with this configuration may have computed its metrics."""
    source_code = task_config.get("process_results")
    # Without a function of its own, a task uses lm-eval's metrics. We rebuild only `exact_match`.
    if not source_code:
        for entry in task_config.get("metric_list") or ():
            if entry["metric"] == "exact_match":
                yield _exact_match(entry)
    elif not task_config.get("unsafe_code"):  # Never rebuild a grading that runs the model's code.
        yield from _installed_functions(source_code)


def _exact_match(metric_entry: Json) -> Metrics:
    """Return lm-eval's `exact_match` with the options in an entry of a task's `metric_list`."""
    options = {name: metric_entry[name] for name in _EXACT_MATCH_OPTIONS if name in metric_entry}

    def metrics(texts: LoggedTexts, output: object) -> Json:
        golds = _golds(texts.target)
        result = exact_match_fn(references=golds, predictions=[output] * len(golds), **options)
        return {"exact_match": result["exact_match"] > 0}  # Any one of the golds will do.

    return metrics


def _golds(target: str) -> list[str]:
    """Return the golds in a logged target. A log writes several as the text `['a', 'b']`."""
    if target.startswith(("['", '["')) and target.endswith("]"):
        return list(ast.literal_eval(target))
    return [target]


def _installed_functions(source_code: str) -> Iterator[Metrics]:
    """Yield each function among lm-eval's own tasks whose source code is this text.

    A results file holds the source code of the task's `process_results`. That text comes from a
    file, so it is never run. It only serves to find the function in the installed lm-eval.
    """
    # Take the function's name from a text that starts like "def process_results(".
    definition = re.match(r"def (\w+)\(", source_code)
    if not definition:
        return
    package = Path(lm_eval.__file__).parent
    for path in sorted(package.glob("tasks/**/*.py")):
        if source_code in path.read_text(encoding="utf-8"):
            module_path = path.relative_to(package.parent).with_suffix("")
            yield _task_function(".".join(module_path.parts), definition[1])


def _task_function(module_name: str, function_name: str) -> Metrics:
    """Return a task's `process_results` as `Metrics`. Its module is imported at the first call."""

    def metrics(texts: LoggedTexts, output: object) -> Json:
        process_results = getattr(import_module(module_name), function_name)
        return dict(process_results(texts.doc, [output]))

    return metrics
