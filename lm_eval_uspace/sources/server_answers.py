"""Get a server's completions for a run: read the stored ones, and request the others.

`ServerSource` hands its requests to `ServerAnswers`, which sends them in parallel, stores each
completion at once, and watches for signs of a bad setup. `CompletionReuse` finds the completions
that other runs have already paid for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from lm_eval_uspace.model.leaks import find_thinking_marker, marker_of_opened_block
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

# With the option replay=, local weights replay each answer. This many answers are requested and
# replayed first. If the weights do not match the server, the run stops before the rest are sent.
_FIRST_REPLAY_BATCH_SIZE = 8
# The length in tokens of the shortest answer that is not empty: one token and the stop token.
_SHORTEST_ANSWER = 2


class ServerAnswers:
    """Gets the completions that answer requests.

    Args:
        builder: Builds and sends the requests.
        reader: Splits a completion into its thinking and its answer.
        is_replayed: Whether local weights will replay the answers. A replay supplies any signals
            that a completion lacks.

    Attributes:
        store: Where completions are kept. `ServerSource` replaces the initial store with one for
            its run, as soon as the run is known.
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
        """Get each request's completion, from the store or the server, and yield its trace.

        Args:
            make_traces: Turns completions into traces, with or without a replay.
            monitor: Shows the progress, and stops the run if its first answers are all unusable.
        """

        def failed_before(request: AnswerRequest) -> bool:
            if request.reuse:  # Its completion is stored, so it will not be sent.
                return False
            return self.store.has_failed(request, self.builder.body(setup, request))

        # Requests that failed before come last, so that they cannot hold up the others.
        ordered = sorted(requests, key=failed_before)
        first_batch_size = _FIRST_REPLAY_BATCH_SIZE if self.is_replayed else 0
        first_batch, main_batch = ordered[:first_batch_size], ordered[first_batch_size:]
        for batch in (first_batch, main_batch):
            yield from make_traces(self._completions(setup, batch, monitor))

    def _completions(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> Iterator[tuple[AnswerRequest, ItemCompletion]]:
        """Yield the stored completions, and then the others as the server sends them."""
        # `request.reuse` is set if a completion is stored. The caller resets it to None when it
        # saves the trace, so both lists must be made before the first yield.
        stored = [request for request in requests if request.reuse]
        to_send = [request for request in requests if not request.reuse]
        for request in stored:
            completion = self._get_completion(setup, request)
            yield request, self._item_completion(setup, request, completion)
        if not to_send:
            return

        self.builder.prepare(setup, to_send)  # Checks the server once, before the threads start.
        may_stop_early = self._may_stop_early(to_send)

        def send(request: AnswerRequest) -> Completion:
            completion = self._get_completion(setup, request)
            if may_stop_early and not monitor.has_usable_answer:
                self._check_usable(monitor, setup, request, completion)
            return completion

        with monitor.progress_bar(len(to_send)):
            for request, completion in self.builder.server.map_concurrently(to_send, send):
                monitor.add_tokens(completion.length)
                monitor.finish_one()
                yield request, self._item_completion(setup, request, completion)

    def _may_stop_early(self, to_send: Sequence[AnswerRequest]) -> bool:
        """Return whether to stop with an error if the first answers are all unusable."""
        first = to_send[0]  # All requests come from the same caller: a run, a baseline or `ask`.
        if first.cell is None:
            # `ask` has no cell to store its answers in, so an error would lose them.
            return False
        is_baseline_sample = first.sample is not None
        if is_baseline_sample:  # Only a run's own answers are checked.
            return False
        # The run would stop after `MAX_UNUSABLE_FROM_SERVER` answers, with up to `num_concurrent`
        # more requests already sent. In a run smaller than this sum, stopping saves no money.
        sent_before_stop = MAX_UNUSABLE_FROM_SERVER + self.builder.server.num_concurrent
        return len(to_send) >= sent_before_stop

    def _check_usable(
        self,
        monitor: GenerationMonitor,
        setup: Setup,
        request: AnswerRequest,
        completion: Completion,
    ) -> None:
        """Pass an answer to the monitor, which raises if the first answers are all unusable."""
        if self.is_replayed and not completion.length:
            # A length of 0 means that the server gave no token count. The replay will count the
            # tokens, so use a placeholder that keeps the answer from looking empty.
            completion = replace(completion, length=_SHORTEST_ANSWER)
        stops = setup.generation.stop_strings[request.item.kind]
        trace = self.reader.trace(completion, request.task, request.seed, request.item, stops)
        if trace.failure_status == "truncated" and _is_for_builtin_task(setup):
            return  # A built-in task grades truncated answers too, so they must not stop its run.
        monitor.check_server_answer(trace)

    def _get_completion(self, setup: Setup, request: AnswerRequest) -> Completion:
        """Return the request's stored completion, or else ask the server and store the result."""
        body = self.builder.body(setup, request)
        send = partial(self.builder.checked_completion, setup)
        return self.store.get(request, body, is_greedy=setup.generation.is_greedy, send=send)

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
        """Warn about missing signals right away, before the user has paid for all the answers."""
        if completion.is_void:
            return
        consequence = (
            "The replay computes them" if self.is_replayed else "Those scores are left out"
        )
        # `lacks` maps each missing signal to the reason. The log shows each message only once.
        for reason in set(completion.lacks.values()):
            self.log.warning(f"An answer lacks the data for some scores: {reason}. {consequence}.")

    def _check_undeclared_thinking(self, completion: Completion, *, has_stops: bool) -> None:
        """Raise or warn if the model thinks, but `--model_args` lacks the settings for thinking."""
        # The user has declared how the model thinks by setting `thinking` or a marker.
        is_declared = self.reader.thinking is not None or self.reader.marker is not None
        if is_declared or not self.reader.split(completion).thinks:
            return
        if has_stops and _thinking_began_in_prompt(completion.content):
            raise UspaceError(
                "This model's chat template starts the thinking in the prompt. A stop string "
                "could end the text during the thinking, which would then be taken for the answer. "
                "Add thinking=True to --model_args."
            )
        hit_budget = completion.finish == "length"
        if not hit_budget:
            return
        # If the server's traits say that the model thinks, the run already has a thinking model's
        # default budget and sampling, and the advice below would not help.
        if not self.builder.traits.thinks:
            self.log.warning(
                "This model thinks, and an answer hit the budget. Add thinking=True to "
                "--model_args for a thinking model's budget and sampling, or set max_gen_toks."
            )


def _is_for_builtin_task(setup: Setup) -> bool:
    # `form` says how to interpret an item's prompt. It is "user" for our tasks, and "task",
    # "messages" or "raw" for built-in tasks.
    return setup.form != "user"


def _thinking_began_in_prompt(content: str) -> bool:
    """Return whether a text ends a thinking block without opening it: "Hm.</think>Paris"."""
    has_thinking = bool(find_thinking_marker(content))
    opens_the_block = bool(marker_of_opened_block(content))  # With a tag such as `<think>`.
    return has_thinking and not opens_the_block


class CompletionReuse(ReusePolicy):
    """The policy for a server: a stored completion is reused for any request with the same body."""

    def __init__(self, answers: ServerAnswers) -> None:
        self.answers = answers

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether the trace answers the request.

        `trace.problem` is set if the server delivered an incomplete answer. The request is then
        sent again.
        """
        return not trace.problem and super().accepts(setup, request, cell, trace)

    def can_reuse(self, run: Run, other: Run) -> bool:
        """Return whether the run `other` got its answers from a server.

        No other setting is compared, since each completion is stored under a hash of its request.
        """
        return isinstance(other.settings.engine, ServerSettings)

    def plan(self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]) -> ReusePlan | None:
        """Return a plan to use the first stored completion of this same request, if any.

        `take_from` also copies the completion that it finds into the request's own cell. The plan's
        `step` says how the trace is then made: by a replay, or from the completion alone ("copy").
        """
        body = self.answers.builder.body(setup, request)
        for cell in cells:
            if self.answers.store.take_from(cell, request, body, setup.generation.is_greedy):
                return ReusePlan(cell, step="replay" if self.answers.is_replayed else "copy")
        return None
