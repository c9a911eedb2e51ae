"""The settings that belong to one source of answers: our decode loop, vLLM, a server or files.

Each source has a subclass of `BackendInfo`. A run's settings hold one instance, in a field that is
named `engine` whatever the source. The classes annotate each of their fields with a `Setting` (see
`schema.py`), which says:

- `Affects`: whether a change alters the generated tokens, only the signals, or nothing.
- `Prominence`: whether two runs that differ in the setting show it in their tags. `MAIN` means
  always. By default, they show it only if that is needed to tell them apart.
- `name`: what messages call the setting, if that is not the field's name.
- `GateCheck`: whether a gate requires new answers to have the same value as the run on which
  its threshold was fitted. By default, it does.
- `is_secret`: whether the value may hold a credential, for which a placeholder is stored.
- `stores_default`: whether the value is stored even if it is the default. Earlier releases always
  stored these fields, so leaving them out now would change the fingerprints of existing runs.
"""

from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, field_validator

from lm_eval_uspace.store.schema import Affects, GateCheck, Prominence, Setting, SettingsModel
from lm_eval_uspace.utils.files import Json

DEFAULT_TOP_LOGPROBS = 20
"""How many candidates are requested for each token by default. OpenAI's API allows no more."""

SourceName = Annotated[
    str,
    # A gate accepts answers from another source, because one model with the same sampling settings
    # gives similar answers on every source.
    Setting(
        Affects.TOKENS,
        name="source",
        prominence=Prominence.MAIN,
        gate=GateCheck.NEVER,
        stores_default=True,
    ),
]
# A gate does not require equal names here, since one model's name can be written in several ways.
# The gate has a separate check for model names.
_ModelName = Annotated[str, Setting(Affects.TOKENS, gate=GateCheck.NEVER)]
# A setting that changes no result, and so is neither stored nor compared.
_NoEffect = Annotated[Any, Setting(Affects.NOTHING)]
_STORED_EVEN_IF_UNSET = Setting(Affects.TOKENS, stores_default=True)


class BackendInfo(SettingsModel):
    """What generated the answers: a source's name, and its options.

    A source with options has a subclass, which gives `name` a default. An option that no subclass
    declares is assumed to change the tokens.
    """

    model_config = ConfigDict(extra="allow")  # Keep the options that no subclass declares.
    _class_by_name: ClassVar[dict[str, type["BackendInfo"]]] = {}

    name: SourceName
    """The source's name, such as "hf" for `--model uspace-hf`, or "import" for saved files."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Register a subclass under its source's name, so that stored settings find it."""
        super().__pydantic_init_subclass__(**kwargs)
        # A shared base class such as `CompletionSettings` has no default name, and is skipped.
        if not cls.model_fields["name"].is_required():
            cls._class_by_name[cls.model_fields["name"].default] = cls

    @classmethod
    def from_stored(cls, stored: Json) -> "BackendInfo":
        """Load stored settings into the subclass that is registered under their `name`."""
        return cls._class_by_name.get(stored["name"], BackendInfo).from_json(stored)

    @property
    def options(self) -> Json:
        """The stored options, in the form in which `--model_args` takes them."""
        return {key: value for key, value in self.to_json().items() if key != "name"}


class LocalSettings(BackendInfo):
    """The options of our own decode loop."""

    name: SourceName = "hf"
    steer: Annotated[str | None, Setting(Affects.TOKENS, prominence=Prominence.MAIN)] = None
    """How the hidden state is pushed while generating, as `KIND:STRENGTH`.

    KIND names a direction of the basis, as in `general_uncertainty:0.25`. None means no steering.
    """


