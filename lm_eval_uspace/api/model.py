"""`load_model` and its `Model`: get answers and their scores from Python, with no run folder.

`Model.ask` generates answers, and `Model.read` scores texts that were written elsewhere. Both use
the same sources as the `lm_eval` command, but return `Reply` objects and store nothing.
`Model.aask` runs `ask` in a thread, for programs that use asyncio.
"""

import asyncio
import logging
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from numbers import Integral
from os import PathLike, fspath
from typing import Any, overload

from lm_eval_uspace.api.errors import errors_in_python_terms
from lm_eval_uspace.api.making_replies import (
    QUIET_SECONDS,
    missing_reply,
    read_texts,
    scored_replies,
)
from lm_eval_uspace.api.prompts import (
    Prompt,
    group_by_system,
    is_single_prompt,
    make_requests,
    prompts_and_texts,
)
from lm_eval_uspace.api.reply import Reply
from lm_eval_uspace.api.response_format import response_format_fields, settings_with_fields
from lm_eval_uspace.scores.compute import Scores
from lm_eval_uspace.scores.registry import all_scores
from lm_eval_uspace.scores.replayed import check_same_model, score_with_replay
from lm_eval_uspace.sources.chat.client import ServerError
from lm_eval_uspace.sources.fill import MissingAnswersError, answer_all
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.server import ServerSource
from lm_eval_uspace.sources.source import DEFAULT_SEED, AnswerRequest, Source, open_source
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import AnswerOrigin, Floats32, Trace
from lm_eval_uspace.utils.console import enable_log_output
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)


