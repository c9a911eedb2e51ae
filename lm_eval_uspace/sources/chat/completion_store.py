"""Storage for a server's completions in a run folder, so that no usable one is paid for twice.

Each completion is saved as an artifact of its cell as soon as it arrives. An item has one such
file, with the record `{"id": item id, "budget": budget, "reply": completion}`, or with
`{"failed": true}` if the request failed. The file also stores a *key*, a hash of the request's
body. `Artifact.read` returns the record only if that key matches the current request.
"""

import json
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict

from lm_eval_uspace.sources.chat.completion import BadCompletionError, Completion
from lm_eval_uspace.sources.chat.dialects import BUDGET_FIELDS, request_budget
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, file_lock
from lm_eval_uspace.utils.redaction import hide_secrets

REPLIES = "replies"
"""The folder within a cell that holds its completions. Stored files call a completion a "reply"."""
FOREIGN_REPLIES = "replies-of-other-models"
"""The folder for a completion that another model wrote. It is saved but not used."""


class CompletionStore:
    """The completions of one run. Several threads and processes may use it at once.

    A server can change its model during a run. So the store admits only completions by the same
    *author* (model and provider) as the first one.

    Without a run, as for `ask`, nothing is stored and every author is admitted.
    """

    def __init__(self, run: Run | None = None) -> None:
        self._run = run
        self._lock = threading.Lock()
        # The run's author. It is "" as long as no completion has named a model.
        self.author: str = run.manifest["server"].get("served_model", "") if run else ""

    def get(
        self,
        request: AnswerRequest,
        body: Json,
        is_greedy: bool,
        send: Callable[[Json], Completion],
    ) -> Completion:
        """Return the request's stored completion, or else send the request and store the result.

        Args:
            request: The request, which says in which cell its completion belongs.
            body: What is sent to the server.
            is_greedy: Whether decoding is greedy, so that the request always gets the same answer.
            send: Sends a body to the server.

        Raises:
            UspaceError: If the completion has another author. It is stored separately first.
        """
        key = _request_key(body)
        artifact = request.artifact(REPLIES, key)  # None if the request has no cell, as for `ask`.
        with _lock_for(artifact):
            stored = self._read(artifact, body, is_greedy) if artifact else None
            if stored:
                return stored
            try:
                completion = send(body)
            except BadCompletionError:
                # The item's file may hold an earlier completion, such as one with another budget.
                # That completion was paid for, so the failure record must not replace it.
                if artifact and not artifact.path.exists():
                    artifact.write({"failed": True})
                raise
            if not self._admit_author(completion):
                _save(request.artifact(FOREIGN_REPLIES, key), request, body, completion)
                self._record_refused_author(completion)
                raise self._other_author_error(completion)
            _save(artifact, request, body, completion)
            return completion

    def take_from(
        self, cell: Cell, request: AnswerRequest, body: Json, is_greedy: bool
    ) -> Completion | None:
        """Look for the request's completion in another cell, and return None if it is not there.

        If one is found, it is also copied into the request's own cell, unless that cell already
        holds a reusable completion.
        """
        key = _request_key(body)
        completion = self._read(cell.artifact(REPLIES, request.item.id, key), body, is_greedy)
        destination = request.artifact(REPLIES, key)
        if completion and destination and not self._read(destination, body, is_greedy):
            _save(destination, request, body, completion)
        return completion

    def has_failed(self, request: AnswerRequest, body: Json) -> bool:
        """Return whether this request failed before. Such requests are retried after all others."""
        artifact = request.artifact(REPLIES, _request_key(body))
        record = artifact.read() if artifact else None
        return record is not None and "failed" in record

    def _read(self, artifact: Artifact, body: Json, is_greedy: bool) -> Completion | None:
        """Return the stored completion if it can be reused for this request, or else None.

        A completion that was requested with another budget is reused only if it is greedy and ended
        within the new budget. Sampled completions are never reused across budgets: keeping the
        short ones while sampling the truncated ones again would bias the run towards short answers.
        """
        record = artifact.read()
        if not record or "reply" not in record:
            return None
        completion = Completion(**record["reply"])
        if completion.problem:  # It is unusable, for example because the server cut the prompt.
            return None
        budget = request_budget(body)
        if record["budget"] != budget:
            if budget is None:  # The new request sets no budget to compare the length with.
                return None
            # `completion.length` is 0 if the length is unknown.
            ended_within_budget = completion.finish == "stop" and 0 < completion.length <= budget
            if not (is_greedy and ended_within_budget):
                return None
        # The author is checked here too, since `take_from` can read another run's completions. If
        # this run has no author yet, such a completion sets it.
        return completion if self._admit_author(completion) else None

    def _admit_author(self, completion: Completion) -> bool:
        """Return whether the completion has the run's author.

        The first completion that names a model sets the run's author.
        """
        if not self._run:  # `ask` has no run whose answers could be mixed.
            return True
        if not completion.model:  # A blocked prompt, for example, names no model.
            return True
        with self._lock:
            if completion.author == self.author:
                return True
            if self._may_set_author_from(completion):
                self._claim_authorship(completion)
            return completion.author == self.author

    def _may_set_author_from(self, completion: Completion) -> bool:
        """Return whether the run's author is unknown, or is this model without a provider.

        An author is written as "my-model", or with its provider as "my-model (Acme)". A run's
        author may change from the first form to the second.
        """
        return self.author in ("", completion.model)

    def _claim_authorship(self, completion: Completion) -> None:
        """Set the run's author to the completion's, unless another process has set it first."""
        assert self._run
        with self._run.locked_manifest() as manifest:
            # Read the author again under the lock, in case another process has just set it.
            self.author = manifest["server"].get("served_model", "")
            if self._may_set_author_from(completion):
                self.author = completion.author
                # `note` updates the manifest and saves it.
                self._run.note({"server": manifest["server"] | {"served_model": self.author}})

    def _record_refused_author(self, completion: Completion) -> None:
        """Note in the manifest that a completion by another author was refused."""
        assert self._run
        with self._lock:
            record_server_in_manifest(self._run, {"refused_replies_of": completion.author})

    def _other_author_error(self, completion: Completion) -> UspaceError:
        """Return the error that stops the run when a completion has another author."""
        return UspaceError(
            f"The earlier answers came from {self.author}, but a new one came from "
            f"{completion.author}. A run must not mix models, so it has stopped. Every answer is "
            "kept. Serve the earlier model again and repeat the command, or choose another "
            "run_dir. On a router, name one provider in extra_body."
        )


