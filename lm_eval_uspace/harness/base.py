"""What all our models do for lm-eval, wherever their answers come from. It needs no torch."""

import json
import logging
import sys
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lm_eval_uspace.console import show_messages
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.harness.request import Question, Response, recording_models
from lm_eval_uspace.harness.stock_answers import read_answers
from lm_eval_uspace.harness.stock_evaluation import evaluate_recording
from lm_eval_uspace.harness.stock_task import StockTask
from lm_eval_uspace.harness.terminal import name_run_at_the_end, shorten_tracebacks
from lm_eval_uspace.model.sampling import Generation
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run

logger = logging.getLogger(__name__)


class Wanted(NamedTuple):
    """One task's items, and what its cell notes of them."""

    task: str
    items: list[Item]
    item_set: ItemSet
    grading: str
    chosen_by: Json | None


class Way(Protocol):
    """One way of asking a model. A run folder holds the answers under one."""

    @property
    def generation(self) -> Generation: ...

    def settings(self) -> Json: ...


W = TypeVar("W", bound=Way)


class UspaceLM(LM, Generic[W]):
    def __init__(self, run_dir: str, record: bool) -> None:
        super().__init__()
        if not isinstance(record, bool):
            raise UspaceError(f"record={record} is not valid: give True or False.")
        self.record = record
        show_messages()
        shorten_tracebacks()
        self.run_dir = Path(str(run_dir)).expanduser()
        self.runs: dict[Path, Run] = {}
        self._named_template = self._evaluating = False
        recording_models.add(self)

    @abstractmethod
    def our_way(
        self, gen_kwargs: Json, system: str | None, items: Mapping[str, Sequence[Item]]
    ) -> W:
        """For our own tasks, whose items are given by the task's name."""

    @abstractmethod
    def stock_way(self, task: StockTask) -> W: ...

    @abstractmethod
    def why_not_followed(self, gen_kwargs: Json) -> str | None:
        """Why a stock task with these settings cannot be recorded, if so."""

    @abstractmethod
    def fill(self, way: W, wanted: list[Wanted], seed: int) -> dict[str, Cell]:
        """Give every item its trace. Returns each task's cell."""

    @abstractmethod
    def rank_options(self, task: StockTask, seed: int) -> list[tuple[float, bool]]: ...

    @abstractmethod
    def model_info(self) -> Json: ...

    def record_traces(self, requests: list[Question]) -> list[Response]:
        if self._named_template:
            raise UspaceError(
                "--apply_chat_template NAME does not reach the uspace tasks. Drop the name, and "
                "give chat_template_args: {chat_template: NAME} in a profile."
            )
        groups: dict[str, dict[str, list[Question]]] = defaultdict(lambda: defaultdict(list))
        for request in requests:
            key = json.dumps([request.args[1], request.system], sort_keys=True)
            groups[key][request.task_name].append(request)
        seed = self.seed
        responses: dict[tuple[str, str], Response] = {}
        for key, by_task in groups.items():
            wanted = [
                Wanted(
                    task,
                    [one.item for one in own],
                    own[0].item_set,
                    own[0].grading,
                    own[0].chosen_by,
                )
                for task, own in by_task.items()
            ]
            gen_kwargs, system = json.loads(key)
            items_of = {one.task: one.items for one in wanted}
            way = self.our_way(gen_kwargs, system, items_of)
            cells, may_force = self.fill(way, wanted, seed), bool(way.generation.think_budget)
            for task, items, *_ in wanted:
                responses |= {
                    (task, item.id): Response.of(cells[task], item.id, may_force) for item in items
                }
        return [responses[request.task_name, request.item.id] for request in requests]

    def cells_of(self, run: Run, wanted: list[Wanted], seed: int) -> dict[str, Cell]:
        return {
            one.task: run.cell(one.task, seed, one.item_set, one.grading, one.chosen_by)
            for one in wanted
        }

    def open_run(self, open_under: Callable[..., Run]) -> Run:
        """The first process fits the basis, once. The others then find its folder."""
        if self.rank == 0:
            run = open_under(self.run_dir)
            if run.path not in self.runs:
                logger.info(
                    "Traces go to %s. The same command resumes an interrupted run.", run.path
                )
        self.barrier()
        if self.rank != 0:
            run = open_under(self.run_dir, create=False)
        self.runs[run.path] = run
        return run

    def around_evaluation(
        self, evaluate: Callable[[], Json | None], task_dict: Json
    ) -> Json | None:
        """lm-eval shows a model only requests, so the start-up hook shows it the tasks here."""
        if not self.record:
            return evaluate()
        self._evaluating = True
        try:
            return evaluate_recording(
                evaluate, task_dict, self.why_not_followed, self.gather_object
            )
        finally:
            self._evaluating = False

    def record_stock(self, requests: list[Instance]) -> list[object]:
        """Tasks with the same settings share a run folder and a batch."""
        tasks: list[StockTask] = [*dict.fromkeys(request.stock_task for request in requests)]
        seed = self.seed
        alike: dict[str, tuple[W, list[StockTask]]] = {}
        for task in tasks:
            if task.generates:
                way = self.stock_way(task)
                alike.setdefault(digest(way.settings()), (way, []))[1].append(task)
        cells: dict[str, Cell] = {}
        for way, own in alike.values():
            wanted = [
                Wanted(t.name, [*map(t.item, t.requests)], t.item_set, t.grading, None) for t in own
            ]
            cells |= self.fill(way, wanted, seed)
        responses: list[object] = []
        for task in tasks:
            if task.generates:
                task.cell = cells[task.name]
                responses += read_answers(task, task.cell)
            else:
                responses += self.rank_options(task, seed)
        return responses

    def get_model_info(self) -> Json:
        """lm-eval asks for this once the results are in, and keeps it in results.json."""
        for path in self.runs:
            name_run_at_the_end(path.resolve())
        runs = [{"folder": str(p.resolve()), **run.settings} for p, run in self.runs.items()]
        self.runs = {}  # The next evaluation may be of other weights.
        return {**self.model_info(), "uspace_runs": runs}

    @property
    def seed(self) -> int:
        """lm-eval has seeded torch with the third value of --seed. Unseeded, that is huge."""
        seed = sys.modules["torch"].initial_seed() if "torch" in sys.modules else 2**63
        if seed >= 2**32:
            raise UspaceError(
                "This run has no seed, so it could be neither repeated nor resumed. Give --seed a "
                "number below 2**32, or call torch.manual_seed before lm_eval.evaluate."
            )
        return int(seed)

    def _check_hook(self) -> None:
        if self.record and not self._evaluating:
            raise UspaceError(
                "record=True works only within lm-eval's own evaluate or simple_evaluate, with our "
                "hook in place. Call lm_eval_uspace.register() before you import those."
            )
