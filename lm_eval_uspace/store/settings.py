"""The settings of a run, which are all the values that can change a trace.

`RunSettings` holds them all, in groups such as `GenerationSettings`. Manifests store the settings,
and run folders are named by their hash, so the fields' names and stored form must not change.

A field's `Setting` annotation says how to treat two runs that differ in the field. For example,
`Setting(Affects.TOKENS, name="until")` says that their tokens may differ, and that messages call
the field "until". `schema.py` documents the other arguments.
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

# The formats of the files that answers can be imported from.
AUTHORS_IMPORT = "traces"  # The files of token ids that the paper's authors use.
COMPLETION_IMPORT = "chat completions"
LM_EVAL_LOG_IMPORT = "logged samples"  # What lm-eval's --log_samples writes.
TEXT_IMPORT = "texts"  # A table of answers that has neither log-probabilities nor counts of tokens.
IMPORTS_WITHOUT_TOKENS = (LM_EVAL_LOG_IMPORT, TEXT_IMPORT)
"""The formats that give only an answer's text, and not its tokens or their number."""

_MAIN_TOKEN_SETTING = Setting(Affects.TOKENS, prominence=Prominence.MAIN)
"""A setting that changes the tokens. If runs differ in it, their tags always show it."""
_DERIVED_TOKEN_SETTING = Setting(Affects.TOKENS, prominence=Prominence.DERIVED)
"""A setting that changes the tokens, but mostly follows from another setting.

If runs differ in it, messages mention it only if nothing else differs.
"""


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn, for code that needs no other part of `GenerationSettings`.

    The defaults are greedy decoding, with top-p and top-k off.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


class GenerationSettings(SettingsModel):
    """How a run samples, and when an answer ends.

    The type `int | float` stops pydantic from converting 1 to 1.0, which would change the hash.
    """

    temperature: Annotated[int | float, _MAIN_TOKEN_SETTING]
    """0 is greedy."""
    top_p: Annotated[int | float, _MAIN_TOKEN_SETTING]
    """Only the likeliest tokens whose probabilities add up to this are drawn. 1 is off."""
    top_k: Annotated[int, _MAIN_TOKEN_SETTING]
    """Only this many of the likeliest tokens are drawn. 0 is off."""
    budgets: Annotated[
        dict[str, int],
        # A gate does not compare budgets. It checks the length of each answer instead.
        Setting(
            Affects.TOKENS,
            name="max_gen_toks",
            prominence=Prominence.MAIN,
            gate=GateCheck.NEVER,
            is_limit=True,
        ),
    ]
    """The budget for each kind of item. Users set it with lm-eval's option `max_gen_toks`."""
    stop_strings: Annotated[dict[str, list[str]], Setting(Affects.TOKENS, name="until")]
    """The texts that end an answer, for each kind of item."""
    stop_tokens: Annotated[list[int], _DERIVED_TOKEN_SETTING]
    """The ids of the tokens that end an answer."""
    think_budget: Annotated[
        int | None, Setting(Affects.TOKENS, prominence=Prominence.MAIN, is_limit=True)
    ] = None
    """After this many tokens of thinking, the marker is forced. None sets no such limit."""
    closing: Annotated[
        str | None, Setting(Affects.TOKENS, prominence=Prominence.DERIVED, is_limit=True)
    ] = None
    """The marker with its usual white space, which is the text to force at `think_budget`.

    It is set only if there is a `think_budget` and the marker has such white space.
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
    """The fields that we add to each request to a server, for example to turn its penalties off.

    None with local weights, and for a server whose traits are unknown.
    """
    servers_own: Annotated[
        list[str] | None,
        # A gate made on a server that ignores `top_k` does not hold for local weights that use it.
        Setting(Affects.TOKENS, name="server's own sampling", gate=GateCheck.ACROSS_SOURCES),
    ] = None
    """The *server's own* options: the sampling options for which it refuses or ignores our value.

    An example is ["top_k"]. None if there are no such options.
    """

    @property
    def is_greedy(self) -> bool:
        """Whether the same prompt gets the same answer, whatever the seed."""
        if "temperature" in (self.servers_own or ()):
            return False  # The server chooses the temperature, and we do not know its value.
        return self.temperature == 0

    @property
    def sampling(self) -> Sampling:
        """The temperature, top-p and top-k."""
        return Sampling(self.temperature, self.top_p, self.top_k)

    def sampling_text(self) -> str:
        """Describe the sampling that we asked for, and name any options that a server overrode."""
        if self.is_greedy:
            text = "greedy"
        else:
            top_k = self.top_k or "off"
            text = f"temperature {self.temperature}, top-p {self.top_p}, top-k {top_k}"
        if self.servers_own:
            text += f", but the server's own {', '.join(self.servers_own)}"
        return text


class ThinkingMarker(SettingsModel):
    """The text that ends a model's thinking, such as `</think>`.

    Messages call both fields `think_end_token`, since that one option determines both.
    """

    text: Annotated[str, Setting(Affects.TOKENS, name="think_end_token")]
    token: Annotated[
        int | None, Setting(Affects.TOKENS, name="think_end_token", prominence=Prominence.DERIVED)
    ]
    """The marker's token id. None for a marker of several tokens, which is found by its text."""


