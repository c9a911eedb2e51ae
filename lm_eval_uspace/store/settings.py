"""The settings of a run, which are all the values that can change a trace.

`RunSettings` is the top-level pydantic model, and the other `SettingsModel` classes are its parts.
A source builds it from its arguments and a `Setup`. Manifests store the settings, and run folders
are named by their hash, so the fields' names and their stored form must not change.

Each field is annotated with a `Setting` (see `schema.py`), whose arguments are, in order:

- `affects`: whether the field changes the generated tokens, or only their signals.
- `name`: the name that users know, if it differs from the field's name.
- `prominence`: when the field is named if two runs differ in it.
  - By default, it is named in messages, and in a tag if the tag needs it to tell the runs apart.
  - `MAIN`: it is always named in both messages and tags.
  - `DERIVED`: it mostly follows from another field, so it is named only if nothing else differs.
- `gate`: when a gate requires the field to be equal in a new answer and in the run that the gate
  was made from. By default, it always does.
  - `NEVER`: the value may differ.
  - `WITHIN_A_SOURCE`: only if the two have the same source. Any two servers count as one source.
  - `ACROSS_SOURCES`: only if their sources differ, as with a server and local weights.
  - `IF_LENS_MATTERS`: only if the gate's score needs the basis, or the run was steered.
- `is_limit`: the field only decides where an answer or its thinking ends.
- `diffs_by_key`: the field is a dict, and messages name the key that differs.
- `stores_default`: the field is always stored. Normally, a field at its default value is left out.

A field that holds a part is annotated with `NestedSettings`. With `is_inline`, the part's fields
are stored at the top level, and not under the field's name.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import ConfigDict

from lm_eval_uspace.store.backends import BackendInfo, ImportSettings, LocalSettings
from lm_eval_uspace.store.request_settings import RequestSettings
from lm_eval_uspace.store.schema import (
    Affects,
    Difference,
    GateCheck,
    NestedSettings,
    Prominence,
    Setting,
    SettingsModel,
    diff,
)
from lm_eval_uspace.utils.files import Json, digest

# The kinds of file that answers can be imported from.
AUTHORS_IMPORT = "traces"  # The U-Space authors' files of token ids.
COMPLETION_IMPORT = "chat completions"
LM_EVAL_LOG_IMPORT = "logged samples"  # What lm-eval's --log_samples writes.
TEXT_IMPORT = "texts"  # A table of answers that has neither log-probabilities nor counts of tokens.
IMPORTS_WITHOUT_TOKENS = (LM_EVAL_LOG_IMPORT, TEXT_IMPORT)
"""Answers from these kinds of file are measured in characters, unless they are replayed."""

# Shorthands for two frequent annotations.
_MAIN = Setting(Affects.TOKENS, prominence=Prominence.MAIN)
_DERIVED = Setting(Affects.TOKENS, prominence=Prominence.DERIVED)


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn. Temperature 0 is greedy, and top-k 0 is off."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


class GenerationSettings(SettingsModel):
    """How a run samples, and when an answer ends.

    The type `int | float` stops pydantic from converting 1 to 1.0, which would change the hash.
    """

    temperature: Annotated[int | float, _MAIN]
    """0 is greedy."""
    top_p: Annotated[int | float, _MAIN]
    """Only the likeliest tokens whose probabilities add up to this are drawn. 1 is off."""
    top_k: Annotated[int, _MAIN]
    """Only this many of the likeliest tokens are drawn. 0 is off."""
    budgets: Annotated[
        dict[str, int],
        # A gate does not compare budgets. It checks the length of each answer instead.
        Setting(Affects.TOKENS, "max_gen_toks", Prominence.MAIN, GateCheck.NEVER, is_limit=True),
    ]
    """Most tokens to generate, by kind of question."""
    stop_strings: Annotated[dict[str, list[str]], Setting(Affects.TOKENS, "until")]
    """The texts that end an answer, by kind of question."""
    stop_tokens: Annotated[list[int], _DERIVED]
    """The ids of the tokens that end an answer."""
    think_budget: Annotated[
        int | None, Setting(Affects.TOKENS, prominence=Prominence.MAIN, is_limit=True)
    ] = None
    """After this many tokens of thinking, the marker is forced. None sets no such limit."""
    closing: Annotated[
        str | None, Setting(Affects.TOKENS, prominence=Prominence.DERIVED, is_limit=True)
    ] = None
    """The text that is forced at `think_budget`: the marker with its usual white space around it.

    None if the marker is forced without any white space, or if nothing is forced.
    """
    request_fields: Annotated[
        Json | None,
        Setting(
            Affects.TOKENS,
            prominence=Prominence.DERIVED,
            gate=GateCheck.WITHIN_A_SOURCE,
            diffs_by_key=True,
        ),
    ] = None
    """Further fields for a server's requests, which turn penalties off and thinking on or off.

    None if there are no such fields, as with local weights.
    """
    servers_own: Annotated[
        list[str] | None,
        # A gate made on a server that ignores `top_k` does not hold for local weights that use it.
        Setting(Affects.TOKENS, "server's own sampling", gate=GateCheck.ACROSS_SOURCES),
    ] = None
    """The names of the sampling options for which the server uses its own value, such as ["top_k"].

    The server refuses or ignores our values for these options. None if there are no such options.
    """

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


class ThinkingMarker(SettingsModel):
    """The text that ends a model's thinking, such as `</think>`."""

    text: Annotated[str, Setting(Affects.TOKENS, "think_end_token")]
    token: Annotated[int | None, Setting(Affects.TOKENS, "think_end_token", Prominence.DERIVED)]
    """The marker's token id. None for a marker of several tokens, which is found by its text."""


