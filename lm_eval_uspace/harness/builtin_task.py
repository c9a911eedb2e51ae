"""Record one built-in lm-eval task during an evaluation, for the model argument `record=True`.

The task still builds its own prompts and grades its own answers. A `BuiltinTaskRecording` only
wraps those two steps:

1. After the task has built its requests, the recording redirects them to our model's method
   `record_builtin`. That method stores the traces, and hands the responses to the recording.
2. While the task grades the answers, the recording collects its metrics for each item.
   `store_verdicts` then saves these metrics as the answers' verdicts.

lm-eval calls an item a "document". Here an item's id is the index of its document, as text. A
"filter" is lm-eval's step that extracts a prediction from an answer. A task can have several, and
computes each of its metrics under each filter. A task with `repeats` asks for several answers to
each item. Its i-th "sample" consists of the i-th answer to every item, and has a cell of its own.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance
from lm_eval.api.task import Task

from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.task_results import task_predictions, task_verdicts
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.harness.builtin_item_set import identify_items
from lm_eval_uspace.harness.repeats import apply_filter
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

logger = logging.getLogger(__name__)

REQUEST_TYPE = "record_builtin"
"""The type that a recorded request gets. lm-eval calls the model's method of this name.

A standard request type would spoil the recording in two ways. With `--use_cache`, lm-eval would
answer from its cache without calling the model. With several processes, it would add duplicate
requests until every process has the same number.
"""
QUESTION_HASH_LENGTH = 24
"""How many hexadecimal digits of a multiple-choice question's hash are stored."""


class RecordedSample(NamedTuple):
    """One response to each item of a task, and the cell that stores them."""

    cell: Cell
    responses: dict[str, Any]
    """Maps an item's id to its response: the answer's text, or the options' log-likelihoods."""


class _Grade(NamedTuple):
    """The result of a task's grading of one answer."""

    verdicts: dict[str, bool | None]
    """Whether the answer is right, by "metric,filter". None if the value is neither 0 nor 1."""
    predictions: dict[str, str]
    """The text that each filter extracted from the answer."""