class VllmSettings(BackendInfo):
    """The arguments that are passed through to vLLM, whose documentation describes them.

    The arguments below change only where and how fast vLLM runs, so a run may be resumed with other
    values. Any other argument, such as `quantization`, is assumed to change the tokens.
    """

    name: SourceName = "vllm"

    # How the work is spread over GPUs.
    tensor_parallel_size: _NoEffect = None
    pipeline_parallel_size: _NoEffect = None
    data_parallel_size: _NoEffect = None
    enable_expert_parallel: _NoEffect = None
    distributed_executor_backend: _NoEffect = None
    disable_custom_all_reduce: _NoEffect = None

    # How much memory it takes.
    gpu_memory_utilization: _NoEffect = None
    kv_cache_memory_bytes: _NoEffect = None
    cpu_offload_gb: _NoEffect = None
    max_model_len: _NoEffect = None
    language_model_only: _NoEffect = None

    # How it batches and compiles.
    max_num_seqs: _NoEffect = None
    max_num_batched_tokens: _NoEffect = None
    enable_chunked_prefill: _NoEffect = None
    enable_prefix_caching: _NoEffect = None
    enforce_eager: _NoEffect = None
    compilation_config: _NoEffect = None

    # Downloads and logging. Like the arguments above, these are not stored as settings, but the
    # manifest still lists them. `is_secret` keeps the access token's value out of that list.
    hf_token: Annotated[Any, Setting(Affects.NOTHING, is_secret=True)] = None
    download_dir: _NoEffect = None
    disable_log_stats: _NoEffect = None


class CompletionSettings(BackendInfo):
    """The options that servers and imported files share.

    Their answers arrive as text. A replay on local weights can add the signals afterwards.
    """

    model: _ModelName
    """The model's name, as the requests or the files give it."""
    trust_template: Annotated[bool, Setting(Affects.SIGNALS, gate=GateCheck.NEVER)] = False
    """Whether the user confirms that the answers' prompts were built with the local chat template.

    A replay rebuilds the prompts with that template.
    """

    @field_validator("trust_template", mode="before")
    @classmethod
    def _check_trust_template(cls, value: object) -> object:
        if not isinstance(value, bool):  # pydantic would also accept values such as "yes" or 1.
            raise ValueError("give True or False")
        return value


class ServerSettings(CompletionSettings):
    """The model arguments of `uspace-api` that shape its requests.

    The server's address is not among them, since on a cluster it changes with every launch.
    """

    name: SourceName = "api"
    extra_body: Annotated[
        Json, Setting(Affects.TOKENS, is_secret=True, diffs_by_key=True, stores_default=True)
    ] = {}
    """Further fields for every request. A value of None removes a field.

    An API key among them is stored as a placeholder (`is_secret`). If two runs differ here, the
    message names the key, such as `top_k` (`diffs_by_key`).
    """
    top_logprobs: Annotated[
        int | None, Setting(Affects.SIGNALS, gate=GateCheck.NEVER, stores_default=True)
    ] = DEFAULT_TOP_LOGPROBS
    """How many candidates to request for each token. None requests no log-probabilities at all."""
    thinking: Annotated[bool | None, _STORED_EVEN_IF_UNSET] = None
    """Whether the model is asked to think. None leaves that to the server."""
    think_end_token: Annotated[str | int | None, _STORED_EVEN_IF_UNSET] = None
    """The marker, as text or as a token id. If None, the marker is detected automatically."""
    chat_template_args: Annotated[Json | None, _STORED_EVEN_IF_UNSET] = None
    """Variables for the server's chat template."""

    @field_validator("top_logprobs", mode="before")
    @classmethod
    def _check_top_logprobs(cls, value: object) -> object:
        is_count = type(value) is int and value >= 0  # `isinstance` would accept True and False.
        if value is not None and not is_count:
            raise ValueError("give 0 or more, or None")
        return value


class ImportSettings(CompletionSettings):
    """What `uspace import` knows of the files that it reads."""

    name: SourceName = "import"
    of: Annotated[str, Setting(Affects.TOKENS, name="format", gate=GateCheck.WITHIN_A_SOURCE)]
    """The format of the imported files, as in an import *of* "chat completions".

    Existing runs and gates store it under the key `of`, so the field cannot be renamed. A gate
    compares it only if both the gate's own answers and the new answers were imported.
    """
