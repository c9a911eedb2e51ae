"""A model behind a server, filling a run folder. Each reply is stored as it arrives."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.model.leaks import opened_block, thinking_marker
from lm_eval_uspace.model.options import OPTION_NAMES, Options, refuse_unknown
from lm_eval_uspace.model.sampling import SAMPLING_KEYS, Generation
from lm_eval_uspace.progress import Progress
from lm_eval_uspace.sources.chat.answers import Answer, Tracer, WithoutWeights
from lm_eval_uspace.sources.chat.client import ARGS, KEY, Server
from lm_eval_uspace.sources.chat.completion import TOP, BadReplyError, Completion
from lm_eval_uspace.sources.chat.reading import Reading
from lm_eval_uspace.sources.requests import Requests
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.slot import Slot
from lm_eval_uspace.store.streams import stream_seed

logger = logging.getLogger(__name__)

SHELF = "replies"
# With replay=, only this many are asked for until the replay is seen to match the server.
TRIED_FIRST = 8
_OF_REQUESTS = (*SAMPLING_KEYS, "max_gen_toks", "think_budget")
_OF_THINKING = ("thinking", "think_end_token", "chat_template_args")
_FROM_LM_EVAL = ("batch_size", "max_batch_size", "device", "trust_remote_code")
_SECRETS = ("api_key", "key", "auth_token", "header")


@dataclass(frozen=True, eq=False)
class _Wanted:
    cell: Cell
    item: Item
    body: Json

    @property
    def slot(self) -> Slot:
        """Its key is the request, but for what does not change the answer's tokens."""
        kept = {k: v for k, v in self.body.items() if k not in ("max_tokens", "return_token_ids")}
        return self.cell.slot(SHELF, self.item.id, digest(kept))


