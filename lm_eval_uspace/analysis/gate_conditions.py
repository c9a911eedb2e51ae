"""What a gate's risk holds for, and why an answer lies outside that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import WORDINGS, fits_wording, with_wording
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.files.requests import further_fields
from lm_eval_uspace.store.trace import AnswerOrigin
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import flatten_settings, join_with_and

# These change no answer. The gate sees to budgets itself, by an answer's length.
_NO_MATTER = ("generation.budgets", "engine.top_logprobs", "engine.trust_template")
# One model under one sampling answers alike on any engine.
_OF_AN_ENGINE = ("engine.name", "engine.model", "engine.of", "generation.request_fields")
_UNSET = (None, "null", "{}")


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
        ours, theirs = self.settings or {}, origin.settings or {}
        by_weights = "weights_sha256" in ours and "weights_sha256" in theirs
        is_same = ours["weights_sha256"] == theirs["weights_sha256"] if by_weights else None
        if not (is_same if by_weights else self._has_the_name(origin)):
            theirs_is = "other weights" if by_weights else origin.served_model or origin.model
            return f"it is of another model: {theirs_is}, not {self.served_model or self.model}"
        sent = _sent(ours, self.requests, False), _sent(theirs, origin.requests, origin.has_history)
        differing = _of_requests(*sent) if self.requests or origin.requests else []
        if "generation" in ours and "generation" in theirs:
            reads_lens |= "steer" in ours.get("engine", {})
            ignored = (*_NO_MATTER, *self.unknown, *(() if reads_lens else ("basis", "block")))
            differing += _differences(ours, theirs, ignored)
        if differing:
            return f"it was made under other settings: {join_with_and(dict.fromkeys(differing))}"
        if {self.thinks, origin.thinks} == {True, False}:
            return f"it has {'' if origin.thinks else 'no '}thinking, unlike the labelled answers"
        if origin.has_history and True not in self.requests.get("earlier turns", ()):
            return "it answers a conversation, and the gate holds for single questions"
        if self.wordings and item and item.prompt and not self._has_the_wording(item, origin):
            return "it answers a prompt in another wording than gate.prompt(question) gives"
        return None

    def reading(self) -> tuple[CompletionReader, list[str]]:
        """How the labelled replies of a server were split, and where they were stopped."""
        settings = self.settings or {}
        engine = settings.get("engine", {})
        said = engine.get("thinking"), engine.get("think_end_token")
        thinking, marker = settings.get("thinking", said)
        stops = settings.get("generation", settings).get("stop_strings", {})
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
        if item.question != item.prompt:  # A run knows which part is the question.
            return any(
                fits_wording(item.prompt, wording)
                if wording in WORDINGS.values()
                else with_wording(item, wording).prompt == item.prompt
                for wording in own
            )
        # Any text could be a bare question, so the most specific known wording decides.
        fitting = [one for one in (*own, *WORDINGS.values()) if fits_wording(item.prompt, one)]
        return max(fitting, key=len, default=None) in own


def _differences(ours: Json, theirs: Json, ignored: tuple[str, ...]) -> Iterator[str]:
    first, second = flatten_settings(ours), flatten_settings(theirs)
    # What a server ignores is found by trial, and says nothing of what it was asked.
    is_one_engine = first.get("engine.name") == second.get("engine.name")
    ignored += ("generation.servers_own", "engine.model") if is_one_engine else _OF_AN_ENGINE
    for name in sorted(first.keys() | second.keys()):
        values = first.get(name), second.get(name)
        is_set = any(value not in _UNSET for value in values)
        if is_set and values[0] != values[1] and not name.startswith(ignored):
            yield name


def _sent(settings: Json, requests: Mapping[str, list], has_history: bool) -> dict[str, list]:
    """The values of those settings that a saved request can show too."""
    if settings.get("engine", {}).get("name") == "import" or "generation" not in settings:
        return dict(requests)
    generation = settings["generation"]
    sent = {f"generation.{name}": [generation[name]] for name in ("temperature", "top_p")}
    fields = generation.get("request_fields", {}) | {"top_k": generation["top_k"] or None}
    return sent | {
        "prompt.system": [settings.get("prompt", {}).get("system")],
        "earlier turns": [has_history],
        "further fields": [
            further_fields(fields | settings.get("engine", {}).get("extra_body", {}))
        ],
    }


def _of_requests(ours: dict[str, list], theirs: dict[str, list]) -> list[str]:
    shared = sorted(ours.keys() & theirs.keys() - {"wording"})
    return [name for name in shared if any(value not in ours[name] for value in theirs[name])]


def _is_same_name(first: str, second: str) -> bool:
    """One may lack its owner or folder. But run1/final is not run2/final."""
    parts = (reversed(PurePosixPath(name.lower()).parts) for name in (first, second))
    return all(one == other for one, other in zip(*parts, strict=False))
