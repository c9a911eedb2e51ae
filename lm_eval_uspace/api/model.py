"""`load_model(...).ask`: answers and their scores from Python, with no run folder."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from numbers import Integral
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, overload

from lm_eval_uspace.api.reply import Reply
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.chat.client import ServerError
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.fill import MissingAnswersError, answer_all
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import DEFAULT_SEED, AnswerRequest, Source, open_source
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import AnswerOrigin, Floats32
from lm_eval_uspace.utils.console import show_messages
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by

if TYPE_CHECKING:
    from lm_eval_uspace.model.engine.job import Job
    from lm_eval_uspace.sources.recorder import Recorder

logger = logging.getLogger(__name__)

TASK = "ask"
# A quick answer in a notebook needs no progress bar.
QUIET_SECONDS = 5
Prompt = str | Sequence[Mapping[str, str]]
_FORMS = (
    'Pass a text, chat messages such as [{"role": "user", "content": "Why?"}], or a list of either.'
)
_IN_PYTHON = {
    r"--(gen_kwargs|model_args) (?=\w+=)": "",
    "--gen_kwargs": "the keywords of ask",
    "--model_args": "the keywords of load_model",
    "--system_instruction": "the system message",
    "--(?=(device|batch_size|max_batch_size|seed)\\b)": "",
    "--model uspace-": "the source uspace-",
}


@contextmanager
def _errors_in_python_terms() -> Iterator[None]:
    """The same checks serve the commands, so their messages name flags."""
    try:
        yield
    except UspaceError as error:
        for flag, words in _IN_PYTHON.items():
            error.args = (re.sub(flag, words, error.args[0]),)
        raise


class Model:
    """A model that can be asked, whether its weights are here or behind a server."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @property
    def block(self) -> int | None:
        """The read-out block, counted from 0. None without weights."""
        return self.source.recorder.spec.block if self.source.recorder else None

    @property
    def basis(self) -> Floats32 | None:
        """[d, 4] The U-Space basis. None without weights, or under `lens=off`."""
        return self.source.recorder.basis if self.source.recorder else None

    @overload
    def ask(self, prompt: Prompt, *, seed: int = ..., **gen_kwargs: Any) -> Reply: ...
    @overload
    def ask(
        self, prompt: Iterable[Prompt], *, seed: int = ..., **gen_kwargs: Any
    ) -> list[Reply]: ...
    @_errors_in_python_terms()
    def ask(self, prompt: Any, *, seed: int = DEFAULT_SEED, **gen_kwargs: Any) -> Any:
        """Answer and score, without a run folder.

        Args:
            prompt: The user's text, chat messages, or a list of either, which is batched.
            seed: With the same seed a prompt gets the same answer, whatever else is in the list.
            **gen_kwargs: As `--gen_kwargs`, such as `max_gen_toks` and `temperature`.

        Returns:
            A reply or, for a list, the replies in its order.
        """
        if not isinstance(seed, Integral):
            raise UspaceError(f"seed={seed!r} is not valid: give a whole number.")
        source, is_one = self.source, _is_one(prompt)
        systems = _requests([prompt] if is_one else list(prompt), int(seed))
        if source.recorder and source.recorder.spec.in_memory:
            source.recorder.refresh()
        replies, failures = {}, []
        # A system message can turn thinking on or off, so each has a setup of its own.
        for system, requests in group_by(systems, systems.__getitem__).items():
            setup = self._setup(gen_kwargs, system)
            source.check(setup, requests)
            settings = source.settings(setup).to_json()
            monitor = GenerationMonitor(
                "Answering", QUIET_SECONDS, no_thinking=source.stops_at_thinking(setup)
            )
            try:
                for request, trace in answer_all(source, setup, requests, monitor):
                    served = trace.origin.served_model if trace.origin else ""
                    origin = AnswerOrigin(source.model, settings, served, bool(request.messages))
                    replies[request] = Reply.of(replace(trace, origin=origin))
            except (MissingAnswersError, ServerError) as error:
                failures.append(error)
            monitor.conclude()
        # Nothing is stored, so an error would lose the answers that did come.
        if failures and not replies:
            raise failures[0]
        if failures:
            message = "%d of the replies have the status `missing`: %s"
            logger.warning(message, len(systems) - len(replies), failures[0])
        ordered = [replies.get(one) or _missing(one, failures[0]) for one in systems]
        return ordered[0] if is_one else ordered

    @_errors_in_python_terms()
    def read(self, prompt: Any, text: Any = None) -> Any:
        """Score a text as if the model had written it in reply to the prompt.

        Args:
            prompt: As for `ask`. With a list of texts: one prompt for all, or one for each.
            text: All that follows the prompt, so for a thinking model the thinking, its marker and
                the answer. A stop token is added. Leave it out to pass a list of pairs.

        Returns:
            A reply as `ask` gives or, for a list, the replies in its order.
        """
        if not (recorder := self.source.recorder):
            raise UspaceError("read needs the model's weights. Add replay=WEIGHTS to load_model.")
        prompts, texts = _pairs(prompt, text)
        if recorder.spec.in_memory:
            recorder.refresh()
        systems, replies = _requests(prompts, DEFAULT_SEED), {}
        given = dict(zip(systems, texts, strict=True))
        # No gate holds for a text that the model did not write.
        origin = AnswerOrigin("a text that was read")
        for system, requests in group_by(systems, systems.__getitem__).items():
            setup = recorder.usual_setup(system)
            jobs = {_job_to_read(recorder, setup, one, given[one]): one for one in requests}
            for job in recorder.replay(jobs, quiet_seconds=QUIET_SECONDS):
                trace = replace(recorder.trace(job, jobs[job]), retokenised=True, origin=origin)
                replies[jobs[job]] = Reply.of(trace)
        if len(replies) < len(systems):
            raise UspaceError("Out of memory on one text alone. Free some, or read a shorter one.")
        ordered = [replies[request] for request in systems]
        return ordered[0] if isinstance(text, str) else ordered

    def _setup(self, gen_kwargs: Json, system: str | None) -> Setup:
        """A chat model ends its own answers, so it gets the largest budget for any question."""
        setup, recorder = self.source.setup(gen_kwargs, system), self.source.recorder
        if recorder and recorder.prompt_encoder(setup).chat.format == "plain":
            return setup
        budgets = setup.generation.budgets
        return setup.with_generation(budgets=dict.fromkeys(budgets, max(budgets.values())))


