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
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.huggingface import HFLM

from lm_eval_uspace.console import show_messages
from lm_eval_uspace.engine.record import Order, record
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.harness.request import Response, recording_models
from lm_eval_uspace.harness.terminal import name_run_at_the_end, shorten_tracebacks
from lm_eval_uspace.models.describe import aligned, model_facts, setup_facts
from lm_eval_uspace.models.loading import choose_device, hf_runner, vllm_runner
from lm_eval_uspace.models.setup import Setup
from lm_eval_uspace.recorder import Runner
from lm_eval_uspace.traces.run import Run

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class UspaceHF(LM):
    """Records traces for our tasks, and hands stock tasks to lm-eval's own `hf` model.

    The weights load only when they are needed: after every check, and not for a finished run.
    """

    all_gather = HFLM.all_gather
    gather_object = HFLM.gather_object
    barrier = HFLM.barrier

    def __init__(self, pretrained: Any = None, run_dir: str = "./uspace_runs", **args: Any) -> None:
        super().__init__()
        show_messages()
        shorten_tracebacks()
        self.runner = self._runner(pretrained or DEFAULT_MODEL, args)
        if not pretrained:
            logger.info(
                "Using %s. Choose another with --model_args pretrained=NAME.", DEFAULT_MODEL
            )
        self.run_dir = Path(str(run_dir)).expanduser()
        self.runs: dict[Path, Run] = {}
        self._named_template = False
        self._device = torch.device(choose_device(args.get("device")))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            self._join_other_processes()
        recording_models.add(self)

    def record_traces(self, requests: list[Any]) -> list[Response]:
        if self._named_template:
            raise UspaceError(
                "--apply_chat_template NAME does not reach the uspace tasks. Drop the name, and "
                "give chat_template_args: {chat_template: NAME} in a profile."
            )
        groups: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for request in requests:
            key = json.dumps([request.args[1], request.question.system], sort_keys=True)
            groups[key][request.task_name].append(request)
        seed = _seed()
        responses: dict[tuple[str, str], Response] = {}
        for key, by_task in groups.items():
            setup = Setup.choose(self.runner.subject, *json.loads(key))
            responses |= self._record(setup, by_task, seed)
        return [responses[request.task_name, request.question.item.id] for request in requests]

    def _record(
        self, setup: Setup, by_task: dict[str, list[Any]], seed: int
    ) -> dict[tuple[str, str], Response]:
        if self.rank == 0:
            logger.info("Detected:\n%s", aligned(model_facts(setup.subject) | setup_facts(setup)))
        items = {task: [r.question.item for r in requests] for task, requests in by_task.items()}
        prompts = {task: setup.prompts(task, items[task]) for task in by_task}
        run = self._open_run(setup)
        orders = []
        for task, (first, *_) in by_task.items():
            cell = run.cell(task, seed, first.question.items, first.question.grading)
            orders.append(Order(cell, items[task], prompts[task]))
        record(self.runner, run, setup, orders)
        return {(o.cell.task, i.id): Response.of(o.cell, i.id) for o in orders for i in o.items}

    def _open_run(self, setup: Setup) -> Run:
        """The first process fits the basis, once. The others then find its folder."""
        if self.rank == 0:
            run = self.runner.open_run(self.run_dir, setup)
            logger.info("Traces go to %s. The same command resumes an interrupted run.", run.path)
        self.barrier()
        if self.rank != 0:
            run = self.runner.open_run(self.run_dir, setup, create=False)
        self.runs[run.path] = run
        return run

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval asks for this once the results are in, and keeps it in results.json."""
        for path in self.runs:
            name_run_at_the_end(path.resolve())
        runs = [{"folder": str(p.resolve()), **run.settings} for p, run in self.runs.items()]
        subject = self.runner.subject
        info = {"model_dtype": subject.dtype, "model_revision": subject.options.revision}
        return {"pretrained": subject.name, **info, "uspace_runs": runs}

    def _runner(self, pretrained: Any, args: dict[str, Any]) -> Runner:
        return hf_runner(pretrained, **args)

    def _join_other_processes(self) -> None:
        # A process may wait for days on the one that has the longest traces.
        patience = InitProcessGroupKwargs(timeout=timedelta(weeks=52))
        self.accelerator = Accelerator(cpu=self._device.type == "cpu", kwargs_handlers=[patience])
        self._rank = self.accelerator.process_index
        self._world_size = self.accelerator.num_processes
        self._device = self.accelerator.device

    @property
    def stock(self) -> Any:
        stock: Any = self.runner.loaded
        stock.set_cache_hook(self.cache_hook)
        return stock

    def loglikelihood(self, requests: list[Any]) -> Any:
        return self.stock.loglikelihood(requests)

    def loglikelihood_rolling(self, requests: list[Any]) -> Any:
        return self.stock.loglikelihood_rolling(requests)

    def generate_until(self, requests: list[Any]) -> Any:
        return self.stock.generate_until(requests)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> Any:
        return self.stock.apply_chat_template(chat_history, add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> Any:
        self._named_template = isinstance(chat_template, str)
        return TemplateLM.chat_template(self, chat_template)

    @property
    def tokenizer(self) -> Any:
        return self.runner.subject.tokenizer

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")


class UspaceVLLM(UspaceHF):
    """vLLM generates in a child process; transformers then replays the tokens for the signals."""

    def _runner(self, pretrained: Any, args: dict[str, Any]) -> Runner:
        return vllm_runner(pretrained, **args)

    def _join_other_processes(self) -> None:
        raise UspaceError(
            "vLLM starts its own processes. Run plain lm_eval, and set tensor_parallel_size (and "
            "distributed_executor_backend=ray for several hosts) in --model_args."
        )

    @property
    def stock(self) -> Any:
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
