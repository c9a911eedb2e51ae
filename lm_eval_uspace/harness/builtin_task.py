"""One stock task while it is being recorded. The task itself keeps doing all its own work."""

import hashlib
import inspect
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import Task

from lm_eval_uspace.data.draw import ids_sha256
from lm_eval_uspace.data.item import BUILTIN_TASK, Item, ItemSet
from lm_eval_uspace.data.logs import as_prediction, task_verdicts
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

logger = logging.getLogger(__name__)

REQUEST_TYPE = "record_stock"
# They decide the run folder, or nothing at all, and so not which items these are.
NOT_OF_ITEMS = ("generation_kwargs", "metadata", "task_alias", "dataset_kwargs")


class BuiltinTaskRecording:
    """Listens to a task, and takes over its requests. An item's id is its document's index."""

    item_set: ItemSet
    cell: Cell

    def __init__(self, task: Task, why_not_followed: Callable[[Json], str | None]) -> None:
        self.task = task
        self.why_not_followed = why_not_followed
        """From generation settings, why the model could not record them, if so."""
        self.name: str = task.task_name
        self.generates = task.OUTPUT_TYPE == "generate_until"
        self.grading: str | None = (task.config.metadata or {}).get("grading")
        self.requests: dict[str, list[Instance]] = {}
        """By item id. Empty unless the task is recorded."""
        self.options: Json = {}
        """What lm-eval built the requests with."""
        self.responses: dict[str, object] = {}
        """By item id, what the task's verdicts belong to."""
        self._metrics: list[Json] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        task = self.task
        build, process = task.build_all_requests, task.process_results

        def build_and_take(**options: Any) -> None:
            self.options = options
            if not self._why_not_this_task():
                self.item_set = self._item_set()
                # Cached requests would bring back the prompts of other data or another seed.
                options = {**options, "cache_requests": False}
            build(**options)
            self._take_requests()

        def process_and_note(doc: Json, results: list[object]) -> Json:
            self._metrics.append(metrics := process(doc, results))
            return dict(metrics)

        vars(task).update(build_all_requests=build_and_take, process_results=process_and_note)
        try:
            yield
        finally:
            del vars(task)["build_all_requests"], vars(task)["process_results"]

    def planned_names(self) -> list[str]:
        """Its verdicts' names, as far as they are known before it has run."""
        filters = [one.name for one in getattr(self.task, "_filters", ())]
        return [f"{metric},{name}" for name in filters for metric in self.task.aggregation()]

    def task_items(self) -> TaskItems:
        return TaskItems(self.name, [*map(self._item, self.requests)], self.item_set, self.grading)

    def _item(self, item_id: str) -> Item:
        (request,) = self.requests[item_id]
        gold = self.task.doc_to_target(request.doc)
        if self.task.config.doc_to_choice is not None and isinstance(gold, int):
            gold = self.task.doc_to_choice(request.doc)[gold]  # As lm-eval grades it.
        return Item(item_id, "short", self._question(request), request.args[0], str(gold))

    def _question(self, request: Instance) -> str:
        """The prompt without its examples, where the task shows which part that is."""
        # A description that is a template holds a part of the question, such as its passage.
        is_whole = "{{" not in str(self.task.config.description)
        question = self.task.doc_to_text(request.doc) if is_whole else None
        return question if isinstance(question, str) and question else request.args[0]

    def options_of(self, item_id: str) -> Json:
        """A multiple-choice item's options and a hash of its question, as its record keeps them."""
        requests = self.requests[item_id]
        # acc_mutual_info asks for each option once more, without the question.
        count = (
            len(requests) // 2 if "acc_mutual_info" in self.task.aggregation() else len(requests)
        )
        texts = [*map(str, self.task.doc_to_choice(requests[0].doc))]
        question = digest([self._question(requests[0]), texts])[:24]
        return {"options": count, "texts": texts, "question": question}

    def store_verdicts(self) -> None:
        """Once the task has judged: for each filter in turn, it went through the items in order."""
        filters, directions = [*self.task.instances[0].filtered_resps], self.task.higher_is_better()
        order = [(name, item_id) for name in filters for item_id in self.requests]
        if len(order) != len(self._metrics):
            raise UspaceError(f"{self.name} judges its items in an unusual way. Drop record=True.")
        verdicts: dict[str, dict[str, bool | None]] = defaultdict(dict)
        for (name, item_id), metrics in zip(order, self._metrics, strict=True):
            verdicts[item_id] |= task_verdicts(metrics, name, self.task.aggregation(), directions)
        if "bypass" not in self.task.aggregation():  # --predict_only judges nothing.
            for item_id, own in verdicts.items():
                response = self.responses[item_id]
                self.cell.save_task_verdicts(item_id, response, own, self._predictions(item_id))

    def _predictions(self, item_id: str) -> dict[str, str]:
        filtered = self.requests[item_id][0].filtered_resps if self.generates else {}
        return {name: as_prediction(one, self.responses[item_id]) for name, one in filtered.items()}

    def _take_requests(self) -> None:
        # lm-eval numbers the documents of --samples afresh, in the data set's order.
        chosen = sorted(set(self.options.get("samples") or ()))
        requests = defaultdict(list)
        for request in self.task.instances:
            requests[str(chosen[request.doc_id] if chosen else request.doc_id)].append(request)
        if reason := self._why_not_this_task() or self._why_not_these([*requests.values()]):
            logger.warning("%s is not recorded, and runs as under hf: %s.", self.name, reason)
            return
        self.requests = dict(requests)
        # Under a type of our own, --use_cache hides none of them and no process pads them.
        for request in self.task.instances:
            request.request_type, request.stock_task = REQUEST_TYPE, self

    def _why_not_this_task(self) -> str | None:
        if getattr(self.task, "MULTIMODAL", False):
            return "it has images or sound"
        if self.task.OUTPUT_TYPE not in ("generate_until", "multiple_choice"):
            return f"it asks for {self.task.OUTPUT_TYPE}, and so for no answer or choice"
        if self.task.config.repeats != 1:
            return f"it has repeats: {self.task.config.repeats}, but a score belongs to one answer"
        return None

    def _why_not_these(self, by_item: list[list[Instance]]) -> str | None:
        kinds = {request.request_type for requests in by_item for request in requests}
        if not self.generates:
            usual = kinds == {"loglikelihood"} and any(len(requests) > 1 for requests in by_item)
            return None if usual else "it does not rank several options for each item"
        first = by_item[0][0].args
        if kinds != {"generate_until"} or any(len(requests) > 1 for requests in by_item):
            return "it asks for more than one answer to an item"
        if not all(
            isinstance(request.args[0], str) and request.args[0] and request.args[1] == first[1]
            for (request,) in by_item
        ):
            return "its prompts are empty, or its generation settings differ from item to item"
        return self.why_not_followed(first[1])

    def _item_set(self) -> ItemSet:
        """Before any example is drawn. It is the same for every model, process and --limit."""
        task, options, shots = self.task, self.options, self.task.config.num_fewshot or 0
        config = {k: v for k, v in vars(task.config).items() if k not in NOT_OF_ITEMS}
        flags = ("system_instruction", "apply_chat_template", "fewshot_as_multiturn")
        parts: list[object] = [config, [options.get(name) for name in flags], _hash(task.eval_docs)]
        part_of = questions = ""
        if shots:
            questions = _hash([*parts, _hash(task.fewshot_docs())])
            # Examples are drawn item by item, so they depend on which items a process has.
            sampler = getattr(task, "sampler", None)
            random = sampler.rnd if sampler else task.fewshot_rnd
            parts += [random.getstate(), _hash(task.fewshot_docs())]
            part_of = _hash(parts) if options.get("samples") else ""
            parts += [options.get("world_size"), options.get("samples")]
        size, source = len(task.eval_docs), f"{BUILTIN_TASK}{self.name}, {shots}-shot"
        ids = ids_sha256(map(str, range(size)))
        return ItemSet(
            source,
            size,
            0,
            ids,
            _hash(parts),
            is_paper=False,
            part_of=part_of,
            unworded_sha256=questions,
        )


def _hash(values: Iterable[object]) -> str:
    checksum = hashlib.sha256()
    for value in values:
        checksum.update(json.dumps(value, default=_as_text).encode())
    return checksum.hexdigest()


def _as_text(value: object) -> object:
    """The same in every process: a function's address in memory is not."""
    if is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    with suppress(OSError, TypeError):
        return inspect.getsource(value)  # type: ignore[arg-type]
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
