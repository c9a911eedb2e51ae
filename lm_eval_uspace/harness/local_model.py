"""The lm-eval models that have local weights: `--model uspace-hf` and `--model uspace-vllm`.

Both models run our tasks through their base class, `UspaceLM`. This module adds what needs the
weights: recording multiple-choice tasks, and handing unrecorded requests to lm-eval's own `hf`
model. `uspace-vllm` accepts built-in tasks only with `record=True`.

To *record* a built-in task is to store its answers and their signals in a run folder, so that the
answers can be scored. The user asks for this with the model argument `record=True`.
"""

import logging
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.huggingface import HFLM

from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.harness import builtin_choices, hf_fallback
from lm_eval_uspace.harness.builtin_task import BuiltinTaskRecording
from lm_eval_uspace.harness.model import UspaceLM
from lm_eval_uspace.model import hf_compat
from lm_eval_uspace.model.chat import ChatFormatter, Tokenizer
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import DEFAULT_MODEL
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

ENOUGH_TO_THINK = 2048
"""A thinking model with a smaller budget gets a warning.

Thinking takes a few hundred tokens on the easiest questions, and thousands on most others.
"""
PROCESS_TIMEOUT = timedelta(weeks=52)
"""How long a process waits for the others.

This is practically unlimited, because one process can finish days later than another.
"""


