"""`uspace-api`: a model behind a chat server. Each reply is stored as soon as it arrives."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from lm_eval_uspace.model.leaks import opened_block, thinking_marker
from lm_eval_uspace.model.sampling import (
    SAMPLING_KEYS,
    choose_budgets,
    choose_sampling,
    stop_strings,
)
from lm_eval_uspace.sources.chat.arguments import (
    OF_REQUESTS,
    OF_THINKING,
    refuse_unfit_args,
    refuse_weights_args,
    request_options,
)
from lm_eval_uspace.sources.chat.client import SERVER_ARGS, ChatClient
from lm_eval_uspace.sources.chat.completion import TOP, Completion
from lm_eval_uspace.sources.chat.completion_store import CompletionStore
from lm_eval_uspace.sources.chat.probe import ServerProbe
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.request_builder import RequestBuilder, conversation
from lm_eval_uspace.sources.chat.source import CompletionSource, ItemCompletion
from lm_eval_uspace.sources.chat.traits import SWITCHES, ServerTraits, merged_fields, usable_run
from lm_eval_uspace.sources.monitor import MAX_UNUSABLE_FROM_SERVER, GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, Answers, ReusePlan, Source
from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import BackendInfo, GenerationSettings, Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.redaction import HIDDEN, hide_secrets

# With replay=, only this many are asked for until the replay is seen to match the server.
TRIED_FIRST = 8


class ServerSource(CompletionSource):
    """Asks a server. Model arguments that are not the server's go to the weights of `replay`."""

    model_key = "model"

    def __init__(self, replay: Any = None, top_logprobs: int | None = TOP, **args: Any) -> None:
        refuse_unfit_args(args, top_logprobs)
        self.server = ChatClient(**{name: args.pop(name) for name in SERVER_ARGS if name in args})
        self.top_logprobs, self.options = top_logprobs, request_options(args)
        self.reader = CompletionReader.of(self.options.thinking, self.options.think_end_token)
        self.model, self.budget = self.server.model, self.options.max_gen_toks
        # The address is no setting, since a cluster gives each job another.
        own = {
            "model": self.model,
            "extra_body": hide_secrets(self.server.extra_body),
            "top_logprobs": top_logprobs,
        }
        self.engine = BackendInfo(
            "api", own | {name: getattr(self.options, name) for name in OF_THINKING}
        )
        self.take_trust(args)
        if replay is None:
            refuse_weights_args(args)
        else:
            from lm_eval_uspace.sources.recorder import Recorder  # Only now is torch needed.

            self.recorder = Recorder(
                replay, **{k: v for k, v in args.items() if k not in OF_REQUESTS}
            )
            self.model = self.recorder.spec.name
        self.log = OnceLogger(__name__)
        self._store = CompletionStore()

    @classmethod
    def reopen(cls, run: Run, changes: Json) -> tuple[Source, Setup]:
        """The address is never taken from the folder, which may be someone else's."""
        then, noted = run.settings, run.manifest["server"]
        if "base_url" not in changes and then.weights:
            return super().reopen(run, changes)
        if "base_url" not in changes:
            raise UspaceError(
                f"{run.path} was answered by a server. Name it again, with --model_args "
                "base_url=URL."
            )
        assert then.engine and then.generation
        source = cls(**then.engine.options | {k: changes[k] for k in SERVER_ARGS if k in changes})
        if HIDDEN in json.dumps(source.server.extra_body):
            raise UspaceError(
                f"{run.path} was asked with a key in extra_body, which is not stored. Give the "
                "same extra_body again, with all of --model_args as one JSON object."
            )
        source.traits = ServerTraits(**legacy.server_traits(run.manifest, source.options.thinking))
        if source.engine != then.engine:
            raise UspaceError(
                f"{run.path} was answered by {then.engine.options['model']}, as it was asked then."
            )
        if then.weights:
            source.recorder = super().reopen(run, changes)[0].recorder
        return source, Setup(then.generation, noted["system"], noted["form"])

    @cached_property
    def traits(self) -> ServerTraits:
        """As an earlier run with usable answers noted them, so that it goes on as it was begun."""
        if run := usable_run(self.root, self.engine):
            return ServerTraits(**legacy.server_traits(run.manifest, self.options.thinking))
        common = self._common_fields() | {"return_token_ids": True}
        return ServerProbe(self.server, common).find_traits(
            self.reader.thinking, self.reader.marker
        )

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        options = self.options
        if "think_budget" in gen_kwargs or options.think_budget:
            raise UspaceError("A server cannot be made to end its thinking. Drop think_budget.")
        stops = stop_strings(gen_kwargs.get("until"))
        choose_sampling(gen_kwargs, options, {}, thinks=True)  # A mistake must cost no request.
        choose_budgets(gen_kwargs, options, True, None)
        traits = self.traits
        thinks = traits.thinks or bool(options.think_end_token and options.thinking is None)
        sampling = choose_sampling(gen_kwargs, options, {}, thinks)
        budgets = choose_budgets(gen_kwargs, options, thinks, None)
        if traits.neutral is not None:
            # These reach the server in place of ours, and so are the settings to record.
            extra = self.server.extra_body
            sampling = replace(
                sampling, **{k: extra[k] for k in SAMPLING_KEYS if extra.get(k) is not None}
            )
            if budget := extra.get("max_completion_tokens") or extra.get("max_tokens"):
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
        generation, traits = setup.generation, self.traits
        thinking = "yes" if traits.thinks else "no"
        if traits.switch:
            thinking += f", asked for with {', '.join(SWITCHES[traits.switch][True])}"
        numbers = "none" if self.top_logprobs is None else "for every token, the thinking included"
        # A run says so as it asks.
        if self.root is None:
            numbers = self._asker.probe.why_not_raw(generation.sampling) or numbers
        if traits.neutral is None:
            thinking, numbers = f"taken as {thinking}, but not tried", "not tried"
        return {
            "model": f"{self.server.model} at {self.server.base_url}",
            "in flight": f"{self.server.num_concurrent} requests",
            "thinking": thinking,
            "sampling": generation.sampling_text(),
            "neutral values": ", ".join(traits.neutral or ())
            or "none sent, so the server's own penalties apply",
            "refused fields": ", ".join(traits.refused) or "none",
            "log-probabilities": traits.why_no_logprobs or numbers,
            "budget": ", ".join(f"{n} tokens on {kind}" for kind, n in generation.budgets.items())
            + f", as {traits.budget_field}",
            "replay": self.model if self.recorder else "none; replay=WEIGHTS adds it",
        }

    def resume(self, run: Run, setup: Setup) -> None:
        super().resume(run, setup)
        before = run.manifest.get("server", {})
        if before.get("base_url", self.server.base_url) != self.server.base_url:
            self.log.warning(
                f"{run.path} has answers from {before['base_url']}, and they are kept. If "
                f"{self.server.model} is another model at this address, choose another run_dir."
            )
        now = {"base_url": self.server.base_url, "system": setup.system, "form": setup.form}
        run.note({"server": before | now | {"traits": asdict(self.traits)}})
        self._store = CompletionStore(run)

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        return not trace.problem and super().accepts(setup, request, cell, trace)

    def can_reuse(self, run: Run, other: Run) -> bool:
        """A reply is stored under its request, which shows whether it is the same one."""
        return other.settings.source == self.engine.name

    def reuse(
        self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]
    ) -> ReusePlan | None:
        body = self._asker.body(setup, request)
        for cell in cells:
            if reply := self._store.take_from(cell, request, body, setup.generation.is_greedy):
                if self.recorder:
                    return ReusePlan(cell, "replay")
                answer = self._answer(setup, request, reply)
                return ReusePlan(cell, "copy", next(self.traces(setup, [(request, answer)]))[1])
        return None

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> Answers:
        def has_failed(request: AnswerRequest) -> bool:
            if request.reuse:
                return False
            return self._store.has_failed(request, self._asker.body(setup, request))

        # Those that failed before come last, so that they cannot hold up the others.
        ordered = sorted(requests, key=has_failed)
        first = TRIED_FIRST if self.recorder else 0
        for part in (ordered[:first], ordered[first:]):
            yield from self.traces(setup, self._replies(setup, part, monitor))

    def why_missing(self) -> str:
        return self.server.last_failure or super().why_missing()

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str, *, thinks: bool
    ) -> list[float | str | None]:
        if self.recorder:
            return super().word_logprobs(setup, questions, word, thinks=thinks)
        return self._asker.word_logprobs(setup, questions, word, thinks=thinks)

    def short_replies(
        self, setup: Setup, conversations: Sequence[Sequence[str]], budget: int, *, thinks: bool
    ) -> list[str | None]:
        if self.recorder:
            return super().short_replies(setup, conversations, budget, thinks=thinks)
        return self._asker.short_replies(setup, conversations, budget, thinks=thinks)

    def _replies(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> Iterator[tuple[AnswerRequest, ItemCompletion]]:
        """The stored ones, and then the others as they arrive."""
        to_ask = [one for one in requests if not one.reuse]  # Saving a request clears its `reuse`.
        for request in [one for one in requests if one.reuse]:
            yield request, self._answer(setup, request, self._reply(setup, request))
        if not to_ask:
            return
        self._asker.prepare(setup)
        # To stop saves nothing once every request has been sent, and `ask` would lose its replies.
        is_of_a_run = to_ask[0].cell is not None and to_ask[0].sample is None
        may_stop = (
            is_of_a_run and len(to_ask) >= MAX_UNUSABLE_FROM_SERVER + self.server.num_concurrent
        )

        def ask(request: AnswerRequest) -> Completion:
            completion = self._reply(setup, request)
            if may_stop and not monitor.has_usable:
                self._show(monitor, setup, request, completion)
            return completion

        with monitor.over(len(to_ask), is_fresh=False):
            for request, completion in self.server.each(to_ask, ask):
                monitor.add_tokens(completion.length)
                monitor.finish_one()
                yield request, self._answer(setup, request, completion)

    def _show(
        self,
        monitor: GenerationMonitor,
        setup: Setup,
        request: AnswerRequest,
        completion: Completion,
    ) -> None:
        if self.recorder:  # The replay counts the tokens.
            completion = replace(completion, length=completion.length or 2)
        stops = setup.generation.stop_strings[request.item.kind]
        trace = self.reader.trace(completion, request.task, request.seed, request.item, stops)
        # A stock task grades a truncated answer too.
        if setup.form == "user" or trace.fault != "truncated":
            monitor.check_server_answer(trace)

    def _reply(self, setup: Setup, request: AnswerRequest) -> Completion:
        body, ask = self._asker.body(setup, request), partial(self._asker.checked_reply, setup)
        return self._store.get(request, body, setup.generation.is_greedy, ask)

    @cached_property
    def _asker(self) -> RequestBuilder:
        has_replay = bool(self.recorder)
        return RequestBuilder(
            self.server, self._common_fields(), self.traits, has_replay=has_replay
        )

    def _common_fields(self) -> Json:
        return merged_fields(
            {
                "logprobs": self.top_logprobs is not None or None,
                "top_logprobs": self.top_logprobs or None,
                "chat_template_kwargs": self.options.chat_template_args,
            }
        )

    def _answer(
        self, setup: Setup, request: AnswerRequest, completion: Completion
    ) -> ItemCompletion:
        stops = setup.generation.stop_strings[request.item.kind]
        self._look_at(completion, has_stops=bool(stops))
        return ItemCompletion(
            request.item, completion, request.name, conversation(setup, request), stops
        )

    def _look_at(self, completion: Completion, *, has_stops: bool) -> None:
        """Says at the first reply what would otherwise show only after all are paid for."""
        for reason in set(completion.lacks.values()) if not completion.is_void else ():
            fix = "The replay gives them" if self.recorder else "Those scores are left out"
            self.log.warning(f"Some scores cannot come from a reply: {reason}. {fix}.")
        if self.reader != CompletionReader() or not self.reader.split(completion)[0]:
            return
        if (
            has_stops
            and thinking_marker(completion.content)
            and not opened_block(completion.content)
        ):
            raise UspaceError(
                "This model's prompt opens its thinking, so a reply that is cut short does not "
                "show it, and a stop string would fire there. Add thinking=True to --model_args."
            )
        if completion.finish == "length" and not self.traits.thinks:
            self.log.warning(
                "This model thinks, and an answer hit the budget. Add thinking=True to "
                "--model_args for a thinking model's budget and sampling, or set max_gen_toks."
            )