@dataclass(frozen=True)
class Setup:
    """How a model is asked: its sampling, budgets, system instruction and form of prompt."""

    generation: GenerationSettings
    system: str | None = None
    """The system instruction."""
    form: Literal["user", "task", "messages", "raw"] = "user"
    """How to interpret an item's prompt.

    Our tasks use `user`, and built-in tasks use the other three.

    - `user`: a user's turn in a chat.
    - `task`: a user's turn too, but a server's answer keeps its leading and trailing white space,
      which the built-in task's filters expect.
    - `messages`: a whole conversation in JSON, to send to a server.
    - `raw`: text for local weights, which needs no further chat template.
    """
    marker: ThinkingMarker | None = None
    """The marker of a `raw` prompt. With the other forms, it is found from the chat template."""
    template_args: Json = field(default_factory=dict)
    """The arguments with which a `raw` prompt was rendered and tokenised. Otherwise empty."""

    def with_generation(self, **changes: Any) -> "Setup":
        """Return a copy with these fields of `generation` changed."""
        return replace(self, generation=self.generation.with_changes(**changes))


class WeightsIdentity(SettingsModel):
    """The hashes and loading options that identify a model, regardless of where it is stored."""

    weights_sha256: Annotated[str, Setting(Affects.TOKENS, "weights")]
    """A hash of the weights' files."""
    vocabulary_sha256: Annotated[str, Setting(Affects.TOKENS, "tokenizer")]
    """A hash of the tokenizer's vocabulary."""
    dtype: Annotated[str, _MAIN]
    """The number format in which the model computes, such as "bfloat16"."""
    loading: Annotated[Json, Setting(Affects.TOKENS, diffs_by_key=True)]
    """The loading arguments that override the model's config."""
    extras_sha256: Annotated[str | None, Setting(Affects.TOKENS, "custom code or adapter")] = None
    """A hash of the model's custom code or of its adapters' options, if it has any."""


class PromptSettings(SettingsModel):
    """How an item's text becomes the model's prompt.

    Without local weights, the chat template is unknown, so only `format` and `system` are set.
    """

    format: Annotated[str, Setting(Affects.TOKENS, "prompt_format")]
    """How the prompt is built, such as "template". Without local weights, it is `Setup.form`."""
    system: Annotated[str | None, _MAIN]
    """The system instruction."""
    template_args: Annotated[Json | None, Setting(Affects.TOKENS, diffs_by_key=True)] = None
    """The variables that the chat template is rendered with."""
    template_sha256: Annotated[str | None, Setting(Affects.TOKENS, "chat_template")] = None
    """A hash of the chat template."""
    example_sha256: Annotated[
        str | None, Setting(Affects.TOKENS, "tokenised prompt", Prominence.DERIVED)
    ] = None
    """A hash of one example prompt's tokens, including special tokens that the tokenizer adds."""


