"""`--model uspace-hf` and `--model uspace-vllm`."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.huggingface import HFLM

from lm_eval_uspace.console import show_messages
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.harness.request import Question, Response, recording_models
from lm_eval_uspace.harness.stock_answers import rank_options, read_answers, setup_of
from lm_eval_uspace.harness.stock_evaluation import evaluate_recording
from lm_eval_uspace.harness.stock_task import StockTask
from lm_eval_uspace.harness.terminal import name_run_at_the_end, shorten_tracebacks
from lm_eval_uspace.models.chat import Tokenizer
from lm_eval_uspace.models.describe import aligned, model_facts, setup_facts
from lm_eval_uspace.models.like_hf import apply_chat_template
from lm_eval_uspace.models.setup import Setup
from lm_eval_uspace.questions.item import Item, ItemSet
from lm_eval_uspace.recorder import Recorder
from lm_eval_uspace.traces.cell import Cell
from lm_eval_uspace.traces.run import Run

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Wanted(NamedTuple):
    """One task's items, and what its cell notes of them."""

    task: str
    items: list[Item]
    item_set: ItemSet
    grading: str
    chosen_by: Json | None


class UspaceHF(LM):
    """Hands our tasks to a recorder, and stock tasks to lm-eval's `hf` model unless `record`."""

    backend_name = "hf"

    all_gather = HFLM.all_gather
    gather_object = HFLM.gather_object
    barrier = HFLM.barrier

    def __init__(
        self,
        pretrained: Any = None,
        run_dir: str = "./uspace_runs",
        record: bool = False,
        **args: Any,
    ) -> None:
        super().__init__()
        if not isinstance(record, bool):
            raise UspaceError(f"record={record} is not valid: give True or False.")
        self.record = record
        show_messages()
        shorten_tracebacks()
        self.recorder = Recorder(self.backend_name, pretrained=pretrained or DEFAULT_MODEL, **args)
        if not pretrained:
            logger.info(
                "Using %s. Choose another with --model_args pretrained=NAME.", DEFAULT_MODEL
            )
        self.run_dir = Path(str(run_dir)).expanduser()
        self.runs: dict[Path, Run] = {}
        self._named_template = self._evaluating = False
        self._device = torch.device(self.recorder.device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            self._join_other_processes()
        recording_models.add(self)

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
        seed = _seed()
        self.recorder.refresh()
        responses: dict[tuple[str, str], Response] = {}
        for key, by_task in groups.items():
            setup = Setup.choose(self.recorder.subject, *json.loads(key))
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
            cells, may_force = self.fill(setup, wanted, seed), bool(setup.generation.think_budget)
            for task, items, *_ in wanted:
                responses |= {
                    (task, item.id): Response.of(cells[task], item.id, may_force) for item in items
                }
        return [responses[request.task_name, request.item.id] for request in requests]

    def fill(self, setup: Setup, wanted: list[Wanted], seed: int) -> dict[str, Cell]:
        """Give every item its trace. Returns each task's cell."""
        if self.rank == 0:
            logger.info("Detected:\n%s", aligned(model_facts(setup.subject) | setup_facts(setup)))
        for one in wanted:
            setup.prompts(one.task, one.items)  # One that does not fit must not wait for the basis.
        run = self.open_run(partial(self.recorder.open_run, setup=setup))
        cells = {
            one.task: run.cell(one.task, seed, one.item_set, one.grading, one.chosen_by)
            for one in wanted
        }
        self.recorder.record(run, setup, {cells[one.task]: one.items for one in wanted})
        return cells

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
        self.recorder.refresh()
        self._evaluating = True
        try:
            return evaluate_recording(
                evaluate, task_dict, self.recorder.subject, self.gather_object
            )
        finally:
            self._evaluating = False

    def record_stock(self, requests: list[Instance]) -> list[object]:
        """Tasks with the same settings share a run folder and a batch."""
        tasks: list[StockTask] = [*dict.fromkeys(request.stock_task for request in requests)]
        seed = _seed()
        alike: dict[str, tuple[Setup, list[StockTask]]] = {}
        for task in tasks:
            if task.generates:
                setup = setup_of(task, self.recorder.subject)
                alike.setdefault(digest(setup.settings()), (setup, []))[1].append(task)
        cells: dict[str, Cell] = {}
        for setup, own in alike.values():
            wanted = [
                Wanted(t.name, [*map(t.item, t.requests)], t.item_set, t.grading, None) for t in own
            ]
            cells |= self.fill(setup, wanted, seed)
        responses: list[object] = []
        for task in tasks:
            if task.generates:
                task.cell = cells[task.name]
                responses += read_answers(task, task.cell)
            else:
                run = self.open_run(self.recorder.open_choices_run)
                task.cell = run.cell(task.name, seed, task.item_set, task.grading)
                responses += rank_options(task, task.cell, lambda: self.stock)
        return responses

    def get_model_info(self) -> Json:
        """lm-eval asks for this once the results are in, and keeps it in results.json."""
        for path in self.runs:
            name_run_at_the_end(path.resolve())
        runs = [{"folder": str(p.resolve()), **run.settings} for p, run in self.runs.items()]
        self.runs = {}  # The next evaluation may be of other weights.
        subject = self.recorder.subject
        info = {"model_dtype": subject.dtype, "model_revision": subject.options.revision}
        return {"pretrained": subject.name, **info, "uspace_runs": runs}

    def _check_hook(self) -> None:
        if self.record and not self._evaluating:
            raise UspaceError(
                "record=True works only within lm-eval's own evaluate or simple_evaluate, with our "
                "hook in place. Call lm_eval_uspace.register() before you import those."
            )

    def _join_other_processes(self) -> None:
        # A process may wait for days on the one that has the longest traces.
        patience = InitProcessGroupKwargs(timeout=timedelta(weeks=52))
        self.accelerator = Accelerator(cpu=self._device.type == "cpu", kwargs_handlers=[patience])
        self._rank = self.accelerator.process_index
        self._world_size = self.accelerator.num_processes
        self._device = self.accelerator.device

    @property
    def stock(self) -> HFLM:
        self.recorder.loaded.set_cache_hook(self.cache_hook)
        return self.recorder.loaded

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        self._check_hook()
        return self.stock.loglikelihood(requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self.stock.loglikelihood_rolling(requests)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        self._check_hook()
        return self.stock.generate_until(requests)

    def apply_chat_template(
        self, chat_history: list[Json], add_generation_prompt: bool = True
    ) -> str:
        if self.record:
            return apply_chat_template(self.recorder.subject, chat_history, add_generation_prompt)
        return self.stock.apply_chat_template(chat_history, add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        self._named_template = isinstance(chat_template, str)
        return TemplateLM.chat_template(self, chat_template)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.recorder.subject.tokenizer

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")


class UspaceVLLM(UspaceHF):
    """vLLM generates in a child process; transformers then replays the tokens for the signals."""

    backend_name = "vllm"

    def _join_other_processes(self) -> None:
        raise UspaceError(
            "vLLM starts its own processes. Run plain lm_eval, and set tensor_parallel_size (and "
            "distributed_executor_backend=ray for several hosts) in --model_args."
        )

    @property
    def stock(self) -> HFLM:
        if self.record:
            return super().stock
        raise UspaceError(
            "uspace-vllm runs stock tasks only with record=True in --model_args. Add that, or run "
            "them with --model vllm."
        )


def _seed() -> int:
    """lm-eval has seeded torch with the third value of --seed. Unseeded, it is a 64-bit number."""
    seed = torch.initial_seed()
    if seed >= 2**32:
        raise UspaceError(
            "This run has no seed, so it could be neither repeated nor resumed. Give --seed a "
            "number below 2**32, or call torch.manual_seed before lm_eval.evaluate."
        )
    return seed