class Model:
    """A language model that runs on local weights or behind a server.

    Several threads may use one `Model` at once. The calls run concurrently if the model is only a
    server. They run one at a time if it has local weights. That includes a server loaded with
    `replay=WEIGHTS`, whose answers are replayed on those weights to compute their signals.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._recorder = source.recorder if isinstance(source, WeightsSource) else None
        """The local weights. None for a server that was loaded without `replay=`."""
        self._weights_lock = threading.Lock() if self._recorder else nullcontext()
        # For a server, the first call of `source.setup` sends trial requests to learn its traits.
        # Other threads must wait until that call has finished.
        self._setup_lock = threading.Lock()

        # `aask` has its own thread pool, because the size of asyncio's default pool depends on the
        # number of cores, and could limit the concurrent requests. Threads start on first use.
        # A source other than a server needs only one thread, since its calls run one at a time.
        n_threads = source.server.num_concurrent if isinstance(source, ServerSource) else 1
        self._threads = ThreadPoolExecutor(n_threads, thread_name_prefix="uspace-aask")

    @property
    def block(self) -> int | None:
        """The read-out block, counted from 0. None without weights."""
        return self._recorder.spec.block if self._recorder else None

    @property
    def basis(self) -> Floats32 | None:
        """The U-Space basis, [hidden size, 4]. None without weights, or with `lens=off`."""
        return self._recorder.basis if self._recorder else None

    @overload
    def ask(
        self,
        prompt: Prompt,
        *,
        seed: int = ...,
        response_format: Json | None = ...,
        **gen_kwargs: Any,
    ) -> Reply: ...
    @overload
    def ask(
        self,
        prompt: Iterable[Prompt],
        *,
        seed: int = ...,
        response_format: Json | None = ...,
        **gen_kwargs: Any,
    ) -> list[Reply]: ...
    @errors_in_python_terms()
    def ask(
        self,
        prompt: Any,
        *,
        seed: int = DEFAULT_SEED,
        response_format: Json | None = None,
        **gen_kwargs: Any,
    ) -> Any:
        """Generate and score an answer to each prompt. Nothing is stored.

        Args:
            prompt: A string, or a conversation as a list of chat messages. Pass a list of such
                prompts to have them answered in batches.
            seed: The seed for sampling. A prompt's answer does not depend on the other prompts in
                the list, except that each repeat of a prompt is sampled anew.
            response_format: For a server, the request field of that name, such as
                `{"type": "json_object"}`. It is recorded in the reply's settings.
            **gen_kwargs: The options of `--gen_kwargs`, such as `max_gen_toks` and `temperature`.

        Returns:
            One reply, or a list of replies in the order of the prompts. If some requests fail but
            others succeed, the failed ones get replies with the status `missing`.
        """
        if not isinstance(seed, Integral):
            raise UspaceError(f"seed={seed!r} is not valid: give a whole number.")
        is_single = is_single_prompt(prompt)
        prompts = [prompt] if is_single else list(prompt)
        # Maps each prompt's request to its system message or None, in the order of the prompts.
        system_by_request = make_requests(prompts, int(seed))
        extra_fields = response_format_fields(self.source, response_format)

        replies: dict[AnswerRequest, Reply] = {}
        failures: list[UspaceError] = []
        with self._weights_lock:
            self._refresh_weights()
            # The system message is part of the setup, so each one needs a setup of its own.
            for system, requests in group_by_system(system_by_request).items():
                setup = self._setup(gen_kwargs, system)
                new_replies, failure = self._answer(setup, requests, extra_fields)
                replies.update(new_replies)
                if failure:
                    failures.append(failure)

        # Raise only if every request failed. Otherwise the caller would lose the other answers.
        if failures and not replies:
            raise failures[0]
        if failures:
            n_missing = len(prompts) - len(replies)
            logger.warning(
                "%d of the replies have the status `missing`: %s", n_missing, failures[0]
            )
        for request in system_by_request:
            if request not in replies:  # The request failed, so `failures` is not empty.
                replies[request] = missing_reply(request, failures[0])
        in_order = [replies[request] for request in system_by_request]
        return in_order[0] if is_single else in_order

    @overload
    async def aask(
        self,
        prompt: Prompt,
        *,
        seed: int = ...,
        response_format: Json | None = ...,
        **gen_kwargs: Any,
    ) -> Reply: ...
    @overload
    async def aask(
        self,
        prompt: Iterable[Prompt],
        *,
        seed: int = ...,
        response_format: Json | None = ...,
        **gen_kwargs: Any,
    ) -> list[Reply]: ...
    async def aask(
        self,
        prompt: Any,
        *,
        seed: int = DEFAULT_SEED,
        response_format: Json | None = None,
        **gen_kwargs: Any,
    ) -> Any:
        """Generate and score answers as `ask` does, without blocking asyncio's event loop.

        Without local weights, up to `num_concurrent` calls run at once. With them, calls run one at
        a time, so pass a list of prompts to have them batched. A call that is cancelled after it
        has begun still runs to its end in the background.

        Args:
            prompt: As for `ask`.
            seed: As for `ask`.
            response_format: As for `ask`.
            **gen_kwargs: As for `ask`.

        Returns:
            What `ask` returns.
        """
        ask = partial(self.ask, prompt, seed=seed, response_format=response_format, **gen_kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._threads, ask)

    def _answer(
        self, setup: Setup, requests: list[AnswerRequest], extra_fields: Json
    ) -> tuple[dict[AnswerRequest, Reply], UspaceError | None]:
        """Answer requests under one setup. Return the replies, and the error if any failed.

        `extra_fields` is `{"response_format": ...}`, or empty.
        """
        source = self.source
        # Raise for any prompt that the source cannot take, before anything is generated.
        source.check(setup, requests)
        # The extra fields go to two places: the settings that each reply records, and the setup,
        # from which the requests to the server are built.
        recorded_settings = settings_with_fields(source.settings(setup), extra_fields)
        if extra_fields:
            usual_fields = setup.generation.request_fields or {}
            setup = setup.with_generation(request_fields=usual_fields | extra_fields)
        # If the chat template shows no sign of thinking, we assume that the model does not think.
        # The monitor then raises an error if an answer contains thinking after all.
        assumes_no_thinking = source.assumes_no_thinking(setup)
        # The monitor also shows a progress bar, once the call has run for `QUIET_SECONDS`.
        monitor = GenerationMonitor(
            "Answering", QUIET_SECONDS, assumes_no_thinking=assumes_no_thinking
        )
        traces = {}
        failure: UspaceError | None = None
        try:
            for request, trace in answer_all(source, setup, requests, monitor):
                # A gate reads the origin to check that its threshold was chosen for this model and
                # these settings. If a server answered, the trace already has an origin, from which
                # we keep the model name that the server reported.
                origin = AnswerOrigin(
                    model=source.model,
                    settings=recorded_settings,
                    served_model=trace.origin.served_model if trace.origin else "",
                    has_history=bool(request.messages),
                )
                traces[request] = replace(trace, origin=origin)
        except (MissingAnswersError, ServerError) as error:
            failure = error
        monitor.log_summary()
        return scored_replies(self._recorder, traces), failure

    @overload
    def read(self, prompt: Prompt, text: str) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def read(self, prompt: Prompt | Iterable[Prompt], text: Iterable[str]) -> list[Reply]: ...
    @overload
    def read(self, prompt: Sequence[tuple[Prompt, str]]) -> list[Reply]: ...
    @errors_in_python_terms()
    def read(self, prompt: Any, text: Any = None) -> Any:
        """Score a text as if the model had generated it for the prompt.

        Args:
            prompt: As for `ask`. If `text` is a list, give one prompt for all texts or one prompt
                for each text. If `text` is omitted, give a list of (prompt, text) pairs.
            text: The model's whole output, or a list of outputs. For a thinking model, include the
                thinking, the marker and the answer. A stop token is appended.

        Returns:
            One reply if `text` is a string, and otherwise a list with one reply for each text.
        """
        recorder = self._recorder
        if not recorder:
            raise UspaceError("read needs the model's weights. Add replay=WEIGHTS to load_model.")
        prompts, texts = prompts_and_texts(prompt, text)
        with self._weights_lock:
            self._refresh_weights()
            replies = read_texts(recorder, prompts, texts)
        return replies[0] if isinstance(text, str) else replies

    @overload
    def score(self, traces: Trace) -> Scores: ...
    @overload
    def score(self, traces: Iterable[Trace | None]) -> list[Scores]: ...
    @errors_in_python_terms()
    def score(self, traces: Any) -> Any:
        """Compute the scores of traces, as `lm_eval_uspace.score` does.

        This method can also compute scores that need rich signals, by replaying the traces on the
        model's local weights.

        Args:
            traces: One trace or several, from this model's replies or from a run of this model.
                An entry may be None, as `load_answers` gives for an answer without a trace. Such
                an entry gets empty scores.

        Returns:
            The scores by name. For several traces, a list with the scores of each trace.
        """
        is_single = isinstance(traces, Trace)
        entries = [traces] if is_single else list(traces)
        trace_list = [entry for entry in entries if entry is not None]
        if not all(isinstance(trace, Trace) for trace in trace_list):
            raise UspaceError("score takes traces, such as a reply's `trace` or a run's traces().")
        recorder = self._recorder
        with self._weights_lock:
            self._refresh_weights()
            if recorder:
                check_same_model(recorder, trace_list)
            computed = iter(score_with_replay(recorder, trace_list, all_scores().values()))
        # Put the results back in the order of `entries`, with empty scores for each None.
        scores = [Scores() if entry is None else next(computed) for entry in entries]
        return scores[0] if is_single else scores

    def _refresh_weights(self) -> None:
        """Update the recorder, if `load_model` was given a loaded transformers model.

        The user may have trained that model since the last call. So the model is put in evaluation
        mode, and the cached basis is dropped if the weights have changed.
        """
        recorder = self._recorder
        if recorder and recorder.spec.in_memory:
            recorder.refresh()

    def _setup(self, gen_kwargs: Json, system: str | None) -> Setup:
        """Return the setup for `ask`.

        `ask` treats every prompt as the kind `short`, whose default budget could truncate a long
        answer. So every kind gets the largest of the budgets. (A budget that the user gives is
        already the same for all kinds.) A model without a chat template keeps the small default
        budget, because it may never stop by itself.
        """
        with self._setup_lock:
            setup = self.source.setup(gen_kwargs, system)
        recorder = self._recorder
        # The format "plain" means that there is no chat template.
        if recorder and recorder.prompt_encoder(setup).chat.format == "plain":
            return setup
        budgets = setup.generation.budgets
        return setup.with_generation(budgets=dict.fromkeys(budgets, max(budgets.values())))


@errors_in_python_terms()
def load_model(pretrained: Any = None, **model_args: Any) -> Model:
    """Load a model, and fit or fetch its basis if it has local weights and no basis yet.

    Args:
        pretrained: A name on the hub, a folder, or a loaded transformers model.
        **model_args: The `--model_args` of `uspace-hf`, such as `dtype`, `device` and `lens`. For a
            server, omit `pretrained` and give `base_url` and `model`, as for `uspace-api`.

    Returns:
        The model, with `ask`, `aask`, `read`, `score`, `basis` and `block`.
    """
    enable_log_output()
    if "shard" in model_args:
        raise UspaceError("shard splits the items of a run. For ask, split the list of prompts.")
    if pretrained is not None:
        model_args["pretrained"] = pretrained
    elif "base_url" not in model_args:
        raise UspaceError("Name the model's weights, or a server with base_url= and model=.")
    for name, value in model_args.items():
        if isinstance(value, PathLike):
            model_args[name] = fspath(value)
    source = open_source("api" if "base_url" in model_args else "hf", **model_args)

    if isinstance(source, WeightsSource):
        recorder = source.recorder
        recorder.spec.chat()  # Raises if the chat template is unusable, before the slow steps.
        recorder.refresh()  # Switches off dropout if `pretrained` is a loaded model.
        # Reading these properties makes the basis and loads the weights, before the first `ask`.
        _ = recorder.basis
        _ = recorder.runner
    return Model(source)