@dataclass(frozen=True)
class Setup:
    """How a model is asked: its sampling, budgets, system instruction and form of prompt."""

    generation: GenerationSettings
    system: str | None = None
    """The system instruction."""
    form: Literal["user", "task", "messages", "raw"] = "user"
    """What an item's prompt holds.

    - "user": one user message of a chat. Our tasks use this form, and built-in tasks the others.
    - "task": one user message that a built-in task wrote. A server's answer to it is not stripped,
      since the task's filters expect the white space.
    - "messages": a whole conversation in JSON, to send to a server.
    - "raw": finished text for local weights, to which we apply no chat template.
    """
    marker: ThinkingMarker | None = None
    """The model's marker. It is set only for the form "raw"; other forms use the chat template."""
    template_args: Json = field(default_factory=dict)
    """The arguments with which the prompt was rendered and tokenised. Only for the form "raw"."""

    def with_generation(self, **changes: Any) -> "Setup":
        """Return a copy with these fields of `generation` changed."""
        return replace(self, generation=self.generation.with_changes(**changes))


class WeightsIdentity(SettingsModel):
    """The hashes and loading options that identify a model, regardless of where it is stored."""

    weights_sha256: Annotated[str, Setting(Affects.TOKENS, name="weights")]
    """A hash of the weights' files."""
    vocabulary_sha256: Annotated[str, Setting(Affects.TOKENS, name="tokenizer")]
    """A hash of the tokenizer's vocabulary."""
    dtype: Annotated[str, _MAIN_TOKEN_SETTING]
    """The number format in which the model computes, such as "bfloat16"."""
    loading: Annotated[Json, Setting(Affects.TOKENS, diffs_by_key=True)]
    """The user's arguments for loading the weights, which override the model's config."""
    extras_sha256: Annotated[str | None, Setting(Affects.TOKENS, name="custom code or adapter")] = (
        None
    )
    """A hash of what the model needs beyond its weights: custom code, or its adapters' options."""


class PromptSettings(SettingsModel):
    """How an item's text becomes the model's prompt.

    Without local weights, the chat template is unknown, so only `format` and `system` are set.
    """

    format: Annotated[str, Setting(Affects.TOKENS, name="prompt_format")]
    """With local weights, how we build the prompt: "template", "plain", "magistral" or "task".

    Without local weights, a server builds the prompt, and this is the value of `Setup.form`.
    """
    system: Annotated[str | None, _MAIN_TOKEN_SETTING]
    """The system instruction."""
    template_args: Annotated[Json | None, Setting(Affects.TOKENS, diffs_by_key=True)] = None
    """The variables that the chat template is rendered with."""
    template_sha256: Annotated[str | None, Setting(Affects.TOKENS, name="chat_template")] = None
    """A hash of the chat template."""
    example_sha256: Annotated[
        str | None, Setting(Affects.TOKENS, name="tokenised prompt", prominence=Prominence.DERIVED)
    ] = None
    """A hash of one example prompt's tokens, including special tokens that the tokenizer adds."""


