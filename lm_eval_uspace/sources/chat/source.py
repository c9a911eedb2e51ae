"""The base class of the two sources whose answers arrive as completions: a server and saved files.

`CompletionSource.traces` turns those completions into traces, by a replay if weights were named.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.source import AnswerRequest, Answers, Source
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


class CompletionSource(Source):
    """A source of chat completions. With a recorder they are replayed, which gives every score."""

    reader: CompletionReader
    """Splits a completion into its thinking and its answer."""
    engine: CompletionSettings

    def traces(
        self, setup: Setup, answers: Iterable[tuple[AnswerRequest, ItemCompletion]]
    ) -> Answers:
        """Yield each request with the trace of its completion."""
        # A built-in task's filters expect the answer with its surrounding white space.
        is_builtin_task = setup.form != "user"
        reader = replace(self.reader, verbatim=is_builtin_task)
        if self.recorder:
            # Imported here, since it loads torch, which only a replay needs.
            from lm_eval_uspace.sources.chat.replay import Replayer

            replayer = Replayer(self.recorder, setup, reader, self.engine.trust_template)
            yield from replayer.traces(answers)
            return
        for request, answer in answers:
            trace = reader.trace(
                answer.completion, request.task, request.seed, answer.item, answer.stops
            )
            yield request, trace