class RankingSettings(SettingsModel):
    """The prompt settings of a run that ranks options by log-likelihood, and generates nothing.

    It also takes undeclared fields (`extra="allow"`). They hold, as strings, the loading arguments
    that can change a log-likelihood.
    """

    model_config = ConfigDict(extra="allow")

    format: Annotated[
        Literal["choices"], Setting(Affects.TOKENS, "prompt_format", stores_default=True)
    ] = "choices"


class BasisSettings(SettingsModel):
    """How the basis is made. A field is None if it does not apply to a basis of this origin."""

    source: Annotated[str, Setting(Affects.SIGNALS, "lens", Prominence.MAIN)]
    """The origin of the basis, which is unrelated to the source of the run's answers.

    It is "fit" for a lens that is fitted here, "published" for a lens that is read from a file or
    URL, "file" for a file with a finished basis, and "off" for a run without a basis.
    """
    terms_sha256: Annotated[str | None, Setting(Affects.SIGNALS, "terms")] = None
    """A hash of the anchors and poles."""
    gain: Annotated[str | None, Setting(Affects.SIGNALS)] = None
    """How to read the *gain*, the factor by which the final normalisation scales each dimension.

    The basis is computed from the output layer's weights times this gain. "stored" takes the gain
    to be the norm's weight w. "effective" takes the factor really applied, which in Gemma is 1 + w.
    """
    final_norm: Annotated[str | None, Setting(Affects.SIGNALS, "final_norm_path")] = None
    """The name of the norm after the last block."""
    sha256: Annotated[str | None, Setting(Affects.SIGNALS, "lens file or corpus")] = None
    """A hash of the file that the lens or basis was read from, or of the passages for its fit."""


# Unlike the constructor, `model_construct` builds no pydantic validator, which saves import time.
NO_BASIS = BasisSettings.model_construct(source="off")
"""The value of `RunSettings.basis` for a run without a basis."""


class TextSplitSettings(SettingsModel):
    """How imported text is split into thinking and answer, in a run without local weights."""

    thinking: Annotated[list[Any], Setting(Affects.TOKENS)]
    """The pair [whether the model thinks, the marker's text], as the user stated them on import.

    An entry is None if the user did not state it.
    """
    stop_strings: Annotated[dict[str, list[str]], Setting(Affects.TOKENS, "until")]
    """The texts at which an answer is cut, by kind of question."""


