"""The settings of a run, which are all the values that can change a trace.

`RunSettings` is the whole, and the other classes are its parts. A source builds it from its own
arguments and a `Setup`. Manifests store the settings and run folders are named by their hash, so
the fields' names and their JSON form must not change.
"""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from lm_eval_uspace.utils.files import Json, digest

NO_BASIS = {"source": "off"}
"""The value of `RunSettings.basis` for a run without a lens."""

# The kinds of file that answers can be imported from.
TRACES = "traces"  # The U-Space authors' files of token ids.
COMPLETIONS = "chat completions"
SAMPLES = "logged samples"  # What lm-eval's --log_samples writes.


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
    """The texts that end an answer, by kind of question."""
    stop_tokens: list[int]
    """The ids of the tokens that end an answer."""
    think_budget: int | None = None
    """After this many tokens of thinking, the marker is written for the model."""
    closing: str | None = None
    """The forced marker with the model's usual white space around it. None if there is none."""
    request_fields: Json | None = None
    """Further fields for a server's requests, which turn penalties off and thinking on or off."""
    servers_own: list[str] | None = None
    """The settings that a server refuses or ignores, so that its own values apply."""

    @property
    def is_greedy(self) -> bool:
        """Whether the same prompt gets the same answer, whatever the seed."""
        server_sets_temperature = "temperature" in (self.servers_own or ())
        return not self.temperature and not server_sets_temperature

    @property
    def sampling(self) -> Sampling:
        """The temperature, top-p and top-k."""
        return Sampling(self.temperature, self.top_p, self.top_k)

    def sampling_text(self) -> str:
        """Describe the sampling in words, for the terminal and the report."""
        if self.is_greedy:
            text = "greedy"
        else:
            top_k = self.top_k or "off"
            text = f"temperature {self.temperature}, top-p {self.top_p}, top-k {top_k}"
        if self.servers_own:
            text += f", but the server's own {', '.join(self.servers_own)}"
        return text


@dataclass(frozen=True)
class ThinkingMarker:
    """The text that ends a model's thinking, such as `</think>`."""

    text: str
    token: int | None
    """The marker's token id. None for a marker of several tokens, which is found by its text."""


@dataclass(frozen=True)
class Setup:
    """One way of asking a model, whatever its source: the part of the settings that a task sets."""

    generation: GenerationSettings
    system: str | None = None
    """The system instruction."""
    form: Literal["user", "task", "messages", "raw"] = "user"
    """How to interpret an item's prompt.

    - `user`: a user's turn in a chat. Our tasks use this, and built-in tasks use the others.
    - `task`: one text that a built-in task wrote for a server.
    - `messages`: a conversation in JSON that a built-in task wrote for a server.
    - `raw`: text for local weights, which needs no further chat template.
    """
    marker: ThinkingMarker | None = None
    """For a `raw` prompt, what ends the thinking. Otherwise the chat template tells."""
    template_args: Json = field(default_factory=dict)
    """For a `raw` prompt, what it was rendered and tokenised with."""

    def with_generation(self, **changes: Any) -> "Setup":
        """Return a copy with these fields of `generation` changed."""
        return replace(self, generation=replace(self.generation, **changes))


@dataclass(frozen=True)
class BackendInfo:
    """What generated the answers: a source's name, and those of its options that change them."""

    name: str
    options: Json = field(default_factory=dict)


@dataclass(frozen=True)
class WeightsIdentity:
    """The hashes and loading options that identify a model, wherever its files lie."""

    weights_sha256: str
    vocabulary_sha256: str
    dtype: str
    loading: Json
    """The loading arguments that override the model's config."""
    extras_sha256: str | None = None
    """A hash of the model's custom code or of its adapters' options, if it has any."""


