"""A server's replies in a run folder. Each is stored under its request as soon as it arrives."""

import threading
from dataclasses import asdict

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.hiding import hide_secrets
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.slot import Slot

SHELF, FOREIGN_SHELF = "replies", "replies-of-other-models"
_BUDGET_FIELDS = ("max_tokens", "max_completion_tokens")


def request_key(body: Json) -> str:
    """A hash of the request, but for what does not change the answer's tokens."""
    left_out = (*_BUDGET_FIELDS, "return_token_ids")
    fields = {name: value for name, value in body.items() if name not in left_out}
    return digest(hide_secrets(fields) | {"model": body["model"], "messages": body["messages"]})


def save_reply(slot: Slot, item_id: str, body: Json, completion: Completion) -> None:
    slot.write({"id": item_id, "budget": _budget(body), "reply": asdict(completion)})


def stored_reply(slot: Slot, body: Json, *, is_greedy: bool) -> Completion | None:
    """The request's stored reply. Under another budget only a greedy one that ended is the same.

    To keep the short sampled answers and draw the long ones again would favour short ones.
    """
    record, budget = slot.read(), _budget(body)
    if not record or "reply" not in record or (reply := Completion(**record["reply"])).problem:
        return None
    has_ended = reply.finish == "stop" and 0 < reply.length <= (budget or 0)
    return reply if record["budget"] == budget or (has_ended and is_greedy) else None


def _budget(body: Json) -> int | None:
    return next((body[name] for name in _BUDGET_FIELDS if name in body), None)


class Authorship:
    """Keeps a run to the one model and provider that gave its first reply."""

    def __init__(self, run: Run | None = None) -> None:
        self._run, self._lock = run, threading.Lock()
        self.author: str = run.manifest["server"].get("served_model", "") if run else ""

    def admits(self, reply: Completion) -> bool:
        with self._lock:
            # Release 0.2 noted the model alone.
            if reply.model and self.author in ("", reply.model):
                self.author = reply.author
                self._note({"served_model": self.author})
            return not reply.model or reply.author == self.author

    def refusal(self, reply: Completion) -> UspaceError:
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
        if self._run:
            self._run.note({"server": self._run.manifest["server"] | fields})
