"""Grade each answer separately in a built-in task that sets lm-eval's option `repeats`.

Such a task asks for several answers (*samples*) to each item. Its filters reduce the answers to one
prediction, for example by a majority vote, and its metrics grade only that prediction. But a score
belongs to a single answer, so each answer needs its own verdict. We get that verdict by passing the
answer alone through the same filters and metrics.

During an evaluation, `builtin_task.py` uses the task object's filters and metrics. `uspace import`
has only a log and lm-eval's results file, so `grade_logged_repeats` must first rebuild the filters
and metrics from the task's configuration in that file.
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
"""A function from a logged item and a filter's output to a dict such as {"exact_match": True}."""
_DEFAULT_FILTERS: list[Json] = [{"name": "none", "filter": [{"function": "take_first"}]}]
"""The filters of a task that lists none."""
_EXACT_MATCH_OPTIONS = ("regexes_to_ignore", "ignore_case", "ignore_punctuation", "ignore_numbers")


def apply_filter(task_filter: FilterEnsemble, answers: Sequence[str], doc: Json) -> object:
    """Apply a filter to one item's answers. `doc` is the item's row in the data set."""
    outputs = [list(answers)]  # A filter's steps take a list with an entry for each item.
    for make_step in task_filter.filters:
        step = make_step()
        if isinstance(step, TakeKFilter) and len(answers) <= 1:
            continue  # This step keeps the first k answers, and fails if it gets fewer than k.
        outputs = list(step.apply(outputs, [doc]))
    return outputs[0]


def grade_logged_repeats(log: SampleLog) -> list[dict[str, LoggedItem]]:
    """Grade each answer in a log separately.

    The task's configuration does not always identify the function that computed its metrics. So we
    try each possible function, and use the first that reproduces the logged verdicts of every item.
    If none does, the answers get no verdicts, and a warning says so.

    Returns:
        One dict for each sample. Dict i maps an item's id to that item with the verdicts and
        predictions of its i-th answer.
    """
    for metrics in _possible_metrics(log.task_config):
        try:
            filters = _build_filters(log.task_config)  # Inside `try`, since this can fail too.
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
    if not verdicts:  # An empty result would pass the test below, but proves nothing.
        return False
    # Test for a subset, because the log may have verdicts from metrics that we did not rebuild.
    return verdicts.items() <= item.verdicts.items()


def _grade_samples(
    log: SampleLog, filters: list[FilterEnsemble], metrics: Metrics
) -> list[dict[str, LoggedItem]]:
    """Grade every answer alone, and return the items by id for each sample."""
    metric_list = log.task_config.get("metric_list")
    items_by_sample: list[dict[str, LoggedItem]] = [{} for _ in range(log.repeats)]
    for item_id, item in log.items.items():
        texts = item.read_texts()
        # `zip` drops any answers beyond `repeats`. They come from duplicate requests, which lm-eval
        # adds so that all of its processes have the same number of requests.
        for graded_items, answer in zip(items_by_sample, texts.answers, strict=False):
            graded = _without_grades(item)
            for task_filter in filters:
                output = apply_filter(task_filter, [answer], texts.doc)
                metric_values = metrics(texts, output)
                graded.verdicts.update(log.verdicts_from_metrics(metric_values, task_filter.name))
                graded.predictions |= task_predictions(
                    output, answer, task_filter.name, metric_list
                )
            graded_items[item_id] = graded
    return items_by_sample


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
    """Yield each function that may have computed the metrics of a task with this configuration."""
    # `process_results` is a task's custom grading function. A task without one uses lm-eval's
    # standard metrics, of which we rebuild only `exact_match`.
    source_code = task_config.get("process_results")
    if not source_code:
        for entry in task_config.get("metric_list") or ():
            if entry["metric"] == "exact_match":
                yield _exact_match(entry)
    # A task with `unsafe_code` grades by executing code that the model wrote. We do not run such
    # code, so nothing is yielded for that task.
    elif not task_config.get("unsafe_code"):
        yield from _installed_functions(source_code)


def _exact_match(metric_entry: Json) -> Metrics:
    """Return lm-eval's `exact_match` with the options in an entry of a task's `metric_list`."""
    options = {name: metric_entry[name] for name in _EXACT_MATCH_OPTIONS if name in metric_entry}

    def metrics(texts: LoggedTexts, output: object) -> Json:
        golds = _golds(texts.target)
        result = exact_match_fn(references=golds, predictions=[output] * len(golds), **options)
        share_of_golds_matched = result["exact_match"]
        return {"exact_match": share_of_golds_matched > 0}  # Matching any one gold is enough.

    return metrics


def _golds(target: str) -> list[str]:
    """Return the golds in a logged target. A log writes several as the text `['a', 'b']`."""
    if target.startswith(("['", '["')) and target.endswith("]"):
        return list(ast.literal_eval(target))
    return [target]


def _installed_functions(source_code: str) -> Iterator[Metrics]:
    """Yield each function among lm-eval's own tasks whose source code is this text.

    A results file holds the source code of the task's `process_results`. The file is untrusted, so
    we never execute that text. We only use it to find the same function in the installed lm-eval.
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
    """Return a task's `process_results` as `Metrics`.

    The task's module is imported only when the function is called. A failed import is then caught
    by `grade_logged_repeats`, which goes on to the next possible function.
    """

    def metrics(texts: LoggedTexts, output: object) -> Json:
        process_results = getattr(import_module(module_name), function_name)
        return dict(process_results(texts.doc, [output]))

    return metrics
