"""Get a server's completions for a run: read the stored ones, and fetch the others.

`ServerAnswers` fetches completions in parallel, stores each one at once, and watches for signs of a
bad setup. `CompletionReuse` finds the completions that have already been paid for.

A *request* is an `AnswerRequest`: one answer that the caller wants. Its *body* is the JSON that is
sent to the server, unless a completion for that body is already stored.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lm_eval_uspace.model.leaks import find_thinking_marker, marker_of_opened_block
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.completion_store import CompletionStore
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.request_builder import RequestBuilder, conversation
from lm_eval_uspace.sources.chat.source import ItemCompletion, RequestCompletions, TraceMaker
from lm_eval_uspace.sources.monitor import MAX_UNUSABLE_FROM_SERVER, GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, RequestTraces, ReusePlan, ReusePolicy
from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError

# In a run with a replay, this many answers are replayed before any others are fetched. So if the
# replay shows that the local weights are not the server's model, little money has been spent.
_N_REPLAYED_FIRST = 8
# The length of the shortest ordinary answer: one token of text, and the stop token.
_SHORTEST_ANSWER_LENGTH = 2
# `Setup.form` says what a prompt holds. Only our tasks have the form "user", a plain user message.
_OUR_TASKS_FORM = "user"


class ServerAnswers:
    """Answers requests with a server's completions.

    Args:
        builder: Builds each request's body, and sends it through its client, `builder.server`.
        reader: Splits a completion into its thinking and its answer, and makes a trace of it.
        is_replayed: Whether local weights will replay the answers. A replay supplies any signals
            that a completion does not have.

    Attributes:
        store: Where completions are kept. The initial store belongs to no run and keeps nothing.
            `ServerSource` replaces it when a run is opened.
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
        """Yield (request, trace) for each request that gets an answer, in no fixed order.

        Args:
            make_traces: Turns completions into traces, with or without a replay.
            monitor: Shows the progress, and can abort a run in which no answer can be graded.
        """
        ordered = self._retries_last(setup, requests)
        n_first = _N_REPLAYED_FIRST if self.is_replayed else 0
        for group in (ordered[:n_first], ordered[n_first:]):
            yield from make_traces(self._stored_then_fetched(setup, group, monitor))

    def _retries_last(self, setup: Setup, requests: Sequence[AnswerRequest]) -> list[AnswerRequest]:
        """Return the requests, with those that met a server error in an earlier attempt last.

        Too many errors in a row abort the run, so such requests could otherwise block the others.
        """
        retries, others = [], []
        for request in requests:
            will_be_sent = request.reuse is None  # There is no stored completion to reuse.
            if will_be_sent and self.store.has_failed(request, self.builder.body(setup, request)):
                retries.append(request)
            else:
                others.append(request)
        return others + retries

    def _stored_then_fetched(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> RequestCompletions:
        """Yield (request, completion) for the stored completions, and then for the new ones."""
        # `request.reuse` is the plan to reuse a stored completion. Saving a trace resets it to
        # None, so both lists must be made before the first yield.
        stored = [request for request in requests if request.reuse is not None]
        to_fetch = [request for request in requests if request.reuse is None]
        for request in stored:
            completion = self._read_or_fetch(setup, request)
            self._check_for_bad_setup(setup, request, completion)
            yield request, _with_item(setup, request, completion)
        if to_fetch:
            yield from self._fetch_in_parallel(setup, to_fetch, monitor)

    def _fetch_in_parallel(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> RequestCompletions:
        """Yield (request, completion) as each completion arrives, and show the progress."""
        # Test what the server supports now, so that each worker thread does not repeat the tests.
        self.builder.prepare(setup, requests)
        can_abort = self._can_abort(requests)

        def fetch_in_worker(request: AnswerRequest) -> Completion:
            completion = self._read_or_fetch(setup, request)
            # An error raised in a worker ends the sending at once, even if the loop below is
            # waiting for a replay.
            if can_abort and not monitor.has_usable_answer:
                self._abort_if_none_can_be_graded(monitor, setup, request, completion)
            return completion

        server = self.builder.server
        with monitor.progress_bar(len(requests)):
            for request, completion in server.map_concurrently(requests, fetch_in_worker):
                monitor.add_tokens(completion.length)
                monitor.finish_one()
                self._check_for_bad_setup(setup, request, completion)
                yield request, _with_item(setup, request, completion)

    def _read_or_fetch(self, setup: Setup, request: AnswerRequest) -> Completion:
        """Return the request's stored completion, or else ask the server and store the result."""
        body = self.builder.body(setup, request)
        send_body = partial(self.builder.checked_completion, setup)
        return self.store.get(request, body, is_greedy=setup.generation.is_greedy, send=send_body)

    def _can_abort(self, requests: Sequence[AnswerRequest]) -> bool:
        """Return whether to give up on these requests if none of the first answers can be graded.

        The requests are all for a run's own answers, all for a baseline, or all from `ask`. Only a
        run's own answers are given up on.
        """
        is_from_ask = requests[0].cell is None  # `ask` stores nothing, so an error loses answers.
        is_for_baseline = requests[0].sample is not None
        if is_from_ask or is_for_baseline:
            return False
        # With fewer requests than are sent before the abort anyway, aborting saves no money.
        n_in_flight = self.builder.server.num_concurrent
        n_sent_before_abort = MAX_UNUSABLE_FROM_SERVER + n_in_flight
        return len(requests) >= n_sent_before_abort

    def _abort_if_none_can_be_graded(
        self,
        monitor: GenerationMonitor,
        setup: Setup,
        request: AnswerRequest,
        completion: Completion,
    ) -> None:
        """Count this answer, and raise if the first `MAX_UNUSABLE_FROM_SERVER` are all unusable.

        An answer is *unusable* if it is failed or void. A built-in task's truncated answers are not
        counted, because the task grades them.
        """
        is_token_count_unknown = completion.length == 0
        if self.is_replayed and is_token_count_unknown:
            # Without a token count, the answer would be judged unusable. The replay will supply the
            # count, so assume one for this check.
            completion = replace(completion, length=_SHORTEST_ANSWER_LENGTH)
        stop_strings = _stop_strings(setup, request)
        trace = self.reader.trace(
            completion, task=request.task, seed=request.seed, item=request.item, stops=stop_strings
        )
        is_builtin_task = setup.form != _OUR_TASKS_FORM
        if is_builtin_task and trace.failure_status == "truncated":
            return
        monitor.check_server_answer(trace)

    def _check_for_bad_setup(
        self, setup: Setup, request: AnswerRequest, completion: Completion
    ) -> None:
        """Warn or raise if a completion shows a bad setup, before more answers are paid for."""
        if not completion.is_void:  # A void completion holds no answer to score.
            self._warn_of_missing_signals(completion)
        user_configured_thinking = (
            self.reader.thinking is not None or self.reader.marker is not None
        )
        if not user_configured_thinking and self.reader.split(completion).thinks:
            self._check_unexpected_thinking(completion, _stop_strings(setup, request))

    def _warn_of_missing_signals(self, completion: Completion) -> None:
        """Warn of each reason why the completion has no values for some signal."""
        if self.is_replayed:
            consequence = "The replay computes those scores"
        else:
            consequence = "Those scores are left out"
        reason_by_signal = completion.lacks
        for reason in set(reason_by_signal.values()):
            self.log.warning(f"An answer lacks the data for some scores: {reason}. {consequence}.")

    def _check_unexpected_thinking(
        self, completion: Completion, stop_strings: Sequence[str]
    ) -> None:
        """Raise or warn if a completion with thinking shows that the run needs `thinking=True`."""
        if stop_strings and _thinking_began_in_prompt(completion.content):
            # This completion shows a risk to the run's other answers. If a stop string cuts one of
            # them before its marker, no tag is left to show that the text is thinking. With
            # `thinking=True`, such a text counts as failed, and is not graded as an answer.
            raise UspaceError(
                "This model's chat template starts the thinking in the prompt. A stop string "
                "could end the text during the thinking, which would then be taken for the answer. "
                "Add thinking=True to --model_args."
            )
        is_truncated = completion.finish == "length"
        # A run gets a thinking model's budget and sampling if the traits say that the model thinks.
        has_thinking_defaults = self.builder.traits.thinks
        if is_truncated and not has_thinking_defaults:
            self.log.warning(
                "This model thinks, and an answer hit the budget. Add thinking=True to "
                "--model_args for a thinking model's budget and sampling, or set max_gen_toks."
            )


def _stop_strings(setup: Setup, request: AnswerRequest) -> Sequence[str]:
    return setup.generation.stop_strings[request.item.kind]


def _with_item(setup: Setup, request: AnswerRequest, completion: Completion) -> ItemCompletion:
    """Bundle a completion with its item, and with the other facts needed to make its trace."""
    return ItemCompletion(
        item=request.item,
        completion=completion,
        where=request.name,  # Names the item in error messages.
        messages=conversation(setup, request),
        stops=_stop_strings(setup, request),
    )


def _thinking_began_in_prompt(content: str) -> bool:
    """Return whether a text has thinking but no opening tag, as in "Hm.</think>Paris"."""
    has_thinking = bool(find_thinking_marker(content))
    has_opening_tag = bool(marker_of_opened_block(content))
    return has_thinking and not has_opening_tag


class CompletionReuse(ReusePolicy):
    """Decides which stored traces and completions a run on a server can reuse."""

    def __init__(self, server_answers: ServerAnswers) -> None:
        self.server_answers = server_answers

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether a trace that this run has already stored answers the request.

        A trace with a `problem`, such as a prompt that the server cut short, is never accepted.
        """
        return not trace.problem and super().accepts(setup, request, cell, trace)

    def can_reuse(self, run: Run, other: Run) -> bool:
        """Return whether `other` may hold completions for `run`, as any run on a server may.

        The runs' settings need not agree, since each completion is looked up by its request's body.
        """
        return isinstance(other.settings.engine, ServerSettings)

    def plan(self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]) -> ReusePlan | None:
        """Return a plan to reuse the first completion that `cells` hold for the request, or None.

        As a side effect, that completion is also stored in the request's own cell. Under greedy
        decoding, it may have been made with a different budget.
        """
        body = self.server_answers.builder.body(setup, request)
        store = self.server_answers.store
        for cell in cells:
            completion = store.take_from(cell, request, body, is_greedy=setup.generation.is_greedy)
            if completion:
                # The step "copy" means that the trace is made from the completion alone.
                return ReusePlan(cell, step="replay" if self.server_answers.is_replayed else "copy")
        return None