class ServerModel:
    """Built from `--model_args`. What is not the server's goes to the weights of `replay`."""

    def __init__(self, replay: Any = None, top_logprobs: int | None = TOP, **args: Any) -> None:
        if secret := [name for name in _SECRETS if name in args]:
            raise UspaceError(f"lm-eval stores --model_args. Drop {secret[0]}, and set {KEY}.")
        if "pretrained" in args:
            raise UspaceError("Name the server's model with model=, and its weights with replay=.")
        self.server = Server(**{name: args.pop(name) for name in ARGS if name in args})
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
        self.reading = Reading(self.options.thinking, marker if isinstance(marker, str) else None)
        self.recorder = None
        if replay is not None:
            from lm_eval_uspace.sources.recorder import Recorder  # Only now is torch needed.

            weights = {k: v for k, v in args.items() if k not in _OF_REQUESTS}
            self.recorder = Recorder("api", pretrained=replay, engine=self.engine, **weights)
        else:
            self._refuse_others(args)
        self._said: set[str] = set()

    @classmethod
    def reopen(cls, run: Run, **changes: Any) -> tuple["ServerModel", Requests]:
        """The address is never taken from the folder, which may be someone else's."""
        if "base_url" not in changes:
            raise UspaceError(
                f"{run.path} was answered by a server. Name it again, with --model_args "
                "base_url=URL."
            )
        stored, engine = run.manifest["server"], run.engine
        args = {
            name: engine[name] for name in ("model", "extra_body", "top_logprobs", *_OF_THINKING)
        }
        model = cls(**args | {name: changes[name] for name in ARGS if name in changes})
        if model.engine != engine:
            raise UspaceError(
                f"{run.path} was answered by {engine['model']}, as it was asked then."
            )
        requests = Requests(
            Generation(**run.settings["generation"]), stored["system"], stored["form"]
        )
        return model, requests

    @property
    def engine(self) -> Json:
        """The address is not among it, since a cluster gives each job another."""
        own = {"name": "api", "model": self.server.model, "extra_body": self.server.extra_body}
        thinking = {name: getattr(self.options, name) for name in _OF_THINKING}
        return {**own, "top_logprobs": self.top_logprobs, **thinking}

    def facts(self, requests: Requests) -> dict[str, str]:
        generation, thinking = requests.generation, self.options.thinking
        return {
            "model": f"{self.server.model} at {self.server.base_url}",
            "in flight": f"{self.server.num_concurrent} requests",
            "thinking": {None: "as each reply shows", True: "yes", False: "no"}[thinking],
            "sampling": generation.sampling_text(),
            "budget": ", ".join(f"{n} tokens on {kind}" for kind, n in generation.budgets.items()),
            "replay": self.recorder.spec.name if self.recorder else "none; replay=WEIGHTS adds it",
        }

    def body(self, messages: list[Json], fields: Json) -> Json:
        asks = self.top_logprobs is not None
        more = {
            "logprobs": asks or None,
            "top_logprobs": self.top_logprobs or None,
            "chat_template_kwargs": self.options.chat_template_args,
            # It is vLLM's field, and hosts of closed models refuse what they do not know.
            "return_token_ids": bool(self.recorder) or None,
        }
        return self.server.body(messages, more | fields)

    def tracer(self, requests: Requests) -> Tracer:
        reading = replace(self.reading, verbatim=requests.form != "user")
        if not self.recorder:
            settings = {**requests.settings(), "engine": self.engine}
            return WithoutWeights(self.server.model, settings, reading)
        from lm_eval_uspace.model.prompter import Setup
        from lm_eval_uspace.sources.chat.replay import Replaying

        self.recorder.refresh()
        setup = Setup.choose(self.recorder.spec, {}, requests.system)
        generation = replace(requests.generation, stop_tokens=setup.generation.stop_tokens)
        return Replaying(self.recorder, replace(setup, generation=generation), reading)

    def record(
        self, run: Run, tracer: Tracer, requests: Requests, wanted: Mapping[Cell, Sequence[Item]]
    ) -> None:
        """Give each item a trace in its cell. No reply that a run beside it has is asked again."""
        self._note_server(run, requests)
        missing = [
            one for cell, items in wanted.items() for one in self._missing(cell, items, requests)
        ]
        # Those that failed before come last, so that they cannot hold up the others.
        missing.sort(key=lambda one: "failed" in (one.slot.read() or {}))
        first = TRIED_FIRST if self.recorder else 0
        left = sum(
            self._fill(run, tracer, requests, part) for part in (missing[:first], missing[first:])
        )
        if left:
            cause = self.server.last_failure or "the replay ran out of memory"
            raise UspaceError(
                f"{left:,} of {len(missing):,} answers are missing ({cause}). None of them is "
                "graded, and the rest are saved: the same command tries those alone, and "
                f"`uspace report {run.path}` shows the rest."
            )

    def _missing(self, cell: Cell, items: Sequence[Item], requests: Requests) -> list[_Wanted]:
        cell.plan(item.id for item in items)
        missing = []
        for item in [item for item in items if not cell.recover(item, None)]:
            fields = requests.fields(item, stream_seed(cell.seed, cell.task, item.id))
            missing.append(_Wanted(cell, item, self.body(requests.messages(item), fields)))
        task, seed = cell.path.parents[1].name, cell.path.name
        shelves = sorted(cell.path.parents[4].glob(f"[!.]*/traces/{task}/*/{seed}/{SHELF}"))
        stored = sum(_find_reply(one, shelves) for one in missing)
        message = "%s, seed %d: %d to ask for, %d from stored replies, %d already done."
        counts = len(missing) - stored, stored, len(items) - len(missing)
        logger.info(message, cell.task, cell.seed, *counts)
        return missing

    def _fill(self, run: Run, tracer: Tracer, requests: Requests, wanted: list[_Wanted]) -> int:
        """Returns how many are still missing."""
        to_ask = [one for one in wanted if not _stored(one, one.slot)]
        done: set[tuple[Cell, str]] = set()

        def save(cell: Cell, some: list[_Wanted]) -> None:
            for trace in tracer.traces(run, cell, self._answers(run, requests, some)):
                cell.write(trace)
                done.add((cell, trace.item_id))

        if to_ask:
            with Progress("Asking", len(to_ask)) as bar:
                for one, completion in self.server.each(to_ask, self._ask):
                    bar.add_tokens(completion.length)
                    bar.finish_one()
                    self._look_at(completion, run, requests, one.item)
                    if not self.recorder:  # A replay is far faster in batches.
                        save(one.cell, [one])
        for cell in dict.fromkeys(one.cell for one in wanted):
            save(cell, [o for o in wanted if o.cell == cell and (cell, o.item.id) not in done])
        return len(wanted) - len(done)

    def _ask(self, wanted: _Wanted) -> Completion:
        try:
            completion = self.server.complete(wanted.body)
        except BadReplyError:
            wanted.slot.write({"failed": True})
            raise
        budget = wanted.body.get("max_tokens")
        wanted.slot.write({"id": wanted.item.id, "budget": budget, "reply": asdict(completion)})
        return completion

    def _answers(self, run: Run, requests: Requests, wanted: list[_Wanted]) -> Iterator[Answer]:
        for one in wanted:
            if record := _stored(one, one.slot):
                completion, item = Completion(**record["reply"]), one.item
                self._look_at(completion, run, requests, item)
                messages = requests.messages(item) if requests.form == "messages" else None
                where = f"item {item.id} of {one.cell.task}"
                yield Answer(
                    item, completion, where, messages, requests.generation.stop_strings[item.kind]
                )

    def _look_at(self, completion: Completion, run: Run, requests: Requests, item: Item) -> None:
        """Says at the first reply what would otherwise show only after all are paid for."""
        for reason in set(completion.lacks.values()) if completion.length else ():
            fix = "The replay gives them" if self.recorder else "Those scores are left out"
            self._warn(f"Some scores cannot come from a reply: {reason}. {fix}.")
        served = run.manifest["server"].get("served_model")
        if not served:
            run.note({"server": {**run.manifest["server"], "served_model": completion.model}})
        elif completion.model != served:
            self._warn(
                f"A reply is of {completion.model}, but earlier ones were of {served}. If these "
                "are other weights, the run mixes them: start again with another run_dir."
            )
        if self.reading != Reading() or not self.reading.split(completion)[0]:
            return
        is_lone = thinking_marker(completion.content) and not opened_block(completion.content)
        if is_lone and requests.generation.stop_strings[item.kind]:
            raise UspaceError(
                "This model's prompt opens its thinking, so a reply that is cut short does not "
                "show it, and a stop string would fire there. Add thinking=True to --model_args."
            )
        if completion.finish == "length":
            self._warn(
                "This model thinks, and an answer hit the budget. Add thinking=True to "
                "--model_args for a thinking model's budget and sampling, or set max_gen_toks."
            )

    def _note_server(self, run: Run, requests: Requests) -> None:
        before = run.manifest.get("server", {})
        if before.get("base_url", self.server.base_url) != self.server.base_url:
            self._warn(
                f"{run.path} has answers from {before['base_url']}, and they are kept. If "
                f"{self.server.model} is another model at this address, choose another run_dir."
            )
        now = {"base_url": self.server.base_url, "system": requests.system, "form": requests.form}
        run.note({"server": before | now})

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)

    def _refuse_others(self, args: Json) -> None:
        known = (*_OF_REQUESTS, *_OF_THINKING, *_FROM_LM_EVAL)
        others = [
            name for name in args if name not in known and (name, args[name]) != ("lens", "off")
        ]
        if of_weights := [name for name in others if name in (*OPTION_NAMES, "dtype", "profile")]:
            raise UspaceError(
                f"{of_weights[0]} is for the weights. Add replay=WEIGHTS, or drop it."
            )
        refuse_unknown(others, (*known, *ARGS, "replay", "top_logprobs", "run_dir"), "--model_args")
        if isinstance(self.options.think_end_token, int):
            raise UspaceError("Without replay=WEIGHTS, give think_end_token as text, not as an id.")


def _stored(wanted: _Wanted, slot: Slot) -> Json | None:
    """Under another budget only a greedy answer that ended is the same one.

    To keep the short sampled answers and draw the long ones again would favour short ones.
    """
    record, budget = slot.read(), wanted.body.get("max_tokens")
    if not record or "reply" not in record:
        return None
    reply = record["reply"]
    has_ended = reply["finish"] == "stop" and reply["length"] <= (budget or 0)
    is_same = record["budget"] == budget or (has_ended and wanted.body.get("temperature") == 0)
    return record if is_same else None


def _find_reply(wanted: _Wanted, shelves: list[Path]) -> bool:
    own = wanted.slot
    if _stored(wanted, own):
        return True
    others = (Slot(shelf / own.path.name, own.key) for shelf in shelves)
    if record := next(filter(None, map(partial(_stored, wanted), others)), None):
        own.write(record)
    return bool(record)
