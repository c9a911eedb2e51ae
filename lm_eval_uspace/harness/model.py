"""`--model uspace-hf` and `--model uspace-vllm`."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.huggingface import HFLM

from lm_eval_uspace.console import aligned
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.harness.base import UspaceLM, Wanted
from lm_eval_uspace.harness.stock_answers import rank_options
from lm_eval_uspace.harness.stock_task import StockTask
from lm_eval_uspace.model.chat import Tokenizer
from lm_eval_uspace.model.describe import model_facts, setup_facts
from lm_eval_uspace.model.like_hf import (
    apply_chat_template,
    task_marker,
    task_setup,
    why_not_followed,
)
from lm_eval_uspace.model.prompter import Setup
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.store.cell import Cell

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Thinking models take a few hundred tokens on the easiest questions, and thousands on most.
ENOUGH_TO_THINK = 2048


class UspaceHF(UspaceLM[Setup]):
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
        super().__init__(run_dir, record)
        self.recorder = Recorder(self.backend_name, pretrained=pretrained or DEFAULT_MODEL, **args)
        if not pretrained:
            logger.info(
                "Using %s. Choose another with --model_args pretrained=NAME.", DEFAULT_MODEL
            )
        self._device = torch.device(self.recorder.device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            self._join_other_processes()

    def our_way(
        self, gen_kwargs: Json, system: str | None, items: Mapping[str, Sequence[Item]]
    ) -> Setup:
        self.recorder.refresh()
        return self.recorder.choose_setup(self.run_dir, gen_kwargs, system, items)

    def stock_way(self, task: StockTask) -> Setup:
        return _stock_setup(task, self.recorder.spec)

    def why_not_followed(self, gen_kwargs: Json) -> str | None:
        return why_not_followed(self.recorder.spec, gen_kwargs)

    def around_evaluation(
        self, evaluate: Callable[[], Json | None], task_dict: Json
    ) -> Json | None:
        if self.record:
            self.recorder.refresh()
        return super().around_evaluation(evaluate, task_dict)

    def fill(self, setup: Setup, wanted: list[Wanted], seed: int) -> dict[str, Cell]:
        if self.rank == 0:
            logger.info("Detected:\n%s", aligned(model_facts(setup.spec) | setup_facts(setup)))
        for one in wanted:
            setup.prompts(one.task, one.items)  # One that does not fit must not wait for the basis.
        run = self.open_run(partial(self.recorder.open_run, setup=setup))
        cells = self.cells_of(run, wanted, seed)
        self.recorder.record(run, setup, {cells[one.task]: one.items for one in wanted})
        return cells

    def rank_options(self, task: StockTask, seed: int) -> list[tuple[float, bool]]:
        run = self.open_run(self.recorder.open_choices_run)
        task.cell = run.cell(task.name, seed, task.item_set, task.grading)
        return rank_options(task, task.cell, lambda: self.stock)

    def model_info(self) -> Json:
        spec = self.recorder.spec
        info = {"model_dtype": spec.dtype, "model_revision": spec.options.revision}
        return {"pretrained": spec.name, **info}

    @property
    def seed(self) -> int:
        own = self.recorder.backend.seed
        return super().seed if own is None else own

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
            return apply_chat_template(self.recorder.spec, chat_history, add_generation_prompt)
        return self.stock.apply_chat_template(chat_history, add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        self._named_template = isinstance(chat_template, str)
        return TemplateLM.chat_template(self, chat_template)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.recorder.spec.tokenizer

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


def _stock_setup(task: StockTask, spec: ModelSpec) -> Setup:
    """Says now what would spoil the run."""
    prompt, gen_kwargs = next(iter(task.requests.values()))[0].args
    templated = bool(task.options.get("apply_chat_template"))
    system, begun = task.options.get("system_instruction"), bool(task.task.config.gen_prefix)
    marker = task_marker(spec, prompt, templated=templated, system=system, begun=begun)
    setup = task_setup(spec, gen_kwargs, marker, templated=templated)
    budget = setup.generation.budgets["short"]
    if marker and budget < ENOUGH_TO_THINK and not setup.generation.think_budget:
        logger.warning(
            "This model thinks, and %s gives it a budget of only %d tokens, so most answers will "
            "be truncated. Raise it with --gen_kwargs max_gen_toks=N, or turn thinking off.",
            task.name,
            budget,
        )
    prompts = (setup.chat.encode(request.args[0]) for (request,) in task.requests.values())
    if cut := sum(len(ids) > setup.prompt_room for ids in prompts):
        message = (
            "%d prompts of %s lose their start, as under hf: only %d tokens fit beside the budget."
        )
        logger.warning(message, cut, task.name, setup.prompt_room)
    return setup