@dataclass(frozen=True)
class RunSettings:
    """All the values that can change a run's traces. Their hash ends the run folder's name."""

    engine: BackendInfo | None = None
    """The source. None where options are ranked by likelihood, and nothing is generated."""
    weights: WeightsIdentity | None = None
    """None for answers from a server or a file that were not replayed."""
    prompt: Json = field(default_factory=dict)
    """How an item's text becomes the model's prompt: a `format`, the system instruction, etc."""
    marker: ThinkingMarker | None = None
    generation: GenerationSettings | None = None
    basis: Json | None = None
    """A description of how the basis is made, or `NO_BASIS`."""
    block: int | None = None
    """The block at which the read-out is taken."""
    reading: Json = field(default_factory=dict)
    """How imported text is split without weights: its `thinking` and its `stop_strings`."""

    @classmethod
    def from_json(cls, stored: Json) -> "RunSettings":
        """Build the settings from their form in a manifest, reversing `to_json`."""
        engine = None
        if stored.get("engine"):
            options = dict(stored["engine"])
            name = options.pop("name")
            engine = BackendInfo(name, options)

        generation = None
        if "generation" in stored:
            generation = GenerationSettings(**stored["generation"])

        weight_names = [weight_field.name for weight_field in fields(WeightsIdentity)]
        weights = {name: stored[name] for name in weight_names if name in stored}
        return cls(
            engine=engine,
            weights=WeightsIdentity(**weights) if weights else None,
            prompt=stored.get("prompt", {}),
            marker=ThinkingMarker(**stored["marker"]) if stored.get("marker") else None,
            generation=generation,
            basis=stored.get("basis"),
            block=stored.get("block"),
            reading={key: stored[key] for key in ("thinking", "stop_strings") if key in stored},
        )

    def to_json(self) -> Json:
        """Return the settings as a manifest stores them.

        The fields of `weights` and `reading` lie at the top level. Unset values are left out, so
        that adding a new setting changes no existing fingerprint.
        """
        stored: Json = {}
        if self.engine:
            stored["engine"] = {"name": self.engine.name, **self.engine.options}
        if self.prompt:
            stored["prompt"] = self.prompt
        if self.generation:
            stored["generation"] = _without_unset(asdict(self.generation))
        stored["basis"] = self.basis
        stored["block"] = self.block
        if self.weights:
            stored.update(asdict(self.weights))
        stored.update(self.reading)
        stored = _without_unset(stored)
        if self.weights and self.generation:
            # The marker is stored even if it is None, since existing fingerprints include it.
            stored["marker"] = asdict(self.marker) if self.marker else None
        return stored

    @property
    def fingerprint(self) -> str:
        """A short hash of the settings."""
        return digest(self.to_json())[:12]

    @property
    def is_multiple_choice_run(self) -> bool:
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
        """The number of thinking tokens after which the marker is forced, or None."""
        return self.generation.think_budget if self.generation else None

    @property
    def forcing(self) -> tuple[int | None, str | None]:
        """The pair of `think_budget` and the text that is then forced to end the thinking."""
        closing = self.generation.closing if self.generation else None
        return self.think_budget, closing

    def budget(self, kind: str) -> int:
        """Return the budget for this kind of question, or 0 if it is not known."""
        return self.generation.budgets.get(kind, 0) if self.generation else 0

    def token_settings(self) -> "RunSettings":
        """Return a copy with only the settings that decide which tokens are drawn.

        Runs that agree in these can reuse each other's tokens. The budgets are dropped, since
        they only end a trace sooner or later. The basis and block are dropped, since they only
        affect what is measured, unless the run steers the model along the basis.
        """
        generation = self.generation
        if generation:
            generation = replace(generation, budgets={}, think_budget=None, closing=None)
        is_steered = self.engine is not None and "steer" in self.engine.options
        if is_steered:
            return replace(self, generation=generation)
        return replace(self, generation=generation, basis=None, block=None)

    def differences(self, other: "RunSettings") -> list[str]:
        """Return the top-level keys of `to_json` in which the two settings differ."""
        left, right = self.to_json(), other.to_json()
        # Values are compared by their hashes, just as fingerprints would compare them.
        return [key for key in left | right if digest(left.get(key)) != digest(right.get(key))]


def _without_unset(values: Json) -> Json:
    """Return the entries whose value is not None."""
    return {name: value for name, value in values.items() if value is not None}
