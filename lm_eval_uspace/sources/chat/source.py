"""The base class of the two sources whose answers arrive as completions: a server and saved files.

If the user names the weights too, such a source is wrapped in a `ReplayedSource`, which computes
every signal.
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
    """Its file and line, or its item's name, for error messages."""
    messages: list[Json] | None = None
    """What the model was asked, unless that is the item's prompt as one user turn."""
    stops: Sequence[str] = ()
    """The stop strings at which the answer is cut."""
    request: RequestSettings | None = None
    """The request's wording and settings, if the answer was imported together with its request."""


RequestCompletions = Iterable[tuple[AnswerRequest, ItemCompletion]]
"""Requests with their completions, in the order in which those arrive."""
TraceMaker = Callable[[RequestCompletions], RequestTraces]
"""A function that turns completions into traces, by reading them or by replaying them."""


class CompletionSource(Source):
    """A source of completions. By itself it gives only the signals that those hold."""

    engine: CompletionSettings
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

        `answer` passes a function that only reads the completions. A `ReplayedSource` passes one
        that replays them on the weights.
        """

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> RequestTraces:
        """Yield each request with a trace of what its completion holds."""
        reader = self.reader_for(setup)

        def read(completions: RequestCompletions) -> RequestTraces:
            for request, answer in completions:
                trace = reader.trace(
                    answer.completion, request.task, request.seed, answer.item, answer.stops
                )
                yield request, trace

        return self.answer_from_completions(read, setup, requests, monitor)

    def reader_for(self, setup: Setup) -> CompletionReader:
        """Return the reader for this setup's answers."""
        # Only our own tasks have the `form` "user". A built-in task's filters expect the answer
        # `keeps_whitespace`, with its surrounding white space.
        is_builtin_task = setup.form != "user"
        return replace(self.reader, keeps_whitespace=is_builtin_task)