def record_server_in_manifest(run: Run, fields: Json) -> None:
    """Add fields to the manifest's `server` section, keeping those from other processes."""
    with run.locked_manifest() as manifest:
        run.note({"server": manifest.get("server", {}) | fields})


def stored_completion(cell: Cell, item_id: str) -> Completion | None:
    """Return the completion that a cell holds for an item, whichever request it answers."""
    path = cell.artifact(REPLIES, item_id, key="").path  # The path does not depend on the key.
    try:
        return Completion(**json.loads(path.read_bytes())["reply"])
    except (OSError, ValueError, KeyError, TypeError):
        # The file is missing or damaged, or it records a failed request.
        return None


def _lock_for(artifact: Artifact | None) -> AbstractContextManager[object]:
    """Return a file lock, so that two processes do not send the artifact's request at once."""
    if artifact is None:
        return nullcontext()
    return file_lock(artifact.path.with_name(f".{artifact.path.stem}.lock"))


def _request_key(body: Json) -> str:
    """Return a hash of a request, without its budget and `return_token_ids`.

    `_read` checks the budget separately, and `return_token_ids` does not affect the answer.

    Secrets are masked, so that the stored completions are still found after an API key changes. The
    model and the messages are never masked, even if they look like secrets, since two different
    prompts could otherwise get the same key.
    """
    left_out = (*BUDGET_FIELDS, "return_token_ids")
    fields = {name: value for name, value in body.items() if name not in left_out}
    return digest(hide_secrets(fields) | {"model": body["model"], "messages": body["messages"]})


def _save(
    artifact: Artifact | None, request: AnswerRequest, body: Json, completion: Completion
) -> None:
    """Store a completion, unless there is no artifact to store it in."""
    if artifact:
        record = {
            "id": request.item.id,
            "budget": request_budget(body),
            "reply": asdict(completion),
        }
        artifact.write(record)