class UspaceHF(UspaceLM):
    """The model `uspace-hf`, which generates with our decode loop on transformers weights.

    Without `record=True`, a built-in task runs on lm-eval's own `hf` model, with the same weights.
    """

    source_name = "hf"
    always_records = False  # Built-in tasks are recorded only with `record=True`.

    # Borrow the methods with which lm-eval's `hf` model communicates between processes. They use
    # `self.accelerator`, which `join_other_processes` sets.
    all_gather = HFLM.all_gather
    gather_object = HFLM.gather_object
    barrier = HFLM.barrier

    def __init__(self, pretrained: Any = None, **model_args: Any) -> None:
        super().__init__(pretrained=pretrained or DEFAULT_MODEL, **model_args)
        if not pretrained:
            logger.info(
                "Using %s. Choose another with --model_args pretrained=NAME.", DEFAULT_MODEL
            )
        # With several processes, `super().__init__` has called `join_other_processes`, which has
        # already set the device.
        if self.world_size == 1:
            self._device = torch.device(self.recorder.device)

    @property
    def recorder(self) -> Recorder:
        """The source's recorder, which a source with local weights always has."""
        assert isinstance(self.source, WeightsSource)
        return self.source.recorder

    @property
    def hf_model(self) -> HFLM:
        """lm-eval's own `hf` model around our weights. The first use loads the weights."""
        if self.recorder.steer:  # The `hf` model would ignore the model argument `steer`.
            raise UspaceError(
                "steer applies only to answers that we generate: our tasks, and generative "
                "built-in tasks with record=True. Drop it for this task."
            )
        hf_model = self.recorder.loaded
        hf_model.set_cache_hook(self.cache_hook)  # So that `--use_cache` works.
        return hf_model

    def join_other_processes(self) -> None:
        """Connect to the other processes of this launch, and take this one's rank and device."""
        self.accelerator = Accelerator(
            cpu=self.recorder.device == "cpu",
            kwargs_handlers=[InitProcessGroupKwargs(timeout=PROCESS_TIMEOUT)],
        )
        self._rank = self.accelerator.process_index
        self._world_size = self.accelerator.num_processes
        self._device = self.accelerator.device

    def builtin_setup(self, task: BuiltinTaskRecording) -> Setup:
        """Return the setup under which a built-in task generates the same tokens as `--model hf`.

        This also warns if the budget is too small for thinking, or if some prompts are too long.
        """
        spec = self.recorder.spec
        # All requests of a recorded task have the same `gen_kwargs`. One prompt is enough to find
        # out whether the model thinks.
        prompt, gen_kwargs = task.first_request.args
        templated = bool(task.request_build_options.get("apply_chat_template"))
        lm_eval_config = task.task.config  # `task.task` is lm-eval's own task object.
        # The marker is None if the model does not think on this task.
        marker = hf_compat.builtin_task_marker(
            spec,
            prompt,
            templated=templated,
            system=task.request_build_options.get("system_instruction"),
            # A `gen_prefix` is text that the task supplies as the start of the model's answer.
            begun=bool(lm_eval_config.gen_prefix),
        )
        setup = hf_compat.builtin_task_setup(spec, gen_kwargs, marker, templated=templated)
        if marker:
            _warn_of_small_thinking_budget(task, setup)
        _warn_of_long_prompts(task, setup, spec)
        return setup

    def check_builtin_settings(self, gen_kwargs: Json) -> str | None:
        """Return why a built-in task with these settings must run unrecorded, or None."""
        return hf_fallback.check_builtin_settings(self.recorder.spec, gen_kwargs)

    def rank_options(self, task: BuiltinTaskRecording) -> list[tuple[float, bool]]:
        """Answer a multiple-choice task's log-likelihood requests, and store the results.

        Each result is an option's log-likelihood, and whether greedy decoding would generate it.
        """
        if self.recorder.steer:
            raise UspaceError(f"{task.name} generates nothing, so there is nothing to steer.")
        run = self.open_run(self.recorder.choices_settings())
        # Opening the cell needs only facts about the task, so `items` can stay empty. `item_set`
        # is a summary that identifies the task's items by their number and hashes.
        task_facts = TaskItems(task.name, items=(), item_set=task.item_set, grading=task.grading)
        item_ids = list(task.requests.keys())
        cell = self.begin_cell(run, task_facts, item_ids, self.seed)
        return builtin_choices.rank_options(task, cell, load_hf_model=lambda: self.hf_model)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Hand unrecorded log-likelihood requests to the `hf` model."""
        # Our hook, a wrapper around lm-eval's `evaluate`, intercepts the requests that should be
        # recorded. Without the hook they would arrive here, and `record=True` would silently be
        # ignored. `_require_hook` raises an error in that case.
        self._require_hook()
        return self.hf_model.loglikelihood(requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Hand perplexity requests, which are never recorded, to the `hf` model."""
        return self.hf_model.loglikelihood_rolling(requests)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Hand unrecorded generation requests to the `hf` model."""
        self._require_hook()  # For the same reason as in `loglikelihood`.
        return self.hf_model.generate_until(requests)

    def apply_chat_template(
        self, chat_history: list[Json], add_generation_prompt: bool = True
    ) -> str:
        """Format a built-in task's chat messages as one prompt, as `hf` does."""
        if self.record:
            # Avoid `self.hf_model`, which loads the weights. A recorded run does not need the
            # weights if all its answers are already stored.
            return hf_fallback.apply_chat_template(
                self.recorder.spec, chat_history, add_generation_prompt
            )
        return self.hf_model.apply_chat_template(chat_history, add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Return the tokenizer's chat template, which lm-eval saves with the results.

        The argument is the value of `--apply_chat_template`, which can be a template's name.
        """
        # Only built-in tasks support a named template. `UspaceLM.record_traces` reads this
        # attribute, and raises an error if one of our tasks is run with a named template.
        self._has_named_template = isinstance(chat_template, str)
        return TemplateLM.chat_template(self, chat_template)

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which is available without the weights."""
        return self.recorder.spec.tokenizer

    @property
    def tokenizer_name(self) -> str:
        """The name that lm-eval puts in the keys of its cache of requests, as under `hf`."""
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def get_model_info(self) -> Json:
        """Return the facts about the model and its runs for results.json.

        lm-eval calls this method last, so the base class also prints the evaluation's summary here.
        """
        spec = self.recorder.spec
        return {
            "pretrained": spec.name,
            "model_dtype": spec.dtype,
            "model_revision": spec.options.revision,
            **super().get_model_info(),
        }


class UspaceVLLM(UspaceHF):
    """The model `uspace-vllm`, which generates with vLLM in a child process.

    The tokens are then replayed on transformers weights to compute their signals.
    """

    source_name = "vllm"

    def join_other_processes(self) -> None:
        """Refuse a launch with several processes, since vLLM spreads the work itself."""
        raise UspaceError(
            "vLLM starts its own processes. Run plain lm_eval, and set tensor_parallel_size (and "
            "distributed_executor_backend=ray for several hosts) in --model_args."
        )

    @property
    def hf_model(self) -> HFLM:
        """lm-eval's own `hf` model, which is available only with `record=True`.

        With `record=True`, vLLM generates the recorded answers, and the `hf` model serves the other
        requests, such as log-likelihoods. Without it, every request of a built-in task would go to
        the `hf` model and vLLM would never be used, so this property raises an error.
        """
        if self.record:
            return super().hf_model
        raise UspaceError(
            "uspace-vllm runs built-in tasks only with record=True in --model_args. Add that, or "
            "run them with --model vllm."
        )


def _warn_of_small_thinking_budget(task: BuiltinTaskRecording, setup: Setup) -> None:
    """Warn if a thinking model would mostly run out of tokens before it answers."""
    budget = setup.generation.budgets["short"]  # Every built-in item is of the kind "short".
    # A `think_budget` forces the thinking to end, which leaves room for the answer.
    if budget < ENOUGH_TO_THINK and not setup.generation.think_budget:
        logger.warning(
            "This model thinks, and %s gives it a budget of only %d tokens, so most answers will "
            "be truncated. Raise it with --gen_kwargs max_gen_toks=N, or turn thinking off.",
            task.name,
            budget,
        )


def _warn_of_long_prompts(task: BuiltinTaskRecording, setup: Setup, spec: ModelSpec) -> None:
    """Warn if some prompts will be cut to fit the model's context."""
    # The format "task" means that the task has already built the whole prompt.
    formatter = ChatFormatter(spec.tokenizer, "task", setup.template_args)
    max_prompt_tokens = hf_compat.max_prompt_tokens(spec, setup)
    # Each item has one request, whose first argument is the prompt.
    prompts = [requests[0].args[0] for requests in task.requests.values()]
    n_too_long = sum(len(formatter.encode(prompt)) > max_prompt_tokens for prompt in prompts)
    if n_too_long:
        logger.warning(
            "%d prompts of %s are shortened from the left, as with --model hf: the token budget "
            "leaves room for only %d prompt tokens.",
            n_too_long,
            task.name,
            max_prompt_tokens,
        )