class RankingSettings(SettingsModel):
    """The value of `RunSettings.prompt` in a *multiple-choice run*.

    Such a run ranks given options by log-likelihood, and generates nothing. This differs from an
    item of the kind `choice`, for which the model writes an answer.

    Each loading argument that can change a log-likelihood is stored as an extra string field.
    """

    model_config = ConfigDict(extra="allow")

    format: Annotated[
        Literal["choices"], Setting(Affects.TOKENS, name="prompt_format", stores_default=True)
    ] = "choices"


class BasisSettings(SettingsModel):
    """How the basis is made. A field is None if it does not apply to a basis of this origin."""

    source: Annotated[str, Setting(Affects.SIGNALS, name="lens", prominence=Prominence.MAIN)]
    """Where the basis comes from. Users choose this with the option `lens`.

    - "fit": it is computed from a lens that we fit.
    - "published": it is computed from a lens that is read from a file or URL.
    - "file": the basis itself is read from a file, so no lens is needed.
    - "off": the run has no basis.
    """
    terms_sha256: Annotated[str | None, Setting(Affects.SIGNALS, name="terms")] = None
    """A hash of the *terms*, which are the anchors and poles."""
    gain: Annotated[str | None, Setting(Affects.SIGNALS)] = None
    """Which factor the final normalisation layer is taken to apply to each dimension.

    The basis is computed from the output layer's weights times this factor. With "stored", it is
    the normalisation's weight w. With "effective", it is the true factor, which in Gemma is 1 + w.
    """
    final_norm: Annotated[str | None, Setting(Affects.SIGNALS, name="final_norm_path")] = None
    """The module name of the normalisation layer after the last block, such as "norm"."""
    sha256: Annotated[str | None, Setting(Affects.SIGNALS, name="lens file or corpus")] = None
    """A hash of the input: the passages ("fit"), the lens ("published") or the basis ("file")."""


# Unlike the constructor, `model_construct` builds no pydantic validator, which saves import time.
NO_BASIS = BasisSettings.model_construct(source="off")
"""The value of `RunSettings.basis` for a run without a basis."""


class TextSplitSettings(SettingsModel):
    """How imported text is split into thinking and answer, in a run without local weights."""

    thinking: Annotated[list[Any], Setting(Affects.TOKENS)]
    """A pair of the user's options: whether the model thinks, and the marker's text.

    An example is [True, "</think>"]. An entry is None if the user did not give that option.
    """
    stop_strings: Annotated[dict[str, list[str]], Setting(Affects.TOKENS, name="until")]
    """The texts at which an answer is cut, for each kind of item."""


