"""`uspace-api`: a model behind a chat server. Each reply is stored as soon as it arrives."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from lm_eval_uspace.console import OnceLogger
from lm_eval_uspace.errors import UspaceError, refuse_unknown
from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.model.leaks import opened_block, thinking_marker
from lm_eval_uspace.model.options import OPTION_NAMES, Options
from lm_eval_uspace.model.sampling import (
    SAMPLING_KEYS,
    choose_budgets,
    choose_sampling,
    stop_strings,
)
from lm_eval_uspace.sources.chat.client import KEY, SERVER_ARGS, Server
from lm_eval_uspace.sources.chat.completion import TOP, BadReplyError, Completion
from lm_eval_uspace.sources.chat.reading import ReplyReader
from lm_eval_uspace.sources.chat.source import CompletionSource, ExternalAnswer
from lm_eval_uspace.sources.source import Answers, Request, Reuse, Source
from lm_eval_uspace.sources.watch import Watch
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import Engine, Generation, Setup
from lm_eval_uspace.store.slot import Slot

SHELF = "replies"
# With replay=, only this many are asked for until the replay is seen to match the server.
TRIED_FIRST = 8
_OF_REQUESTS = (*SAMPLING_KEYS, "max_gen_toks", "think_budget")
_OF_THINKING = ("thinking", "think_end_token", "chat_template_args")
_FROM_LM_EVAL = ("batch_size", "max_batch_size", "device", "trust_remote_code")
_SECRETS = ("api_key", "key", "auth_token", "header")


class ServerSource(CompletionSource):
    """Asks a server. Model arguments that are not the server's go to the weights of `replay`."""

    model_key = "model"

    def __init__(self, replay: Any = None, top_logprobs: int | None = TOP, **args: Any) -> None:
        if secret := [name for name in _SECRETS if name in args]:
            raise UspaceError(f"lm-eval stores --model_args. Drop {secret[0]}, and set {KEY}.")
        if "pretrained" in args:
            raise UspaceError("Name the server's model with model=, and its weights with replay=.")
        self.server = Server(**{name: args.pop(name) for name in SERVER_ARGS if name in args})
        if top_logprobs is not None and not (type(top_logprobs) is int and top_logprobs >= 0):
            raise UspaceError(f"top_logprobs={top_logprobs} is not valid: give 0 or more, or None.")
        self.top_logprobs = top_logprobs
        if (switch := args.pop("enable_thinking", None)) is not None:
            args["chat_template_args"] = {
                **args.get("chat_template_args", {}),
                "enable_thinking": switch,
            }
            args.setdefault("thinking", switch)
        self.options = Options(
            **{k: v for k, v in args.items() if k in (*_OF_REQUESTS, *_OF_THINKING)}
        )
        marker = self.options.think_end_token
        self.reader = ReplyReader(
            self.options.thinking, marker if isinstance(marker, str) else None
        )
        self.model, self.budget = self.server.model, self.options.max_gen_toks
        # The address is no setting, since a cluster gives each job another.
        own = {
            "model": self.model,
            "extra_body": self.server.extra_body,
            "top_logprobs": top_logprobs,
        }
        self.engine = Engine(
            "api", own | {name: getattr(self.options, name) for name in _OF_THINKING}
        )
        if replay is None:
            _refuse_others(args)
        else:
            from lm_eval_uspace.sources.recorder import Recorder  # Only now is torch needed.

            self.recorder = Recorder(
                replay, **{k: v for k, v in args.items() if k not in _OF_REQUESTS}
            )
            self.model = self.recorder.spec.name
        self.log = OnceLogger(__name__)
        self._run: Run | None = None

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
        if source.engine != then.engine:
            raise UspaceError(
                f"{run.path} was answered by {then.engine.options['model']}, as it was asked then."
            )
        if then.weights:
            source.recorder = super().reopen(run, changes)[0].recorder
        return source, Setup(then.generation, noted["system"], noted["form"])

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        options = self.options
        if "think_budget" in gen_kwargs or options.think_budget:
            raise UspaceError("A server cannot be made to end its thinking. Drop think_budget.")
        thinks = bool(options.thinking or (options.think_end_token and options.thinking is None))
        generation = Generation(
            **asdict(choose_sampling(gen_kwargs, options, {}, thinks)),
            budgets=choose_budgets(gen_kwargs, options, thinks, None),
            stop_strings=stop_strings(gen_kwargs.get("until")),
            stop_tokens=self.recorder.stop_tokens(system) if self.recorder else [],
        )
        return Setup(generation, system)

    def facts(self, setup: Setup) -> dict[str, str]:
        generation, thinking = setup.generation, self.options.thinking
        return {
            "model": f"{self.server.model} at {self.server.base_url}",
            "in flight": f"{self.server.num_concurrent} requests",
            "thinking": {None: "as each reply shows", True: "yes", False: "no"}[thinking],
            "sampling": generation.sampling_text(),
            "budget": ", ".join(f"{n} tokens on {kind}" for kind, n in generation.budgets.items()),
            "replay": self.model if self.recorder else "none; replay=WEIGHTS adds it",
        }

    def resume(self, run: Run, setup: Setup) -> None:
        super().resume(run, setup)
        self._run, before = run, run.manifest.get("server", {})
        if before.get("base_url", self.server.base_url) != self.server.base_url:
            self.log.warning(
                f"{run.path} has answers from {before['base_url']}, and they are kept. If "
                f"{self.server.model} is another model at this address, choose another run_dir."
            )
        now = {"base_url": self.server.base_url, "system": setup.system, "form": setup.form}
        run.note({"server": before | now})

    def can_reuse(self, run: Run, other: Run) -> bool:
        """A reply is stored under its request, which shows whether it is the same one."""
        return other.settings.source == self.engine.name

    def reuse(self, setup: Setup, request: Request, cells: Sequence[Cell]) -> Reuse | None:
        body = self._body(setup, request)
        for cell in cells:
            if record := _usable(cell.slot(SHELF, request.item.id, _key(body)), body):
                if (own := request.slot(SHELF, _key(body))) and not _usable(own, body):
                    own.write(record)
                if self.recorder:
                    return Reuse(cell, "replay")
                answer = self._answer(setup, request, Completion(**record["reply"]))
                return Reuse(cell, "copy", next(self.traces(setup, [(request, answer)]))[1])
        return None

    def answer(self, setup: Setup, requests: Sequence[Request], watch: Watch) -> Answers:
        def has_failed(request: Request) -> bool:
            slot = request.slot(SHELF, _key(self._body(setup, request)))
            return not request.reuse and "failed" in (slot and slot.read() or {})

        # Those that failed before come last, so that they cannot hold up the others.
        ordered = sorted(requests, key=has_failed)
        first = TRIED_FIRST if self.recorder else 0
        for part in (ordered[:first], ordered[first:]):
            yield from self.traces(setup, self._replies(setup, part, watch))

    def why_missing(self) -> str:
        return self.server.last_failure or super().why_missing()

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str, *, thinks: bool
    ) -> list[float | str | None]:
        """It is exact only if the first token is the reply's, and is among the likely ones."""
        if self.recorder:
            return super().word_logprobs(setup, questions, word, thinks=thinks)
        fields = {**self._common_fields(), "max_tokens": 1, "temperature": 1}
        if thinks:
            switched = {**(self.options.chat_template_args or {}), "enable_thinking": False}
            fields["chat_template_kwargs"] = switched

        def ask(number: int) -> float | str:
            body = self.server.body(_turns(setup.system, questions[number]), fields)
            top = self.server.complete(body).first_top
            likeliest = max(top, key=top.__getitem__, default="").strip().lower()
            if thinks and likeliest not in ("true", "false"):
                return "thinks_first"
            return top.get(word, f"{word.lower()}_not_in_top")

        found = dict(self.server.each(range(len(questions)), ask))
        return [found.get(number) for number in range(len(questions))]

    def _replies(
        self, setup: Setup, requests: Sequence[Request], watch: Watch
    ) -> Iterator[tuple[Request, ExternalAnswer]]:
        """The stored ones, and then the others as they arrive."""
        stored = [one for one in requests if one.reuse]
        to_ask = [one for one in requests if not one.reuse]
        for request in stored:
            yield request, self._answer(setup, request, self._complete(setup, request))
        if not to_ask:
            return
        with watch.over(len(to_ask)):
            for request, completion in self.server.each(to_ask, partial(self._complete, setup)):
                thinks, markers, _ = self.reader.split(completion)
                watch.add_tokens(completion.length)
                watch.see(completion.finish, lacks_marker=thinks and not markers)
                yield request, self._answer(setup, request, completion)

    def _complete(self, setup: Setup, request: Request) -> Completion:
        """The reply to a request, which is paid for only if it is not stored."""
        body = self._body(setup, request)
        slot = request.slot(SHELF, _key(body))
        if slot and (record := _usable(slot, body)):
            return Completion(**record["reply"])
        try:
            completion = self.server.complete(body)
        except BadReplyError:
            if slot:
                slot.write({"failed": True})
            raise
        if slot:
            budget = body.get("max_tokens")
            slot.write({"id": request.item.id, "budget": budget, "reply": asdict(completion)})
        return completion

    def _body(self, setup: Setup, request: Request) -> Json:
        """No stop string is in it: on the server it would also fire within the thinking."""
        generation = setup.generation
        fields = {
            "max_tokens": generation.budgets[request.item.kind],
            "temperature": generation.temperature,
            "top_p": generation.top_p,
            "top_k": generation.top_k or None,  # It is no field of OpenAI's.
            "seed": request.stream % 2**31,
        }
        messages = _messages(setup, request) or _turns(setup.system, request.item.prompt)
        return self.server.body(messages, self._common_fields() | fields)

    def _common_fields(self) -> Json:
        return {
            "logprobs": self.top_logprobs is not None or None,
            "top_logprobs": self.top_logprobs or None,
            "chat_template_kwargs": self.options.chat_template_args,
            # It is vLLM's field, and hosts of closed models refuse what they do not know.
            "return_token_ids": bool(self.recorder) or None,
        }

    def _answer(self, setup: Setup, request: Request, completion: Completion) -> ExternalAnswer:
        stops = setup.generation.stop_strings[request.item.kind]
        self._look_at(completion, has_stops=bool(stops))
        return ExternalAnswer(
            request.item, completion, request.name, _messages(setup, request), stops
        )

    def _look_at(self, completion: Completion, *, has_stops: bool) -> None:
        """Says at the first reply what would otherwise show only after all are paid for."""
        for reason in set(completion.lacks.values()) if completion.length else ():
            fix = "The replay gives them" if self.recorder else "Those scores are left out"
            self.log.warning(f"Some scores cannot come from a reply: {reason}. {fix}.")
        if run := self._run:
            served = run.manifest["server"].get("served_model") or completion.model
            run.note({"server": {**run.manifest["server"], "served_model": served}})
            if completion.model != served:
                self.log.warning(
                    f"A reply is of {completion.model}, but earlier ones were of {served}. If "
                    "these are other weights, the run mixes them: start again with another run_dir."
                )
        if self.reader != ReplyReader() or not self.reader.split(completion)[0]:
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
        if completion.finish == "length":
            self.log.warning(
                "This model thinks, and an answer hit the budget. Add thinking=True to "
                "--model_args for a thinking model's budget and sampling, or set max_gen_toks."
            )