class BuiltinTaskRecording:
    """The state of one built-in task while it is being recorded.

    Args:
        task: The lm-eval task.
        check_settings: Takes the task's generation settings. Returns why the model cannot record
            answers under them, or None if it can.
    """

    item_set: ItemSet
    """What identifies the task's items. It is set when a recordable task builds its requests."""

    def __init__(self, task: Task, check_settings: Callable[[Json], str | None]) -> None:
        self.task = task
        self.check_settings = check_settings
        self.name: str = task.task_name
        self.generates_answers = task.OUTPUT_TYPE == "generate_until"
        """Whether the model writes answers. If not, it ranks the options of each item."""
        self.grading: str | None = (task.config.metadata or {}).get("grading")
        """The grading rule that the user chose in `--metadata`, or None for the default."""
        self.requests: dict[str, list[Instance]] = {}
        """The requests by item id. This stays empty if the task cannot be recorded."""
        self.request_build_options: Json = {}
        """The keywords with which lm-eval built the requests, such as `apply_chat_template`."""
        self.repeats: int = task.config.repeats
        """How many answers the task wants for each item."""
        self.samples: list[RecordedSample] = []
        """One sample for each repeat. The model's `record_builtin` sets this."""
        self._item_metrics: list[Json] = []
        """The metrics that the task's grading method `process_results` returned, call by call."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Wrap the task's methods that build requests and grade answers, in a `with` block."""
        task = self.task
        build_all_requests = task.build_all_requests
        process_results = task.process_results

        def build_and_redirect(**options: Any) -> None:
            self.request_build_options = options
            # A task that cannot be recorded builds its requests as usual. `_redirect_requests` then
            # logs the reason, and leaves the requests alone.
            if not self._problem_with_task():
                self.item_set = identify_items(task, options)
                # lm-eval's request cache could hold prompts that were built from other data, or
                # with another few-shot seed. Those prompts would not match `item_set`.
                options = {**options, "cache_requests": False}
            build_all_requests(**options)
            self._redirect_requests()

        def process_and_collect(doc: Json, results: list[object]) -> Json:
            metrics = process_results(doc, results)
            self._item_metrics.append(metrics)
            return dict(metrics)  # A copy, so that the caller cannot change what we collected.

        task.build_all_requests = build_and_redirect
        task.process_results = process_and_collect
        try:
            yield
        finally:
            # The wrappers are instance attributes, so deleting them restores the class's methods.
            del task.build_all_requests
            del task.process_results

    @property
    def first_request(self) -> Instance:
        """The first item's first request.

        If the task generates answers, all its requests have this one's generation settings.
        """
        requests_of_first_item = next(iter(self.requests.values()))
        return requests_of_first_item[0]

    @property
    def predicts_only(self) -> bool:
        """Whether `--predict_only` is on. lm-eval then replaces the metrics with "bypass"."""
        return "bypass" in self.task.aggregation()

    def metric_names(self) -> list[str]:
        """Return each pair of a metric and a filter, as in "exact_match,strict-match"."""
        names = []
        for task_filter in getattr(self.task, "_filters", ()):
            # `aggregation()` is a dict whose keys are the names of the task's metrics.
            names += [f"{metric},{task_filter.name}" for metric in self.task.aggregation()]
        return names

    def task_items(self) -> TaskItems:
        """Return the items of a task that generates answers, in the form that our sources take."""
        items = [self._make_item(item_id) for item_id in self.requests]
        return TaskItems(self.name, items, self.item_set, self.grading)

    def _make_item(self, item_id: str) -> Item:
        (request,) = self.requests[item_id]  # A generating task has one request for each item.
        gold = self.task.doc_to_target(request.doc)
        if self.task.config.doc_to_choice is not None and isinstance(gold, int):
            # The target is an option's index, and lm-eval grades against that option's text.
            gold = self.task.doc_to_choice(request.doc)[gold]
        return Item(
            id=item_id,
            # The kind selects an item's budget. lm-eval's tasks state no kind, so we use "short".
            kind="short",
            question=self._question(request),
            prompt=request.args[0],
            gold=str(gold),
        )

    def _question(self, request: Instance) -> str:
        """Return an item's question without the few-shot examples.

        The whole prompt is returned if `doc_to_text` does not give the complete question.
        """
        prompt: str = request.args[0]
        # lm-eval puts the task's `description` at the start of the prompt. If the description has
        # a placeholder such as "{{passage}}", it contains a part of the question.
        if "{{" in str(self.task.config.description):
            return prompt
        question = self.task.doc_to_text(request.doc)
        return question if isinstance(question, str) and question else prompt

    def describe_options(self, item_id: str) -> Json:
        """Return the fields that describe a multiple-choice item in its stored record.

        - `options`: the number of options that the model ranked.
        - `texts`: the options' texts.
        - `question`: a hash of the question and those texts.
        """
        requests = self.requests[item_id]
        # Count the requests, since a task's own code need not build them from `doc_to_choice`.
        # For `acc_mutual_info`, lm-eval sends each option twice: with and without the question.
        requests_per_option = 2 if "acc_mutual_info" in self.task.aggregation() else 1
        n_options = len(requests) // requests_per_option
        texts = [str(option) for option in self.task.doc_to_choice(requests[0].doc)]
        question_hash = digest([self._question(requests[0]), texts])[:QUESTION_HASH_LENGTH]
        return {"options": n_options, "texts": texts, "question": question_hash}

    def answers_in_request_order(self) -> list[str]:
        """Return all answers to the first item, then all answers to the second, and so on."""
        answers = []
        for item_id in self.requests:
            answers += [sample.responses[item_id] for sample in self.samples]
        return answers

    def store_verdicts(self) -> None:
        """Save the task's own verdicts and predictions in the cells, after the evaluation."""
        if self.predicts_only:
            return  # The task has graded nothing.
        if self.repeats == 1:
            self._store_collected_verdicts()
        else:
            self._store_verdicts_of_repeats()

    def _store_collected_verdicts(self) -> None:
        """Save the verdicts that the task gave during the evaluation."""
        # lm-eval does not tell `process_results` which filter and item a call is for. But it takes
        # one filter after the other, and under each it goes through the items in order.
        call_order = []
        # Every request has gone through the same filters, so the first one gives their names.
        for filter_name in self.task.instances[0].filtered_resps:
            call_order += [(filter_name, item_id) for item_id in self.requests]
        if len(call_order) != len(self._item_metrics):
            raise UspaceError(f"{self.name} grades its items in an unusual way. Drop record=True.")

        aggregations = self.task.aggregation()
        higher_is_better = self.task.higher_is_better()
        verdicts_by_item: dict[str, dict[str, bool | None]] = defaultdict(dict)
        for (filter_name, item_id), metrics in zip(call_order, self._item_metrics, strict=True):
            verdicts = task_verdicts(metrics, filter_name, aggregations, higher_is_better)
            verdicts_by_item[item_id].update(verdicts)

        (sample,) = self.samples  # Without repeats, there is just one sample.
        for item_id, verdicts in verdicts_by_item.items():
            response = sample.responses[item_id]
            predictions = self._predictions(item_id, response)
            sample.cell.save_task_verdicts(item_id, response, verdicts, predictions)

    def _predictions(self, item_id: str, response: object) -> dict[str, str]:
        """Return what each filter extracted from an item's answer, by the filter's name."""
        if not self.generates_answers:
            return {}
        (request,) = self.requests[item_id]
        metric_list = self.task.config.metric_list
        predictions: dict[str, str] = {}
        for filter_name, extracted in request.filtered_resps.items():
            predictions |= task_predictions(extracted, response, filter_name, metric_list)
        return predictions

    def _store_verdicts_of_repeats(self) -> None:
        """Have the task grade each answer separately, and save the verdicts.

        During the evaluation, the task graded an item's answers together, as in a majority vote.

        If grading fails for any answer, no verdict is saved at all. A failure can depend on the
        answer's text, so the answers that could be graded might not be representative.
        """
        try:
            grades_by_item = {item_id: self._grade_answers(item_id) for item_id in self.requests}
        except Exception as error:
            # A task's code can raise any error, which must not abort the finished evaluation.
            logger.warning("%s cannot grade one sample alone (%.200r).", self.name, error)
            return
        for item_id, grades in grades_by_item.items():
            for sample, grade in zip(self.samples, grades, strict=True):
                answer = sample.responses[item_id]
                sample.cell.save_task_verdicts(item_id, answer, grade.verdicts, grade.predictions)

    def _grade_answers(self, item_id: str) -> list[_Grade]:
        """Return the task's verdicts and predictions for each answer to one item."""
        (request,) = self.requests[item_id]
        aggregations = self.task.aggregation()
        higher_is_better = self.task.higher_is_better()
        metric_list = self.task.config.metric_list
        # Grading can be slow, for example if it runs code, so equal filter outputs are graded once.
        metrics_by_output: dict[str, Json] = {}
        grades = []
        for sample in self.samples:
            answer = sample.responses[item_id]
            grade = _Grade(verdicts={}, predictions={})
            for task_filter in self.task._filters:
                output = apply_filter(task_filter, [answer], request.doc)
                key = repr(output)
                if key not in metrics_by_output:
                    metrics_by_output[key] = self.task.process_results(request.doc, [output])
                metrics = metrics_by_output[key]
                name = task_filter.name
                grade.verdicts.update(task_verdicts(metrics, name, aggregations, higher_is_better))
                grade.predictions.update(task_predictions(output, answer, name, metric_list))
            grades.append(grade)
        return grades

    def _redirect_requests(self) -> None:
        """Send the task's requests to `record_builtin`, or log why they cannot be recorded."""
        # lm-eval's flag `--samples` selects documents by index, and is unrelated to repeats.
        # lm-eval renumbers the selected documents from 0, in the order of the data set. An item's
        # id must be the original index, so we undo the renumbering.
        selected_indexes = sorted(set(self.request_build_options.get("samples") or ()))
        requests_by_item = defaultdict(list)
        for request in self.task.instances:
            index = selected_indexes[request.doc_id] if selected_indexes else request.doc_id
            requests_by_item[str(index)].append(request)

        problem = self._problem_with_task()
        if not problem:
            problem = self._problem_with_requests(list(requests_by_item.values()))
        if problem:
            logger.warning(
                "%s is not recorded, and runs as with --model hf: %s.", self.name, problem
            )
            return

        self.requests = dict(requests_by_item)
        for request in self.task.instances:
            request.request_type = REQUEST_TYPE
            request.recording = self  # `record_builtin` finds the recording through this attribute.

    def _problem_with_task(self) -> str | None:
        """Return why a task with this config cannot be recorded, or None."""
        if getattr(self.task, "MULTIMODAL", False):
            return "it has images or sound"
        if self.task.OUTPUT_TYPE not in ("generate_until", "multiple_choice"):
            return f"it asks for {self.task.OUTPUT_TYPE}, which gives no answer or choice to score"
        if self.repeats != 1 and not self.generates_answers:
            return f"it has repeats: {self.repeats}, but ranking options draws no samples"
        return None

    def _problem_with_requests(self, requests_of_each_item: list[list[Instance]]) -> str | None:
        """Return why the requests that the task built cannot be recorded, or None."""
        request_types = {request.request_type for request in self.task.instances}
        has_several_per_item = any(len(requests) > 1 for requests in requests_of_each_item)
        if not self.generates_answers:
            if request_types == {"loglikelihood"} and has_several_per_item:
                return None
            return "it does not rank several options for each item"

        # Even a task with `repeats` builds just one request for each item, so it can be recorded.
        if request_types != {"generate_until"} or has_several_per_item:
            return "it does not make exactly one generation request for each item"
        # The `args` of such a request start with its prompt and its generation settings.
        first_gen_kwargs = self.task.instances[0].args[1]
        for request in self.task.instances:
            prompt, gen_kwargs = request.args[:2]
            if not isinstance(prompt, str) or not prompt or gen_kwargs != first_gen_kwargs:
                return "a prompt is empty or not text, or the items' generation settings differ"
        return self.check_settings(first_gen_kwargs)
