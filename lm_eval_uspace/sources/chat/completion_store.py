"""A server's replies in a run folder. Each is stored under its request as soon as it arrives."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict

from lm_eval_uspace.sources.chat.completion import BadCompletionError, Completion
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, locked
from lm_eval_uspace.utils.redaction import hide_secrets

SHELF, FOREIGN_SHELF = "replies", "replies-of-other-models"
_BUDGET_FIELDS = ("max_tokens", "max_completion_tokens")


class CompletionStore:
    """A run's replies. It keeps them to the one model and provider that gave the first.

    Without a run, as for `ask`, a request has no slot and nothing is stored.
    """

    def __init__(self, run: Run | None = None) -> None:
        self._run, self._lock = run, threading.Lock()
        self.author: str = run.manifest["server"].get("served_model", "") if run else ""

    def get(
        self, request: AnswerRequest, body: Json, is_greedy: bool, ask: Callable[[Json], Completion]
    ) -> Completion:
        """The reply to a request, which is paid for only if no process has stored it."""
        artifact = request.artifact(SHELF, key := _request_key(body))
        with (
            locked(artifact.path.with_name(f".{artifact.path.stem}.lock"))
            if artifact
            else nullcontext()
        ):
            if artifact and (stored := self._read(artifact, body, is_greedy)):
                return stored
            try:
                reply = ask(body)
            except BadCompletionError:
                if artifact and not artifact.path.exists():
                    artifact.write({"failed": True})
                raise
            is_admitted = self._admits(reply)
            _save(
                artifact if is_admitted else request.artifact(FOREIGN_SHELF, key),
                request,
                body,
                reply,
            )
        if not is_admitted:
            raise self._refusal(reply)
        return reply

    def take_from(
        self, cell: Cell, request: AnswerRequest, body: Json, is_greedy: bool
    ) -> Completion | None:
        """The reply that a cell holds to this request, if any. The request's own cell gets it."""
        own = request.artifact(SHELF, key := _request_key(body))
        reply = self._read(cell.artifact(SHELF, request.item.id, key), body, is_greedy)
        if reply and own and not self._read(own, body, is_greedy):
            _save(own, request, body, reply)
        return reply

    def has_failed(self, request: AnswerRequest, body: Json) -> bool:
        artifact = request.artifact(SHELF, _request_key(body))
        return "failed" in (artifact and artifact.read() or {})

    def _read(self, artifact: Artifact, body: Json, is_greedy: bool) -> Completion | None:
        """Under another budget, only a greedy reply that ended is the same.

        To keep the short sampled answers and draw the long ones again would favour short ones.
        """
        record, budget = artifact.read(), _budget(body)
        if not record or "reply" not in record or (reply := Completion(**record["reply"])).problem:
            return None
        has_ended = reply.finish == "stop" and 0 < reply.length <= (budget or 0)
        is_same = record["budget"] == budget or (has_ended and is_greedy)
        return reply if is_same and self._admits(reply) else None

    def _admits(self, reply: Completion) -> bool:
        if not self._run:  # Each reply of `ask` stands alone, and says whose it is.
            return True
        with self._lock:
            # A name without a provider gives way to the first that has one.
            if reply.model and self.author in ("", reply.model):
                self.author = reply.author
                self._note({"served_model": self.author})
            return not reply.model or reply.author == self.author

    def _refusal(self, reply: Completion) -> UspaceError:
        """The error for a reply that is not admitted. The manifest then names its author too."""
        with self._lock:
            self._note({"refused_replies_of": reply.author})
        return UspaceError(
            f"The earlier replies were of {self.author}, but now one is of {reply.author}. A run "
            "must not mix them, so it stops, and keeps every reply. Serve the first again and "
            "repeat the command, or choose another run_dir. On a router, name one provider in "
            "extra_body."
        )

    def _note(self, fields: Json) -> None:
        assert self._run
        self._run.note({"server": self._run.manifest["server"] | fields})


def _request_key(body: Json) -> str:
    """A hash of the request, but for what does not change the answer's tokens."""
    left_out = (*_BUDGET_FIELDS, "return_token_ids")
    fields = {name: value for name, value in body.items() if name not in left_out}
    return digest(hide_secrets(fields) | {"model": body["model"], "messages": body["messages"]})


def _budget(body: Json) -> int | None:
    return next((body[name] for name in _BUDGET_FIELDS if name in body), None)


def _save(artifact: Artifact | None, request: AnswerRequest, body: Json, reply: Completion) -> None:
    if artifact:
        artifact.write({"id": request.item.id, "budget": _budget(body), "reply": asdict(reply)})
