"""A run's settings: all that changes a trace. Manifests store them, so they are a format."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from lm_eval_uspace.utils.files import Json, digest

NO_BASIS = {"source": "off"}
"""In place of a basis's recipe, for a run without a lens."""
TRACES, COMPLETIONS, SAMPLES = "traces", "chat completions", "logged samples"
"""The kinds of file that answers can be imported from."""


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn. Temperature 0 is greedy, and top-k 0 is off."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True)
class GenerationSettings:
    """How a run samples, and when an answer ends."""

    temperature: float
    top_p: float
    top_k: int
    budgets: dict[str, int]
    """Most tokens to generate, by kind of question."""
    stop_strings: dict[str, list[str]]
    stop_tokens: list[int]
    think_budget: int | None = None
    """After this many tokens of thinking, the marker is written for the model."""
    closing: str | None = None
    """That marker with the white space that the model puts around it. None if it has none."""
    request_fields: Json | None = None
    """What a server is sent beside the sampling: neutral penalties, and the thinking switch."""
    servers_own: list[str] | None = None
    """The settings that a server refuses or ignores, so that its own values apply."""

    @property
    def is_greedy(self) -> bool:
        """Whether the same prompt gets the same answer, whatever the seed."""
        return not self.temperature and "temperature" not in (self.servers_own or ())

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k)

    def sampling_text(self) -> str:
        text = f"temperature {self.temperature}, top-p {self.top_p}, top-k {self.top_k or 'off'}"
        own = f", but the server's own {', '.join(self.servers_own)}" if self.servers_own else ""
        return ("greedy" if self.is_greedy else text) + own


@dataclass(frozen=True)
class ThinkingMarker:
    """What ends the thinking."""

    text: str
    token: int | None
    """None for a marker of several tokens, which is found by its text."""


@dataclass(frozen=True)
class Setup:
    """One way of asking a model, whatever its source: the part of the settings that a task sets."""

    generation: GenerationSettings
    system: str | None = None
    form: Literal["user", "task", "messages", "raw"] = "user"
    """What an item's prompt is. For our tasks it is a `user` turn.

    A stock task writes it: for a server as one `task` text or as `messages` in JSON, and for
    local weights as `raw` text that needs no further template.
    """
    marker: ThinkingMarker | None = None
    """For a `raw` prompt, what ends the thinking. Otherwise the chat template tells."""
    template_args: Json = field(default_factory=dict)
    """For a `raw` prompt, what it was rendered and tokenised with."""

    def with_generation(self, **changes: Any) -> "Setup":
        return replace(self, generation=replace(self.generation, **changes))


@dataclass(frozen=True)
class BackendInfo:
    """What generated the answers: a source's name, and those of its options that change them."""

    name: str
    options: Json = field(default_factory=dict)


@dataclass(frozen=True)
class WeightsIdentity:
    """What tells a model from any other, wherever its files lie."""

    weights_sha256: str
    vocabulary_sha256: str
    dtype: str
    loading: Json
    """The arguments that override its config."""
    extras_sha256: str | None = None
    """Of its own code, or of its adapters' switches, where it has any."""


@dataclass(frozen=True)
class RunSettings:
    """A run folder holds the answers under one such value, whose hash ends the folder's name."""

    engine: BackendInfo | None = None
    """None where options are ranked by likelihood, and nothing is generated."""
    weights: WeightsIdentity | None = None
    """None for answers from a server or a file that were not replayed."""
    prompt: Json = field(default_factory=dict)
    """Its `format`, and what else makes an item's text into the model's prompt."""
    marker: ThinkingMarker | None = None
    generation: GenerationSettings | None = None
    basis: Json | None = None
    """The recipe of the basis, or `NO_BASIS`."""
    block: int | None = None
    reading: Json = field(default_factory=dict)
    """How imported text is split without weights: its `thinking` and its `stop_strings`."""

    @classmethod
    def from_json(cls, stored: Json) -> "RunSettings":
        engine = dict(stored.get("engine", {}))
        weights = {
            one.name: stored[one.name] for one in fields(WeightsIdentity) if one.name in stored
        }
        return cls(
            engine=BackendInfo(engine.pop("name"), engine) if engine else None,
            weights=WeightsIdentity(**weights) if weights else None,
            prompt=stored.get("prompt", {}),
            marker=ThinkingMarker(**stored["marker"]) if stored.get("marker") else None,
            generation=GenerationSettings(**stored["generation"])
            if "generation" in stored
            else None,
            basis=stored.get("basis"),
            block=stored.get("block"),
            reading={key: stored[key] for key in ("thinking", "stop_strings") if key in stored},
        )

    def to_json(self) -> Json:
        """What is unset is left out, so that a new setting renames no existing folder."""
        stored = {
            "engine": self.engine and {"name": self.engine.name, **self.engine.options},
            "prompt": self.prompt or None,
            "generation": self.generation and _without_unset(asdict(self.generation)),
            "basis": self.basis,
            "block": self.block,
            **(asdict(self.weights) if self.weights else {}),
            **self.reading,
        }
        if self.weights and self.generation:
            return _without_unset(stored) | {"marker": self.marker and asdict(self.marker)}
        return _without_unset(stored)

    @property
    def fingerprint(self) -> str:
        return digest(self.to_json())[:12]

    @property
    def of_choices(self) -> bool:
        """Whether the run holds options' log-likelihoods. It then has no traces, block or basis."""
        return self.prompt.get("format") == "choices"

    @property
    def source(self) -> str:
        """The name of the source that the answers came from."""
        return self.engine.name if self.engine else "hf"

    @property
    def imported_from(self) -> str | None:
        """The kind of file that the answers were imported from, if they were."""
        return self.engine.options.get("of") if self.engine else None

    @property
    def think_budget(self) -> int | None:
        return self.generation.think_budget if self.generation else None

    @property
    def forcing(self) -> tuple[int | None, str | None]:
        """When the thinking is ended for the model, and with which text."""
        return self.think_budget, self.generation.closing if self.generation else None

    def budget(self, kind: str) -> int:
        """Most tokens of an answer to this kind of question. 0 where that is not known."""
        return self.generation.budgets.get(kind, 0) if self.generation else 0

    def of_tokens(self) -> "RunSettings":
        """Without the budgets and the lens, which only end a trace sooner or later, or read it."""
        generation = self.generation and replace(
            self.generation, budgets={}, think_budget=None, closing=None
        )
        if self.engine and "steer" in self.engine.options:  # Then the lens changes the tokens.
            return replace(self, generation=generation)
        return replace(self, generation=generation, basis=None, block=None)

    def differences(self, other: "RunSettings") -> list[str]:
        """The names, as a manifest has them, of the settings in which the two differ."""
        ours, theirs = self.to_json(), other.to_json()
        return [key for key in ours | theirs if digest(ours.get(key)) != digest(theirs.get(key))]


def _without_unset(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}