class RunSettings(SettingsModel):
    """All the values that can change a run's traces. Their hash ends the run folder's name.

    A field is None if it does not apply to the run. For example, a multiple-choice run (see
    `RankingSettings`) has only `weights` and `prompt`.
    """

    block: Annotated[
        int | None,
        Setting(Affects.SIGNALS, prominence=Prominence.MAIN, gate=GateCheck.IF_LENS_MATTERS),
    ] = None
    """The block at which the read-out is taken. None for a run without local weights."""
    weights: Annotated[WeightsIdentity | None, NestedSettings(is_inline=True)] = None
    """The local weights that generated or replayed the answers, if any did."""
    engine: Annotated[BackendInfo | None, NestedSettings()] = None
    """The name and options of the run's source. Despite the field's name, this is any source."""
    generation: Annotated[GenerationSettings | None, NestedSettings()] = None
    prompt: Annotated[PromptSettings | RankingSettings | None, NestedSettings()] = None
    marker: Annotated[ThinkingMarker | None, NestedSettings()] = None
    """What ends the thinking. None if the model does not think, or without local weights."""
    basis: Annotated[BasisSettings | None, NestedSettings(gate=GateCheck.IF_LENS_MATTERS)] = None
    """How the basis is made. To test whether there is one, use `has_basis`.

    A run with traces but no basis, such as a server's, stores `NO_BASIS`. A multiple-choice run has
    no traces, and stores None.
    """
    reading: Annotated[TextSplitSettings | None, NestedSettings(is_inline=True)] = None
    """Takes the place of `generation` in a run whose answers were imported and not replayed."""
    request: Annotated[RequestSettings | None, NestedSettings(gate=GateCheck.NEVER)] = None
    """For imported answers, the values that are equal in all their requests, such as `top_p`.

    A gate does not compare this group, since it checks each answer's own request.
    """

    @classmethod
    def from_json(cls, stored: Json) -> "RunSettings":
        """Build the settings from their form in a manifest, reversing `to_json`."""
        fields = dict(stored)
        # These two groups are `is_inline`: their fields are stored at the top level. Nest them.
        for name, group in (("weights", WeightsIdentity), ("reading", TextSplitSettings)):
            inline_values = {key: fields.pop(key) for key in group.model_fields if key in fields}
            fields[name] = inline_values or None
        if fields.get("engine"):
            fields["engine"] = BackendInfo.from_stored(fields["engine"])
        return super().from_json(fields)

    def to_json(self) -> Json:
        """Return the settings as a manifest stores them."""
        stored = super().to_json()
        if self.weights and self.generation:
            # A None is normally left out. But runs with both of these groups have always stored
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
        """The name of the back end that gave the answers, such as "hf" or "vllm".

        A multiple-choice run has no `engine`. Its source is always "hf" (local weights).
        """
        return self.engine.name if self.engine else "hf"

    @property
    def imported_from(self) -> str | None:
        """The format of the imported files, such as `TEXT_IMPORT`. None if nothing was imported."""
        if isinstance(self.engine, ImportSettings):
            return self.engine.of  # As in "an import *of* texts".
        return None

    @property
    def length_unit(self) -> str:
        """The unit of the answers' lengths: "tokens", or "characters" if the tokens are unknown."""
        has_local_weights = self.block is not None
        if has_local_weights:  # A replay tokenises even the answers that were imported as text.
            return "tokens"
        return "characters" if self.imported_from in IMPORTS_WITHOUT_TOKENS else "tokens"

    @property
    def think_budget(self) -> int | None:
        """The number of thinking tokens after which the marker is forced, or None."""
        return self.generation.think_budget if self.generation else None

    @property
    def forced_closing(self) -> tuple[int | None, str | None]:
        """When and how the thinking is forced to end, as the pair (`think_budget`, `closing`)."""
        closing = self.generation.closing if self.generation else None
        return self.think_budget, closing

    def budget(self, kind: str) -> int:
        """Return the budget for this kind of item. 0 means unknown, as for imported text."""
        return self.generation.budgets.get(kind, 0) if self.generation else 0

    @property
    def has_basis(self) -> bool:
        """Whether the run has a basis. It has none without local weights, or with `lens=off`."""
        return self.basis not in (None, NO_BASIS)

    @property
    def is_steered(self) -> bool:
        """Whether the answers were generated with steering."""
        return isinstance(self.engine, LocalSettings) and self.engine.steer is not None

    @property
    def system(self) -> str | None:
        """The system instruction that the run was given, if any."""
        return self.prompt.system if isinstance(self.prompt, PromptSettings) else None

    def token_differences(self, other: "RunSettings") -> list[Difference]:
        """Return the differences that make two runs draw different tokens.

        If the list is empty, each run can reuse the other's tokens, up to its own budget.
        """
        # A limit, such as a budget, decides only where the tokens stop.
        differences = [
            difference for difference in diff(self, other) if not difference.setting.is_limit
        ]
        if self.is_steered and other.is_steered:
            # Steering uses the block and the basis, so these signal settings change the tokens too.
            return differences
        # If only one run is steered, the setting `steer` is itself among the differences returned.
        return [
            difference for difference in differences if difference.setting.affects is Affects.TOKENS
        ]
