"""`--model uspace-hf` and `--model uspace-vllm`."""

import json
import logging
import os
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.huggingface import HFLM

from lm_eval_uspace.console import show_messages
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.harness.request import Question, Response, recording_models
from lm_eval_uspace.harness.terminal import name_run_at_the_end, shorten_tracebacks
from lm_eval_uspace.models.chat import Tokenizer
from lm_eval_uspace.models.describe import aligned, model_facts, setup_facts
from lm_eval_uspace.models.setup import Setup
from lm_eval_uspace.questions.item import Item
from lm_eval_uspace.recorder import Recorder
from lm_eval_uspace.traces.cell import Cell
from lm_eval_uspace.traces.run import Run

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class UspaceHF(LM):
    """Hands our tasks to a recorder, and stock tasks to lm-eval's own `hf` model."""

    backend_name = "hf"

    all_gather = HFLM.all_gather
    gather_object = HFLM.gather_object
    barrier = HFLM.barrier

    def __init__(self, pretrained: Any = None, run_dir: str = "./uspace_runs", **args: Any) -> None:
        super().__init__()
        show_messages()
        shorten_tracebacks()
        self.recorder = Recorder(self.backend_name, pretrained=pretrained or DEFAULT_MODEL, **args)
        if not pretrained:
            logger.info(
                "Using %s. Choose another with --model_args pretrained=NAME.", DEFAULT_MODEL
            )
        self.run_dir = Path(str(run_dir)).expanduser()
        self.runs: dict[Path, Run] = {}
        self._named_template = False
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
        groups: dict[str, list[Question]] = defaultdict(list)
        for request in requests:
            groups[json.dumps([request.args[1], request.system], sort_keys=True)].append(request)
        seed = _seed()
        self.recorder.refresh()
        responses: dict[tuple[str, str], Response] = {}
        for group in groups.values():
            setup = Setup.choose(self.recorder.subject, group[0].args[1], group[0].system)
            cells, may_force = self._record(setup, group, seed), bool(setup.generation.think_budget)
            for request in group:
                task, item_id = request.task_name, request.item.id
                responses[task, item_id] = Response.of(cells[task], item_id, may_force)
        return [responses[request.task_name, request.item.id] for request in requests]

    def _record(self, setup: Setup, requests: list[Question], seed: int) -> dict[str, Cell]:
        """Returns each task's cell."""
        if self.rank == 0:
            logger.info("Detected:\n%s", aligned(model_facts(setup.subject) | setup_facts(setup)))
        items: dict[str, list[Item]] = defaultdict(list)
        for request in requests:
            items[request.task_name].append(request.item)
        for task in items:
            setup.prompts(task, items[task])  # One that does not fit must not wait for the basis.
        run = self._open_run(setup)
        examples = {request.task_name: request for request in requests}
        cells = {
            task: run.cell(task, seed, one.item_set, one.grading, one.chosen_by)
            for task, one in examples.items()
        }
        self.recorder.record(run, setup, {cells[task]: items[task] for task in items})
        return cells

    def _open_run(self, setup: Setup) -> Run:
        """The first process fits the basis, once. The others then find its folder."""
        if self.rank == 0:
            run = self.recorder.open_run(self.run_dir, setup)
            logger.info("Traces go to %s. The same command resumes an interrupted run.", run.path)
        self.barrier()
        if self.rank != 0:
            run = self.recorder.open_run(self.run_dir, setup, create=False)
        self.runs[run.path] = run
        return run

    def get_model_info(self) -> Json:
        """lm-eval asks for this once the results are in, and keeps it in results.json."""
        for path in self.runs:
            name_run_at_the_end(path.resolve())
        runs = [{"folder": str(p.resolve()), **run.settings} for p, run in self.runs.items()]
        self.runs = {}  # The next evaluation may be of other weights.
        subject = self.recorder.subject
        info = {"model_dtype": subject.dtype, "model_revision": subject.options.revision}
        return {"pretrained": subject.name, **info, "uspace_runs": runs}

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
        return self.stock.loglikelihood(requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self.stock.loglikelihood_rolling(requests)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return self.stock.generate_until(requests)

    def apply_chat_template(
        self, chat_history: list[Json], add_generation_prompt: bool = True
    ) -> str:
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
        raise UspaceError(
            "uspace-vllm runs only the uspace tasks. Run stock tasks with --model vllm, or both "
            "kinds with --model uspace-hf."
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
