"""Get a server's completions for a run: from the run folder if they are stored, or else anew.

`ServerSource` hands its requests to `ServerAnswers`. That sends them in parallel, stores each
completion at once, and watches for signs of a bad setup. `CompletionReuse` finds the completions
that other runs have already paid for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from lm_eval_uspace.model.leaks import marker_of_any_thinking, marker_of_opened_block
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.completion_store import CompletionStore
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.request_builder import RequestBuilder, conversation
from lm_eval_uspace.sources.chat.source import ItemCompletion, TraceMaker
from lm_eval_uspace.sources.monitor import MAX_UNUSABLE_FROM_SERVER, GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, RequestTraces, ReusePlan, ReusePolicy
from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError

# With replay=, only this many answers are requested until the replay is seen to match the server.
TRIAL_REQUESTS = 8
# The fewest tokens with which a trace is not taken to be empty: one, and the stop token.
_SHORTEST_ANSWER = 2


class ServerAnswers:
    """Gets the completions that answer requests.

    Args:
        builder: Builds and sends the requests.
        reader: Splits a completion into its thinking and its answer.
        is_replayed: Whether a replay follows, which makes up for what a completion lacks.

    Attributes:
        store: Where completions are kept. Until a run's store is put here, none are.
    """

    def __init__(
        self, builder: RequestBuilder, reader: CompletionReader, *, is_replayed: bool
    ) -> None:
        self.builder = builder
        self.reader = reader
        self.is_replayed = is_replayed
        self.store = CompletionStore()
        self.log = OnceLogger(__name__)

    def answer(
        self,
        make_traces: TraceMaker,
        setup: Setup,
        requests: Sequence[AnswerRequest],
        monitor: GenerationMonitor,
    ) -> RequestTraces:
        """Get each request's completion, from the store or the server, and yield its trace."""

        def failed_before(request: AnswerRequest) -> bool:
            if request.reuse:  # Its completion is stored, so it will not be sent.
                return False
            return self.store.has_failed(request, self.builder.body(setup, request))

        # Requests that failed before come last, so that they cannot hold up the others.
        ordered = sorted(requests, key=failed_before)
        trial_size = TRIAL_REQUESTS if self.is_replayed else 0
        # A replay raises an error on the first few if it does not match, before the rest are sent.
        for batch in (ordered[:trial_size], ordered[trial_size:]):
            yield from make_traces(self._completions(setup, batch, monitor))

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

        self.builder.prepare(setup, to_send)
        # The early stop at unusable answers is only for a run's own answers. It is not for a
        # baseline's samples, nor for `ask`, which has no cell and would lose what it has. All
        # requests of one call are alike in this, so the first stands for all.
        fills_a_run = to_send[0].cell is not None and to_send[0].sample is None
        # Stopping saves money only if some requests are still unsent. By the time that enough
        # unusable answers have arrived, `num_concurrent` more are in flight.
        has_unsent = len(to_send) >= MAX_UNUSABLE_FROM_SERVER + self.builder.server.num_concurrent
        may_stop_early = fills_a_run and has_unsent

        def send(request: AnswerRequest) -> Completion:
            completion = self._get_completion(setup, request)
            if may_stop_early and not monitor.has_usable_answer:
                self._check_usable(monitor, setup, request, completion)
            return completion

        # `is_fresh=False` turns off the monitor's check of local answers. `send` has its own.
        with monitor.progress_bar(len(to_send), is_fresh=False):
            for request, completion in self.builder.server.map_concurrently(to_send, send):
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
        if self.is_replayed and not completion.length:
            # An unknown length is no fault here, since the replay will count the tokens.
            completion = replace(completion, length=_SHORTEST_ANSWER)
        stops = setup.generation.stop_strings[request.item.kind]
        trace = self.reader.trace(completion, request.task, request.seed, request.item, stops)
        # A built-in task grades a truncated answer too, so there it is not unusable.
        is_builtin_task = setup.form != "user"
        if not (is_builtin_task and trace.failure_status == "truncated"):
            monitor.check_server_answer(trace)

    def _get_completion(self, setup: Setup, request: AnswerRequest) -> Completion:
        """Return the request's stored completion, or else ask the server and store the result."""
        body = self.builder.body(setup, request)
        send = partial(self.builder.checked_completion, setup)
        return self.store.get(request, body, setup.generation.is_greedy, send)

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
        consequence = "The replay gives them" if self.is_replayed else "Those scores are left out"
        # `lacks` maps each missing signal to the reason. The log shows each message only once.
        for reason in set(completion.lacks.values()):
            self.log.warning(f"Some scores cannot come from a reply: {reason}. {consequence}.")

    def _check_undeclared_thinking(self, completion: Completion, *, has_stops: bool) -> None:
        """Raise or warn if the model thinks, the user has not said so, and that does harm."""
        is_declared = self.reader.thinking is not None or self.reader.marker is not None
        if is_declared or not self.reader.split(completion).thinks:
            return
        # The content may have `</think>` but no `<think>`, which the chat template then wrote.
        content = completion.content
        closes_without_opening = marker_of_any_thinking(content) and not marker_of_opened_block(
            content
        )
        if has_stops and closes_without_opening:
            raise UspaceError(
                "This model's prompt opens its thinking, so a reply that is cut short does not "
                "show it, and a stop string would fire there. Add thinking=True to --model_args."
            )
        if completion.finish == "length" and not self.builder.traits.thinks:
            self.log.warning(
                "This model thinks, and an answer hit the budget. Add thinking=True to "
                "--model_args for a thinking model's budget and sampling, or set max_gen_toks."
            )


class CompletionReuse(ReusePolicy):
    """The policy for a server: a stored completion stands for any request with the same body."""

    def __init__(self, answers: ServerAnswers) -> None:
        self.answers = answers

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether the trace answers the request. One with a `problem` is asked again."""
        return not trace.problem and super().accepts(setup, request, cell, trace)

    def can_reuse(self, run: Run, other: Run) -> bool:
        """Return whether `other` asked a server.

        Its settings need no check, since each completion is stored under a hash of its request.
        """
        return isinstance(other.settings.engine, ServerSettings)

    def plan(self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]) -> ReusePlan | None:
        """Return a plan to use the first stored completion of this same request, if any."""
        body = self.answers.builder.body(setup, request)
        for cell in cells:
            if self.answers.store.take_from(cell, request, body, setup.generation.is_greedy):
                return ReusePlan(cell, "replay" if self.answers.is_replayed else "copy")
        return None
