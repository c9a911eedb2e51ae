"""`--model uspace-hf` and `--model uspace-vllm`."""

import logging
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.huggingface import HFLM

from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.harness import hf_fallback
from lm_eval_uspace.harness.builtin_choices import rank_options
from lm_eval_uspace.harness.builtin_task import BuiltinTaskRecording
from lm_eval_uspace.harness.model import UspaceLM
from lm_eval_uspace.model import hf_compat
from lm_eval_uspace.model.chat import ChatFormatter, Tokenizer
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import DEFAULT_MODEL
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

# Thinking models take a few hundred tokens on the easiest questions, and thousands on most.
ENOUGH_TO_THINK = 2048


class UspaceHF(UspaceLM):
    """On local weights. Without `record`, a stock task goes to lm-eval's own `hf` model."""

    source_name = "hf"
    always_records = False

    all_gather = HFLM.all_gather
    gather_object = HFLM.gather_object
    barrier = HFLM.barrier

    def __init__(self, pretrained: Any = None, **args: Any) -> None:
        super().__init__(pretrained=pretrained or DEFAULT_MODEL, **args)
        if not pretrained:
            logger.info(
                "Using %s. Choose another with --model_args pretrained=NAME.", DEFAULT_MODEL
            )
        if self.world_size == 1:
            self._device = torch.device(self.recorder.device)

    @property
    def recorder(self) -> Recorder:
        assert self.source.recorder
        return self.source.recorder

    def stock_setup(self, task: BuiltinTaskRecording) -> Setup:
        return _stock_setup(task, self.recorder.spec)

    def why_not_followed(self, gen_kwargs: Json) -> str | None:
        return hf_fallback.why_not_followed(self.recorder.spec, gen_kwargs)

    def rank_options(self, task: BuiltinTaskRecording) -> list[tuple[float, bool]]:
        if self.recorder.steer:
            raise UspaceError(f"{task.name} generates nothing, so there is nothing to steer.")
        run = self.open_run(self.recorder.choices_settings())
        ranked = TaskItems(task.name, (), task.item_set, task.grading)
        task.cell = self.begin_cell(run, ranked, [*task.requests])
        return rank_options(task, task.cell, lambda: self.stock)

    def get_model_info(self) -> Json:
        spec = self.recorder.spec
        info = {"model_dtype": spec.dtype, "model_revision": spec.options.revision}
        return {"pretrained": spec.name, **info, **super().get_model_info()}

    def join_other_processes(self) -> None:
        # A process may wait for days on the one that has the longest traces.
        patience = InitProcessGroupKwargs(timeout=timedelta(weeks=52))
        self.accelerator = Accelerator(
            cpu=self.recorder.device == "cpu", kwargs_handlers=[patience]
        )
        self._rank = self.accelerator.process_index
        self._world_size = self.accelerator.num_processes
        self._device = self.accelerator.device

    @property
    def stock(self) -> HFLM:
        if self.recorder.steer:
            raise UspaceError(
                "steer applies only to answers that we generate: our tasks, and generative stock "
                "tasks with record=True. Drop it for this task."
            )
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
            return hf_fallback.apply_chat_template(
                self.recorder.spec, chat_history, add_generation_prompt
            )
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

    source_name = "vllm"

    def join_other_processes(self) -> None:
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


def _stock_setup(task: BuiltinTaskRecording, spec: ModelSpec) -> Setup:
    """Says now what would spoil the run."""
    prompt, gen_kwargs = next(iter(task.requests.values()))[0].args
    templated = bool(task.options.get("apply_chat_template"))
    system, begun = task.options.get("system_instruction"), bool(task.task.config.gen_prefix)
    marker = hf_compat.task_marker(spec, prompt, templated=templated, system=system, begun=begun)
    setup = hf_compat.task_setup(spec, gen_kwargs, marker, templated=templated)
    budget = setup.generation.budgets["short"]
    if marker and budget < ENOUGH_TO_THINK and not setup.generation.think_budget:
        logger.warning(
            "This model thinks, and %s gives it a budget of only %d tokens, so most answers will "
            "be truncated. Raise it with --gen_kwargs max_gen_toks=N, or turn thinking off.",
            task.name,
            budget,
        )
    chat, room = (
        ChatFormatter(spec.tokenizer, "task", setup.template_args),
        hf_compat.prompt_room(spec, setup),
    )
    if cut := sum(len(chat.encode(one.args[0])) > room for (one,) in task.requests.values()):
        message = (
            "%d prompts of %s lose their start, as under hf: only %d tokens fit beside the budget."
        )
        logger.warning(message, cut, task.name, room)
    return setup
