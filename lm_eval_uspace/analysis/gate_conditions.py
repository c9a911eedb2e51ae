"""What a gate's risk holds for, and why an answer lies outside that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath

from lm_eval_uspace.analysis.gate_wordings import has_wording
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.request_settings import (
    ChatBody,
    RequestSettings,
    RequestValues,
    distinct_values,
    outside,
)
from lm_eval_uspace.store.schema import ABSENT, Difference, GateCheck, diff, names_of
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.store.trace import AnswerOrigin
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import join_with_and


@dataclass(frozen=True)
class GateConditions:
    """A gate file's `holds_for`, so these fields are a format."""

    model: str
    settings: Json | None
    """None for a table, which has no more than a name."""
    tasks: Sequence[str]
    labels: str
    wordings: Sequence[Sequence[str]]
    """Each kind of question with its template. Empty where they are not known."""
    is_named: bool = True
    """False for a table without a column `model`, whose file's name stands in."""
    served_model: str = ""
    unknown: Sequence[str] = ()
    """The settings that were not noted, and so cannot be compared."""
    requests: Mapping[str, list] = field(default_factory=dict)
    """As `AnswerOrigin.requests`."""
    thinks: bool | None = None
    """Whether the labelled answers have thinking. None if some do, or if that is not known."""

    def why_not(self, origin: AnswerOrigin, item: Item | None, *, reads_lens: bool) -> str | None:
        """Why the risk does not hold for an answer of this origin to this item, if it does not."""
        settings = RunSettings.from_json(origin.settings or {})
        why = self._why_another_model(origin, settings)
        if why:
            return why
        labelled_requests = _request_values(self.run_settings, self.requests, has_history=False)
        requests = _request_values(settings, origin.requests, has_history=origin.has_history)
        differences = (
            outside(labelled_requests, requests) if self.requests or origin.requests else []
        )
        differences += self._run_differences(settings, reads_lens=reads_lens)
        if differences:
            return f"it was made under other settings: {join_with_and(names_of(differences))}"
        if {self.thinks, origin.thinks} == {True, False}:
            return f"it has {'' if origin.thinks else 'no '}thinking, unlike the labelled answers"
        if origin.has_history and True not in self.requests.get("earlier turns", ()):
            return "it answers a conversation, and the gate holds for single questions"
        if self.wordings and item and item.prompt and not self._has_the_wording(item, origin):
            return "it answers a prompt in another wording than gate.prompt(question) gives"
        return None

    @cached_property
    def run_settings(self) -> RunSettings:
        """The settings of the labelled answers. For a table, all their parts are None."""
        return RunSettings.from_json(self.settings or {})

    def _why_another_model(self, origin: AnswerOrigin, settings: RunSettings) -> str | None:
        """Compare the models by their weights if both are known, and otherwise by their names."""
        labelled_weights = self.run_settings.weights
        if labelled_weights and settings.weights:
            if labelled_weights.weights_sha256 == settings.weights.weights_sha256:
                return None
            other_model = "other weights"
        elif self._has_the_name(origin):
            return None
        else:
            other_model = origin.served_model or origin.model
        return f"it is of another model: {other_model}, not {self.served_model or self.model}"

    def _run_differences(self, settings: RunSettings, *, reads_lens: bool) -> list[Difference]:
        """Return the differences from the labelled run's settings that the gate cannot accept."""
        labelled = self.run_settings
        if not (labelled.generation and settings.generation):
            return []
        is_same_source = labelled.source == settings.source
        checks = {
            GateCheck.ALWAYS,
            GateCheck.WITHIN_A_SOURCE if is_same_source else GateCheck.ACROSS_SOURCES,
        }
        if reads_lens or labelled.is_steered:
            checks.add(GateCheck.IF_LENS_MATTERS)
        return [
            difference
            for difference in diff(labelled, settings)
            if difference.setting.gate in checks
            and difference.path[0] not in self.unknown
            and any(value not in (ABSENT, None, {}) for value in difference.values)
        ]

    def reading(self) -> tuple[CompletionReader, list[str]]:
        """How the labelled replies of a server were split, and where they were stopped."""
        settings = self.run_settings
        thinking = marker = None
        stops = settings.generation.stop_strings if settings.generation else {}
        if settings.reading:
            thinking, marker = settings.reading.thinking
            stops = settings.reading.stop_strings
        elif isinstance(settings.engine, ServerSettings):
            thinking, marker = settings.engine.thinking, settings.engine.think_end_token
        kind = self.wordings[0][0] if self.wordings else "short"
        return CompletionReader.from_options(thinking, marker), stops.get(kind, [])

    def _has_the_name(self, origin: AnswerOrigin) -> bool:
        if self.served_model and origin.served_model:
            return self.served_model == origin.served_model
        asked_as = (self.settings or {}).get("engine", {}).get("model", "")
        ours = filter(None, (self.model, self.served_model, asked_as))
        is_named = any(_is_same_name(name, origin.model) for name in ours)
        return is_named or not (self.is_named and origin.model)

    def _has_the_wording(self, item: Item, origin: AnswerOrigin) -> bool:
        own = [wording for _, wording in self.wordings]
        if sent := [one for kind, one in origin.requests.get("wording", ()) if kind == item.kind]:
            return set(sent) <= set(own)
        return has_wording(item, own)


def _request_values(
    settings: RunSettings, saved: RequestValues, *, has_history: bool
) -> RequestValues:
    """Return what the requests behind some answers held, or would have held for a server."""
    generation = settings.generation
    if settings.imported_from or not generation:
        return saved
    fields = (generation.request_fields or {}) | {"top_k": generation.top_k or None}
    if isinstance(settings.engine, ServerSettings):
        fields |= settings.engine.extra_body
    request = RequestSettings(
        system=settings.system,
        has_history=has_history,
        temperature=generation.temperature,
        top_p=generation.top_p,
        further_fields=ChatBody(**fields).further_fields,
    )
    return distinct_values([request])


def _is_same_name(first: str, second: str) -> bool:
    """One may lack its owner or folder. But run1/final is not run2/final."""
    parts = (reversed(PurePosixPath(name.lower()).parts) for name in (first, second))
    return all(one == other for one, other in zip(*parts, strict=False))
