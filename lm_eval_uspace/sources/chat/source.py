"""The base class of the two sources whose answers arrive as completions: a server and saved files.

A completion contains few signals, if any. If the user also supplies the model's weights, the source
is wrapped in a `ReplayedSource`, which replays each completion to compute all the signals.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, RequestTraces, Source
from lm_eval_uspace.store.backends import CompletionSettings
from lm_eval_uspace.store.request_settings import RequestSettings
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.files import Json


@dataclass(frozen=True, eq=False)
class ItemCompletion:
    """A completion, together with the item that it answers."""

    item: Item
    completion: Completion
    where: str
    """The completion's file and line, or else the item's name, for use in error messages."""
    messages: list[Json] | None = None
    """The request's messages. None if the request was one user message with the item's prompt."""
    stops: Sequence[str] = ()
    """The stop strings at which the answer is cut."""
    request: RequestSettings | None = None
    """The request's wording and settings, if the answer was imported together with its request."""


RequestCompletions = Iterable[tuple[AnswerRequest, ItemCompletion]]
"""Requests with their completions, in the order in which the completions arrive."""
TraceMaker = Callable[[RequestCompletions], RequestTraces]
"""A function that turns completions into traces, with or without a replay."""


class CompletionSource(Source):
    """A source of completions. Its traces have only the signals that the completions contain."""

    engine: CompletionSettings
    """The stored setting `engine`: this source's name, and the options that affect its answers."""
    reader: CompletionReader
    """Splits a completion into its thinking and its answer."""

    @abstractmethod
    def answer_from_completions(
        self,
        make_traces: TraceMaker,
        setup: Setup,
        requests: Sequence[AnswerRequest],
        monitor: GenerationMonitor,
    ) -> RequestTraces:
        """Get each request's completion, pass them all to `make_traces`, and yield its results.

        When `answer` calls this method, `make_traces` builds each trace from the completion alone.
        When a `ReplayedSource` calls it, `make_traces` replays the completions on the weights.
        """

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> RequestTraces:
        """Yield each request with a trace that is built from its completion, without a replay."""
        reader = self.reader_for(setup)

        def read(completions: RequestCompletions) -> RequestTraces:
            for request, received in completions:
                trace = reader.trace(
                    received.completion, request.task, request.seed, received.item, received.stops
                )
                yield request, trace

        return self.answer_from_completions(read, setup, requests, monitor)

    def reader_for(self, setup: Setup) -> CompletionReader:
        """Return the reader for this setup's answers."""
        # `setup.form` says how a prompt is sent. Our tasks send it as a user's turn in a chat, and
        # built-in tasks use the other forms.
        is_builtin_task = setup.form != "user"
        # A built-in task's filters expect the answer with its leading and trailing white space.
        return replace(self.reader, keeps_whitespace=is_builtin_task)
