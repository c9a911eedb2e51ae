"""The source behind `--model uspace-api`: a model on an OpenAI-style chat server.

`ServerSource` ties together the parts in `chat/`. `ServerProbe` finds out what the server supports
(its *traits*), `RequestBuilder` builds and sends the requests, and `CompletionStore` saves each
completion as soon as it arrives. The base class turns completions into traces, by a replay on
local weights if `replay=WEIGHTS` is given.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from lm_eval_uspace.data.prompts import Turn
from lm_eval_uspace.model.leaks import marker_of_any_thinking, marker_of_opened_block
from lm_eval_uspace.model.options import NO_STEERING, OPTION_NAMES, ModelOptions
from lm_eval_uspace.model.sampling import (
    GEN_KWARGS_KEYS,
    SAMPLING_KEYS,
    choose_budgets,
    choose_sampling,
    stop_strings,
)
from lm_eval_uspace.sources.chat.client import API_KEY_VARIABLE, SERVER_ARGS, ChatClient
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.completion_store import CompletionStore, note_server
from lm_eval_uspace.sources.chat.probe import ServerProbe
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.request_builder import RequestBuilder, conversation
from lm_eval_uspace.sources.chat.served_models import refuse_mixed_models
from lm_eval_uspace.sources.chat.source import CompletionSource, ItemCompletion
from lm_eval_uspace.sources.chat.traits import (
    SWITCHES,
    ServerTraits,
    find_usable_run,
)
from lm_eval_uspace.sources.monitor import MAX_UNUSABLE_FROM_SERVER, GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, Answers, ReusePlan, Source
from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import GenerationSettings, Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.redaction import HIDDEN_PREFIX

# With replay=, only this many answers are requested until the replay is seen to match the server.
TRIAL_REQUESTS = 8
# The fewest tokens with which a trace is not taken to be empty: one, and the stop token.
_SHORTEST_ANSWER = 2
# lm-eval adds these arguments for every model, so they are accepted even without a replay.
_FROM_LM_EVAL = ("batch_size", "max_batch_size", "device", "trust_remote_code")
# The names under which lm-eval's own models take an API key.
_KEY_ARGS = ("api_key", "key", "auth_token", "header")


class ServerSource(CompletionSource):
    """A source that asks a chat server. The methods that `Source` declares are documented there.

    Args:
        replay: The name of local weights on which to replay the answers, or None.
        **args: The client's options, the fields of `ServerSettings`, and defaults for
            `--gen_kwargs`. Any others go to the replay's weights.
    """

    model_key = "model"
    engine: ServerSettings

    def __init__(self, replay: Any = None, **args: Any) -> None:
        _refuse_impossible_args(args)
        _expand_enable_thinking(args)
        self.server = ChatClient(**{name: args.pop(name) for name in SERVER_ARGS if name in args})
        self.model = self.server.model

        engine_args = {name: args[name] for name in ServerSettings.model_fields if name in args}
        default_args = {
            name: args.pop(name)
            for name in GEN_KWARGS_KEYS
            if name in OPTION_NAMES and name in args
        }
        # The arguments about thinking are options of the replay's weights too.
        thinking_args = {name: value for name, value in engine_args.items() if name in OPTION_NAMES}
        weights_args = {name: value for name, value in args.items() if name not in engine_args}

        self.options = ModelOptions(**default_args, **thinking_args)
        self.engine = ServerSettings.from_json(
            engine_args | {"model": self.model, "extra_body": self.server.extra_body}
        )
        self.reader = CompletionReader.from_options(
            self.options.thinking, self.options.think_end_token
        )
        self.budget = self.options.max_gen_toks

        if replay is None:
            _refuse_weights_args(weights_args | thinking_args)
        else:
            # Imported here, since it loads torch, which only a replay needs.
            from lm_eval_uspace.sources.recorder import Recorder

            self.recorder = Recorder(replay, **weights_args, **thinking_args)
            self.model = self.recorder.spec.name
        self.log = OnceLogger(__name__)
        self._store = CompletionStore()

    @classmethod
    def reopen(cls, run: Run, changes: Json) -> tuple[Source, Setup]:
        """Return a stored run's source: its server if `changes` names one, or else its weights.

        The address is never taken from the run folder, which may come from someone else.
        """
        stored = run.settings
        server_info = run.manifest["server"]
        if "base_url" not in changes:
            if stored.weights:
                return super().reopen(run, changes)
            raise UspaceError(
                f"{run.path} was answered by a server. Name it again, with --model_args "
                "base_url=URL."
            )
        assert isinstance(stored.engine, ServerSettings)
        assert stored.generation
        client_args = {name: changes[name] for name in SERVER_ARGS if name in changes}
        source = cls(**(stored.engine.options | client_args))
        if HIDDEN_PREFIX in json.dumps(source.server.extra_body):
            raise UspaceError(
                f"{run.path} was asked with a key in extra_body, which is not stored. Give the "
                "same extra_body again, with all of --model_args as one JSON object."
            )
        source.traits = ServerTraits(**legacy.server_traits(run.manifest, source.options.thinking))
        if source.engine != stored.engine:
            raise UspaceError(
                f"{run.path} was answered by {stored.engine.model}, as it was asked then."
            )
        if stored.weights:
            local_source, _ = super().reopen(run, changes)
            source.recorder = local_source.recorder
        return source, Setup(stored.generation, server_info["system"], server_info["form"])

    @cached_property
    def traits(self) -> ServerTraits:
        """What the server supports, from a few probing requests.

        If an earlier run got usable answers in the same way, its recorded traits are used
        instead, so that it continues as it was begun.
        """
        earlier_run = find_usable_run(self.root, self.engine)
        if earlier_run:
            return ServerTraits(**legacy.server_traits(earlier_run.manifest, self.options.thinking))
        probe = ServerProbe(self.server, self._common_fields() | {"return_token_ids": True})
        return probe.find_traits(self.reader.thinking, self.reader.marker)

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return the setup, with the defaults for a thinking model if the server's model thinks."""
        options = self.options
        if "think_budget" in gen_kwargs or options.think_budget:
            raise UspaceError("A server cannot be made to end its thinking. Drop think_budget.")
        stops = stop_strings(gen_kwargs.get("until"))
        # These two calls only validate the arguments, so that a mistake costs no probing request.
        # A server has no generation config ({}), and its context length is unknown (None).
        choose_sampling(gen_kwargs, options, {}, thinks=True)
        choose_budgets(gen_kwargs, options, True, None)

        traits = self.traits
        marker_implies_thinking = bool(options.think_end_token) and options.thinking is None
        thinks = traits.thinks or marker_implies_thinking
        sampling = choose_sampling(gen_kwargs, options, {}, thinks)
        budgets = choose_budgets(gen_kwargs, options, thinks, None)

        if traits.was_probed:
            # `extra_body` overrides our fields in each request, so its values are the ones to
            # record. A null there removes the field, so that the server's own value applies.
            extra = self.server.extra_body
            overrides = {name: extra[name] for name in SAMPLING_KEYS if extra.get(name) is not None}
            sampling = replace(sampling, **overrides)
            budget = extra.get("max_completion_tokens") or extra.get("max_tokens")
            if budget:
                budgets = {kind: int(budget) for kind in budgets}
            removed = [name for name, value in extra.items() if value is None]
            traits = replace(traits, ignored=traits.ignored + removed)

        generation = GenerationSettings(
            **asdict(sampling),
            budgets=budgets,
            stop_strings=stops,
            stop_tokens=self.recorder.stop_tokens(system) if self.recorder else [],
            request_fields=traits.request_fields(options.thinking),
            servers_own=traits.servers_own(sampling),
        )
        return Setup(generation, system)

    def facts(self, setup: Setup) -> dict[str, str]:
        """Describe the server and what the probe found, for the terminal."""
        generation = setup.generation
        traits = self.traits
        thinking = "yes" if traits.thinks else "no"
        if traits.switch:
            switch_fields = SWITCHES[traits.switch][True]
            thinking += f", asked for with {', '.join(switch_fields)}"

        logprobs = (
            "none" if self.engine.top_logprobs is None else "for every token, the thinking included"
        )
        # Only `uspace check`, which has no run folder, tests this now. A run warns of it later.
        if self.root is None:
            logprobs = self._requests.checks.why_not_raw(generation.sampling) or logprobs
        if not traits.was_probed:
            thinking = f"taken as {thinking}, but not tried"
            logprobs = "not tried"

        neutral = ", ".join(traits.neutral or ())
        budgets = [f"{tokens} tokens on {kind}" for kind, tokens in generation.budgets.items()]
        return {
            "model": f"{self.server.model} at {self.server.base_url}",
            "in flight": f"{self.server.num_concurrent} requests",
            "thinking": thinking,
            "sampling": generation.sampling_text(),
            "neutral values": neutral or "none sent, so the server's own penalties apply",
            "refused fields": ", ".join(traits.refused) or "none",
            "log-probabilities": traits.why_no_logprobs or logprobs,
            "budget": f"{', '.join(budgets)}, as {traits.budget_field}",
            "replay": self.model if self.recorder else "none; replay=WEIGHTS adds it",
        }

    def resume(self, run: Run, setup: Setup) -> None:
        """Record the server in the manifest, and store completions in this run from now on."""
        super().resume(run, setup)
        refuse_mixed_models(run.cells())
        recorded = run.manifest.get("server", {})
        if recorded.get("base_url", self.server.base_url) != self.server.base_url:
            self.log.warning(
                f"{run.path} has answers from {recorded['base_url']}, and they are kept. If "
                f"{self.server.model} is another model at this address, choose another run_dir."
            )
        current = {
            "base_url": self.server.base_url,
            "system": setup.system,
            "form": setup.form,
            "traits": asdict(self.traits),
        }
        note_server(run, current)
        self._store = CompletionStore(run)

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether the trace answers the request. An incomplete answer is asked again."""
        return not trace.problem and super().accepts(setup, request, cell, trace)

    def can_reuse(self, run: Run, other: Run) -> bool:
        """Return whether `other` asked a server.

        Its settings need no check, since each completion is stored under a hash of its request.
        """
        return other.settings.source == self.engine.name

    def reuse(
        self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]
    ) -> ReusePlan | None:
        """Return a plan to use the first stored completion of this same request, if any."""
        body = self._requests.body(setup, request)
        for cell in cells:
            completion = self._store.take_from(cell, request, body, setup.generation.is_greedy)
            if not completion:
                continue
            if self.recorder:
                return ReusePlan(cell, "replay")
            answer = self._item_completion(setup, request, completion)
            _, trace = next(self.traces(setup, [(request, answer)]))
            return ReusePlan(cell, "copy", trace)
        return None

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> Answers:
        """Get each request's completion, from the store or the server, and yield its trace."""

        def failed_before(request: AnswerRequest) -> bool:
            if request.reuse:
                return False
            return self._store.has_failed(request, self._requests.body(setup, request))

        # Requests that failed before come last, so that they cannot hold up the others.
        ordered = sorted(requests, key=failed_before)
        trial_size = TRIAL_REQUESTS if self.recorder else 0
        for batch in (ordered[:trial_size], ordered[trial_size:]):
            yield from self.traces(setup, self._completions(setup, batch, monitor))

    def why_missing(self) -> str:
        """Return the server's latest error. If there was none, the replay left the answers out."""
        return self.server.last_failure or super().why_missing()

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str, *, thinks: bool
    ) -> list[float | str | None]:
        """Ask the replay's weights if there are any, and otherwise the server."""
        if self.recorder:
            return super().word_logprobs(setup, questions, word, thinks=thinks)
        return self._requests.word_logprobs(setup, questions, word, thinks=thinks)

    def short_replies(
        self, setup: Setup, conversations: Sequence[Sequence[Turn]], budget: int, *, thinks: bool
    ) -> list[str | None]:
        """Ask the replay's weights if there are any, and otherwise the server."""
        if self.recorder:
            return super().short_replies(setup, conversations, budget, thinks=thinks)
        return self._requests.short_replies(setup, conversations, budget, thinks=thinks)

    def _completions(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> Iterator[tuple[AnswerRequest, ItemCompletion]]:
        """Yield the stored completions, and then the others as the server sends them."""
        # Both lists are made before the first yield, since saving a request clears its `reuse`.
        stored = [request for request in requests if request.reuse]
        to_send = [request for request in requests if not request.reuse]
        for request in stored:
            completion = self._get_completion(setup, request)
            yield request, self._item_completion(setup, request, completion)
        if not to_send:
            return

        self._requests.prepare(setup, to_send)
        # Stopping at unusable answers saves money only if some requests are still unsent. And it
        # is only for a run's own answers: `ask` stores nothing, and would lose what it has.
        fills_a_run = to_send[0].cell is not None and to_send[0].sample is None
        has_unsent = len(to_send) >= MAX_UNUSABLE_FROM_SERVER + self.server.num_concurrent
        may_stop_early = fills_a_run and has_unsent

        def send(request: AnswerRequest) -> Completion:
            completion = self._get_completion(setup, request)
            if may_stop_early and not monitor.has_usable:
                self._check_usable(monitor, setup, request, completion)
            return completion

        with monitor.over(len(to_send), is_fresh=False):
            for request, completion in self.server.each(to_send, send):
                monitor.add_tokens(completion.length)
                monitor.finish_one()
                yield request, self._item_completion(setup, request, completion)

    def _check_usable(
        self,
        monitor: GenerationMonitor,
        setup: Setup,
        request: AnswerRequest,
        completion: Completion,
    ) -> None:
        """Show a completion to the monitor, which raises an error if the first are all unusable."""
        if self.recorder and not completion.length:
            # An unknown length is no fault here, since the replay will count the tokens.
            completion = replace(completion, length=_SHORTEST_ANSWER)
        stops = setup.generation.stop_strings[request.item.kind]
        trace = self.reader.trace(completion, request.task, request.seed, request.item, stops)
        # A built-in task grades a truncated answer too, so there it is not unusable.
        is_builtin_task = setup.form != "user"
        if not (is_builtin_task and trace.fault == "truncated"):
            monitor.check_server_answer(trace)

    def _get_completion(self, setup: Setup, request: AnswerRequest) -> Completion:
        """Return the request's stored completion, or else ask the server and store the result."""
        body = self._requests.body(setup, request)
        send = partial(self._requests.checked_completion, setup)
        return self._store.get(request, body, setup.generation.is_greedy, send)

    @cached_property
    def _requests(self) -> RequestBuilder:
        """The request builder. It is made on first use, since it needs the server's traits."""
        has_replay = bool(self.recorder)
        return RequestBuilder(
            self.server,
            self._common_fields(),
            self.traits,
            thinking=self.reader.thinking,
            has_replay=has_replay,
        )

    def _common_fields(self) -> Json:
        """Return the fields that every request has."""
        fields: Json = {}
        if self.engine.top_logprobs is not None:
            fields["logprobs"] = True
        if self.engine.top_logprobs:
            fields["top_logprobs"] = self.engine.top_logprobs
        if self.options.chat_template_args is not None:
            fields["chat_template_kwargs"] = dict(self.options.chat_template_args)
        return fields

    def _item_completion(
        self, setup: Setup, request: AnswerRequest, completion: Completion
    ) -> ItemCompletion:
        """Check a completion for signs of a bad setup, and pair it with what it answers."""
        stops = setup.generation.stop_strings[request.item.kind]
        self._warn_of_missing_signals(completion)
        self._check_undeclared_thinking(completion, has_stops=bool(stops))
        return ItemCompletion(
            item=request.item,
            completion=completion,
            where=request.name,
            messages=conversation(setup, request),
            stops=stops,
        )

    def _warn_of_missing_signals(self, completion: Completion) -> None:
        """Say at the first completion, not after all are paid for, which signals it lacks."""
        if completion.is_void:
            return
        consequence = "The replay gives them" if self.recorder else "Those scores are left out"
        for reason in set(completion.lacks.values()):
            self.log.warning(f"Some scores cannot come from a reply: {reason}. {consequence}.")

    def _check_undeclared_thinking(self, completion: Completion, *, has_stops: bool) -> None:
        """Raise or warn if the model thinks, the user has not said so, and that does harm."""
        is_declared = self.reader.thinking is not None or self.reader.marker is not None
        if is_declared or not self.reader.split(completion).thinks:
            return
        content = completion.content
        closes_without_opening = marker_of_any_thinking(content) and not marker_of_opened_block(
            content
        )
        if has_stops and closes_without_opening:
            raise UspaceError(
                "This model's prompt opens its thinking, so a reply that is cut short does not "
                "show it, and a stop string would fire there. Add thinking=True to --model_args."
            )
        if completion.finish == "length" and not self.traits.thinks:
            self.log.warning(
                "This model thinks, and an answer hit the budget. Add thinking=True to "
                "--model_args for a thinking model's budget and sampling, or set max_gen_toks."
            )


def _refuse_impossible_args(args: Json) -> None:
    """Raise an `UspaceError` for a secret, or for an argument that a server can never take."""
    for name in _KEY_ARGS:
        if name in args:
            raise UspaceError(
                f"lm-eval stores --model_args. Drop {name}, and set {API_KEY_VARIABLE}."
            )
    if "steer" in args:
        raise UspaceError(NO_STEERING)
    if "pretrained" in args or "name" in args:
        raise UspaceError("Name the server's model with model=, and its weights with replay=.")


def _expand_enable_thinking(args: Json) -> None:
    """Replace the shorthand `enable_thinking` with `thinking` and `chat_template_args`."""
    switch = args.pop("enable_thinking", None)
    if switch is not None:
        variables = args.get("chat_template_args", {})
        args["chat_template_args"] = {**variables, "enable_thinking": switch}
        args.setdefault("thinking", switch)


def _refuse_weights_args(args: Json) -> None:
    """Raise an `UspaceError` for any argument that is unknown, or that needs `replay=`."""
    defaults = [name for name in GEN_KWARGS_KEYS if name in OPTION_NAMES]
    known = {*ServerSettings.model_fields, *SERVER_ARGS, *_FROM_LM_EVAL, *defaults} - {"name"}
    for name, value in args.items():
        if name in known or (name, value) == ("lens", "off"):
            continue
        if name in (*OPTION_NAMES, "dtype", "profile"):
            raise UspaceError(f"{name} is for the weights. Add replay=WEIGHTS, or drop it.")
        refuse_unknown_keys([name], (*known, "replay", "run_dir", "shard"), "--model_args")
    if isinstance(args.get("think_end_token"), int):
        raise UspaceError("Without replay=WEIGHTS, give think_end_token as text, not as an id.")