def _refuse_others(args: Json) -> None:
    known = (*_OF_REQUESTS, *_OF_THINKING, *_FROM_LM_EVAL)
    others = [name for name in args if name not in known and (name, args[name]) != ("lens", "off")]
    if of_weights := [name for name in others if name in (*OPTION_NAMES, "dtype", "profile")]:
        raise UspaceError(f"{of_weights[0]} is for the weights. Add replay=WEIGHTS, or drop it.")
    refuse_unknown(
        others, (*known, *SERVER_ARGS, "replay", "top_logprobs", "run_dir"), "--model_args"
    )
    if isinstance(args.get("think_end_token"), int):
        raise UspaceError("Without replay=WEIGHTS, give think_end_token as text, not as an id.")


def _messages(setup: Setup, request: Request) -> list[Json] | None:
    """The conversation, where it is more than the item's prompt."""
    return list(json.loads(request.item.prompt)) if setup.form == "messages" else request.messages


def _turns(system: str | None, user: str) -> list[Json]:
    first = [{"role": "system", "content": system}] if system else []
    return [*first, {"role": "user", "content": user}]


def _key(body: Json) -> str:
    """A hash of the request, but for what does not change the answer's tokens."""
    return digest({k: v for k, v in body.items() if k not in ("max_tokens", "return_token_ids")})


def _usable(slot: Slot, body: Json) -> Json | None:
    """The request's stored reply. Under another budget only a greedy one that ended is the same.

    To keep the short sampled answers and draw the long ones again would favour short ones.
    """
    record, budget = slot.read(), body.get("max_tokens")
    if not record or "reply" not in record:
        return None
    reply = record["reply"]
    has_ended = reply["finish"] == "stop" and reply["length"] <= (budget or 0)
    is_same = record["budget"] == budget or (has_ended and body.get("temperature") == 0)
    return record if is_same else None
