"""What a server and a file have in common: their answers come as text, and may be replayed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.source import AnswerRequest, Answers, Source
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


@dataclass(frozen=True, eq=False)
class ItemCompletion:
    """An answer that was generated elsewhere, with what it answers."""

    item: Item
    completion: Completion
    where: str
    """For messages: its file and line, or its item."""
    messages: list[Json] | None = None
    """What the model was asked, unless that is the item's prompt as one user turn."""
    stops: Sequence[str] = ()
    request: Json = field(default_factory=dict)
    """For an imported answer whose file has its request, that one's wording and settings."""


class CompletionSource(Source):
    """A source of chat completions. With a recorder they are replayed, which gives every score."""

    reader: CompletionReader
    trust_template = False
    """Whether the user vouches that the replay's template is the one that was answered."""

    def take_trust(self, model_args: Json) -> None:
        """Move `trust_template` from the model arguments to the settings."""
        self.trust_template = model_args.pop("trust_template", False)
        if not isinstance(self.trust_template, bool):
            raise UspaceError(
                f"trust_template={self.trust_template} is not valid: give True or False."
            )
        if self.trust_template:
            self.engine = replace(
                self.engine, options={**self.engine.options, "trust_template": True}
            )

    def traces(
        self, setup: Setup, answers: Iterable[tuple[AnswerRequest, ItemCompletion]]
    ) -> Answers:
        reader = replace(self.reader, verbatim=setup.form != "user")
        if self.recorder:
            from lm_eval_uspace.sources.chat.replay import Replayer  # Only now is torch needed.

            yield from Replayer(self.recorder, setup, reader, self.trust_template).traces(answers)
            return
        for request, one in answers:
            yield (
                request,
                reader.trace(one.completion, request.task, request.seed, one.item, one.stops),
            )
