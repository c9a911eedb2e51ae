"""What a server and a file have in common: their answers come as text, and may be replayed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.files import Json
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import ReplyReader
from lm_eval_uspace.sources.source import Answers, Request, Source
from lm_eval_uspace.store.settings import Setup


@dataclass(frozen=True, eq=False)
class ExternalAnswer:
    """An answer that was generated elsewhere, with what it answers."""

    item: Item
    completion: Completion
    where: str
    """For messages: its file and line, or its item."""
    messages: list[Json] | None = None
    """What the model was asked, unless that is the item's prompt as one user turn."""
    stops: Sequence[str] = ()


class CompletionSource(Source):
    """A source of chat completions. With a recorder they are replayed, which gives every score."""

    reader: ReplyReader

    def traces(self, setup: Setup, answers: Iterable[tuple[Request, ExternalAnswer]]) -> Answers:
        reader = replace(self.reader, verbatim=setup.form != "user")
        if self.recorder:
            from lm_eval_uspace.sources.chat.replay import Replayer  # Only now is torch needed.

            yield from Replayer(self.recorder, setup, reader).traces(answers)
            return
        for request, one in answers:
            yield (
                request,
                reader.trace(one.completion, request.task, request.seed, one.item, one.stops),
            )