class RunSettings(SettingsModel):
    """All the values that can change a run's traces. Their hash ends the run folder's name.

    A field is None if it does not apply to the run. For example, a *multiple-choice run*, which
    ranks options by log-likelihood and generates nothing, has only `weights` and `prompt`.
    """

    block: Annotated[
        int | None,
        Setting(Affects.SIGNALS, prominence=Prominence.MAIN, gate=GateCheck.IF_LENS_MATTERS),
    ] = None
    """The block at which the read-out is taken. None for a run without local weights."""
    weights: Annotated[WeightsIdentity | None, NestedSettings(is_inline=True)] = None
    """The local weights that generated or replayed the answers, if any did."""
    engine: Annotated[BackendInfo | None, NestedSettings()] = None
    """The source's name and options."""
    generation: Annotated[GenerationSettings | None, NestedSettings()] = None
    prompt: Annotated[PromptSettings | RankingSettings | None, NestedSettings()] = None
    marker: Annotated[ThinkingMarker | None, NestedSettings()] = None
    """What ends the thinking. None if the model does not think, or without local weights."""
    basis: Annotated[BasisSettings | None, NestedSettings(gate=GateCheck.IF_LENS_MATTERS)] = None
    """How the basis is made. `NO_BASIS` if there is none, but None in a multiple-choice run."""
    reading: Annotated[TextSplitSettings | None, NestedSettings(is_inline=True)] = None
    """Set only for imported answers that were not replayed. Their `generation` is None."""
    request: Annotated[RequestSettings | None, NestedSettings(gate=GateCheck.NEVER)] = None
    """The settings, such as the temperature, that the requests of all imported answers share.

    A gate does not compare this part, since it checks each answer's own request.
    """

    @classmethod
    def from_json(cls, stored: Json) -> "RunSettings":
        """Build the settings from their form in a manifest, reversing `to_json`."""
        parts = dict(stored)
        # The fields of these two parts are stored at the top level. Nest them again.
        for name, model in (("weights", WeightsIdentity), ("reading", TextSplitSettings)):
            inline_values = {key: parts.pop(key) for key in model.model_fields if key in parts}
            parts[name] = inline_values or None
        if parts.get("engine"):
            parts["engine"] = BackendInfo.from_stored(parts["engine"])
        return super().from_json(parts)

    def to_json(self) -> Json:
        """Return the settings as a manifest stores them."""
        stored = super().to_json()
        if self.weights and self.generation:
            # A None is normally left out. But runs that have both of these parts have always stored
            # `"marker": None`, and leaving it out would change their fingerprints.
            stored.setdefault("marker", None)
        return stored

    @property
    def fingerprint(self) -> str:
        """The first 12 hex digits of the settings' hash."""
        return digest(self.to_json())[:12]

    @property
    def is_option_ranking_run(self) -> bool:
        """Whether the run holds options' log-likelihoods. It then has no traces, block or basis."""
        return isinstance(self.prompt, RankingSettings)

    @property
    def source(self) -> str:
        """The name of the source that the answers came from.

        A multiple-choice run has no `engine`. Its source is always "hf" (local weights).
        """
        return self.engine.name if self.engine else "hf"

    @property
    def imported_from(self) -> str | None:
        """The kind of file that the answers were imported from, such as `TEXT_IMPORT`, or None."""
        if isinstance(self.engine, ImportSettings):
            return self.engine.of  # `of` is the stored name of the files' format.
        return None

    @property
    def length_unit(self) -> str:
        """The unit of the run's lengths. Imported texts have no tokens until they are replayed."""
        was_replayed = self.block is not None  # Only a replay gives an imported run a `block`.
        is_text = self.imported_from in IMPORTS_WITHOUT_TOKENS and not was_replayed
        return "characters" if is_text else "tokens"

    @property
    def think_budget(self) -> int | None:
        """The number of thinking tokens after which the marker is forced, or None."""
        return self.generation.think_budget if self.generation else None

    @property
    def forced_closing(self) -> tuple[int | None, str | None]:
        """The pair of `think_budget` and the text that is then forced to end the thinking."""
        closing = self.generation.closing if self.generation else None
        return self.think_budget, closing

    def budget(self, kind: str) -> int:
        """Return the budget for this kind of question, or 0 if it is not known."""
        return self.generation.budgets.get(kind, 0) if self.generation else 0

    @property
    def has_basis(self) -> bool:
        """Whether the run has a basis. It has none without local weights, or with `lens=off`."""
        return self.basis not in (None, NO_BASIS)

    @property
    def is_steered(self) -> bool:
        """Whether the model was pushed along the basis, which then changes its tokens too."""
        return isinstance(self.engine, LocalSettings) and self.engine.steer is not None

    @property
    def system(self) -> str | None:
        """The system instruction that the run was given, if any."""
        return self.prompt.system if isinstance(self.prompt, PromptSettings) else None

    def token_differences(self, other: "RunSettings") -> list[Difference]:
        """Return the differences that make two runs draw different tokens.

        A limit (`is_limit`), such as a budget, is not counted, since it only decides where the
        tokens stop. If the list is empty, the runs can reuse each other's tokens up to the limit.
        """
        # The block and the basis normally affect only the signals. With steering, they change the
        # tokens too. If only one run is steered, the setting `steer` is already a difference.
        both_steered = self.is_steered and other.is_steered
        return [
            difference
            for difference in diff(self, other)
            if not difference.setting.is_limit
            and (both_steered or difference.setting.affects is Affects.TOKENS)
        ]