@_errors_in_python_terms()
def load_model(pretrained: Any = None, **model_args: Any) -> Model:
    """Load a model, and fit or fetch its basis if that has not been done before.

    Args:
        pretrained: A name on the hub, a folder, or a loaded transformers model.
        **model_args: As `--model_args` of `uspace-hf`, such as `dtype`, `device` and `lens`. For a
            server, leave `pretrained` out and give those of `uspace-api`: `base_url` and `model`.

    Returns:
        The model, with `ask`, `read`, `basis` and `block`.
    """
    show_messages()
    if "shard" in model_args:
        raise UspaceError("shard splits the items of a run. For ask, split the list of prompts.")
    if pretrained is not None:
        model_args["pretrained"] = pretrained
    elif "base_url" not in model_args:
        raise UspaceError("Name the model's weights, or a server with base_url= and model=.")
    args = {k: fspath(v) if isinstance(v, PathLike) else v for k, v in model_args.items()}
    source = open_source("api" if "base_url" in args else "hf", **args)
    if recorder := source.recorder:
        recorder.spec.chat()  # A template that cannot be read must not wait for the weights.
        recorder.refresh()
        _ = recorder.basis, recorder.runner
    return Model(source)


def _missing(request: AnswerRequest, failure: UspaceError) -> Reply:
    failed = Completion("", "stop", 0, problem=str(failure))
    return Reply.of(CompletionReader().trace(failed, TASK, request.seed, request.item))


def _pairs(prompt: Any, text: Any) -> tuple[list[Prompt], list[str]]:
    """The prompts and texts of `read`, as lists of one length."""
    if (
        text is None
        and isinstance(prompt, list)
        and all(isinstance(p, tuple | list) for p in prompt)
    ):
        pairs = [tuple(pair) for pair in prompt]
    elif isinstance(text, str) or not isinstance(text, Iterable):
        pairs = [(prompt, text)] if _is_one(prompt) else [()]
    else:
        texts = list(text)
        prompts = [prompt] * len(texts) if _is_one(prompt) else list(prompt)
        pairs = list(zip_longest(prompts, texts))
    if not all(len(pair) == 2 and pair[0] and isinstance(pair[1], str) for pair in pairs):
        raise UspaceError(
            "read takes a prompt and a text, a list of texts with one prompt or as many, or a list "
            "of (prompt, text) pairs."
        )
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _job_to_read(recorder: "Recorder", setup: Setup, request: AnswerRequest, text: str) -> "Job":
    prompt_encoder = recorder.prompt_encoder(setup)
    prompt, tokens = (
        prompt_encoder.encode(request.item, request.messages),
        prompt_encoder.given_answer(text),
    )
    if not recorder.fits(len(prompt) + len(tokens)):
        raise UspaceError(
            f"The prompt and the text {text!r:.40} have {len(prompt) + len(tokens):,} tokens, and "
            f"the model's context is {recorder.spec.context:,}. Read a shorter text."
        )
    return recorder.finished_job(setup, prompt, tokens)


def _is_one(asked: object) -> bool:
    """Whether it is one prompt, and not a list of them."""
    if isinstance(asked, str):
        return True
    if isinstance(asked, Mapping | bytes | set) or not hasattr(asked, "__iter__"):
        raise UspaceError(f"Cannot ask a {type(asked).__name__}. {_FORMS}")
    return isinstance(asked, Sequence) and bool(asked) and isinstance(asked[0], Mapping)


def _requests(prompts: Sequence[Prompt], seed: int) -> dict[AnswerRequest, str | None]:
    """Each prompt's request, with its system message.

    An id comes from the content alone, so that the rest of the list changes no answer. A prompt
    that is repeated gets another id, and so another sample.
    """
    seen: Counter[str] = Counter()
    systems = {}
    for messages in map(_messages, prompts):
        name = digest([[message["role"], message["content"]] for message in messages])[:16]
        seen[name] += 1
        text, roles = messages[-1]["content"], [message["role"] for message in messages]
        item = Item(f"{name}-{seen[name]}", "short", text, text, gold="")
        is_one_turn = roles in (["user"], ["system", "user"])
        request = AnswerRequest(item, TASK, seed, messages=None if is_one_turn else messages)
        systems[request] = messages[0]["content"] if roles[0] == "system" else None
    return systems


def _messages(prompt: Prompt) -> list[Json]:
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence) or not given or not all(map(_is_message, given)):
        raise UspaceError(f"Cannot ask {prompt!r:.80}. {_FORMS}")
    if given[-1]["role"] in ("system", "assistant") or not given[-1]["content"].strip():
        raise UspaceError(f"{prompt!r:.80} leaves nothing to answer. End it with the user's text.")
    return [dict(message) for message in given]


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )
