"""Define and check our own keys of `--model_args`, and read the profiles that give them defaults.

A *profile* is a YAML file of these keys for one model. Bundled profiles, in configs/profiles, are
found by the model's name. docs/reference/models.md describes each key for users.
"""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import get_args, get_type_hints

import yaml

from lm_eval_uspace.data.user_files import read_text
from lm_eval_uspace.store.trace import DOUBT_KINDS
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json, bundled_folder

PATH_OPTIONS = ("lens", "terms", "corpus")
"""The options whose value can be the path of a file."""
ALLOWED_VALUES = {"gain": ("effective", "stored"), "prompt_format": ("auto", "plain", "magistral")}
DECIMAL_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e-?\d)?")
"""Matches "2", "-0.5", ".1" or "1e-2", but not "nan" or "inf", which `float` would accept.

The exponent is limited to one digit, to exclude values such as "1e999" that overflow to infinity.
"""
CANNOT_STEER_MESSAGE = (
    "steer changes the model's hidden state as it generates, which only uspace-hf and "
    "`model.ask()` on local weights can do. Remove steer, or use --model uspace-hf."
)


@dataclass(frozen=True)
class ModelOptions:
    """Our options for one model. Each is a key of `--model_args` and of a profile.

    None means that the option was not given. Depending on the option, we then detect the value from
    the model (as for `thinking`), use a default (`corpus`), or leave the feature off (`steer`).
    """

    revision: str = "main"
    """The model's branch or commit on the hub."""
    lens: str = "auto"
    """Where the lens comes from: "auto", "fit", "off", a file or a URL.

    `merge_options` replaces "auto" with the profile's lens. If there is none, "auto" stays, and
    a lens is fitted. With "off", the run has no lens and no basis. A file may hold a finished basis
    in place of a lens.
    """
    terms: str | None = None
    """A JSON file of anchors and poles, in place of the bundled words."""
    corpus: str | None = None
    """A text file to fit the lens on, in place of the bundled passages."""
    block: int | None = None
    """The index of the read-out block, counted from 0."""
    gain: str = "effective"
    """Which version of the final normalisation layer's gain (scale) is used to compute the basis.

    "stored" is the layer's weight w, and "effective" is the factor that the layer applies. Usually
    that factor is w, but in models such as Gemma it is 1 + w.
    """
    steer: str | None = None
    """The direction and strength of steering, such as "ambiguity:0.1". See `SteerOption`."""
    thinking: bool | None = None
    """Whether the model thinks before it answers."""
    think_end_token: str | int | None = None
    """The marker, as text or as a token id."""
    prompt_format: str = "auto"
    """How a question is turned into a prompt.

    "auto" uses the tokenizer's chat template if there is one. "plain" uses no template.
    "magistral" uses the format of Magistral, which is Mistral's reasoning model.
    """
    chat_template_args: dict | None = None
    """Variables to pass to the chat template."""
    stop_tokens: str | int | list | None = None
    """The tokens that end an answer, each as text or as a token id."""
    max_gen_toks: int | None = None
    """The budget: the most tokens that may be generated for one item."""
    think_budget: int | None = None
    """The number of thinking tokens after which the marker is forced."""
    reread: bool = False
    """Whether to replay the traces that are reused from a sibling run with another basis.

    Without a replay, such a trace has coordinates only at the read-out, whose hidden state was
    stored. The replay computes the coordinates of the other tokens too.
    """
    temperature: float | int | None = None
    top_p: float | int | None = None
    top_k: int | None = None
    blocks_path: str | None = None
    """The path of the module that lists the blocks, such as "model.layers"."""
    final_norm_path: str | None = None
    """The path of the norm after the last block, or "identity" if there is none."""

    def __post_init__(self) -> None:
        """Check each value against its field's annotation, and against `ALLOWED_VALUES`."""
        for name, annotation in get_type_hints(ModelOptions).items():
            value = getattr(self, name)
            allowed_types = get_args(annotation) or (annotation,)  # A union's members, or one type.
            if type(value) not in allowed_types:  # isinstance would take True for an int.
                type_names = [cls.__name__ for cls in allowed_types if cls is not type(None)]
                expected = " or ".join(type_names)
                raise UspaceError(f"{name}={value!r} is not valid: its type must be {expected}.")
            if name in ALLOWED_VALUES and value not in ALLOWED_VALUES[name]:
                expected = " or ".join(ALLOWED_VALUES[name])
                raise UspaceError(f"{name}={value} is unknown: use {expected}.")
        if self.steer:
            # `DOUBT_KINDS` names the basis's four directions. A "random" direction needs no basis.
            needs_basis = SteerOption.from_text(self.steer).kind in DOUBT_KINDS
            if needs_basis and self.lens == "off":
                raise UspaceError(f"steer={self.steer} needs the basis. Drop lens=off.")


OPTION_NAMES = tuple(field.name for field in fields(ModelOptions))
OUR_MODEL_ARGS = (
    *OPTION_NAMES,
    # A profile cannot set the remaining keys.
    "pretrained",
    "profile",
    "run_dir",
    "record",  # Whether built-in tasks also get uncertainty scores and a run folder.
    "shard",
    "enable_thinking",  # lm-eval's name for `thinking`.
)
"""All keys of `--model_args` that we read ourselves."""


@dataclass(frozen=True)
class SteerOption:
    """The parsed value of `steer=KIND:STRENGTH`, which pushes the hidden state while generating."""

    kind: str
    """The direction: a category of doubt from `DOUBT_KINDS`, or "random" for comparison.

    It is unrelated to an item's kind.
    """
    strength: float
    """How far each hidden state is moved, as a share of its norm."""

    @classmethod
    def from_text(cls, text: str) -> "SteerOption":
        """Parse a value such as "ambiguity:0.1"."""
        kind, _, strength = text.partition(":")
        kinds = (*DOUBT_KINDS, "random")
        if kind not in kinds or not DECIMAL_NUMBER.fullmatch(strength):
            raise UspaceError(
                f"steer={text} is not valid. Write KIND:STRENGTH, as in ambiguity:0.1, with a kind "
                f"from {', '.join(kinds)}."
            )
        # Adding 0.0 turns -0.0 into 0.0, so that both are written alike in a run's settings.
        return cls(kind, float(strength) + 0.0)

    def __str__(self) -> str:
        # The format drops trailing zeros, so "ambiguity:1.0" becomes "ambiguity:1".
        return f"{self.kind}:{self.strength:.12g}"


@dataclass(frozen=True)
class RowLimit:
    """The user's limit on the number of sequences (rows) in a batch."""

    max_rows: int | None = None
    """The largest number of rows, or None if the user sets no limit."""
    is_fixed: bool = False
    """If True, use `max_rows` rows without checking the free memory. If False, use what fits."""

    @classmethod
    def from_args(cls, args: Json) -> "RowLimit":
        """Read the limit from lm-eval's `batch_size` and `max_batch_size` arguments.

        lm-eval passes a batch size of 1 if the user gave none. We therefore treat 1 like "auto",
        and choose the size ourselves.
        """
        size_text = str(args.get("batch_size", 1))
        if size_text.startswith("auto"):  # This is "auto", or lm-eval's variant "auto:N".
            size_text = "1"
        max_size = args.get("max_batch_size")
        if max_size is not None:
            max_size = int(max_size)
        is_size_valid = size_text.isdigit() and int(size_text) >= 1
        is_max_size_valid = max_size is None or max_size >= 1
        if not (is_size_valid and is_max_size_valid):
            raise UspaceError("--batch_size and --max_batch_size must be 1 or more.")
        size = int(size_text)
        if size == 1:  # We choose the size, up to any `max_batch_size`.
            return cls(max_rows=max_size, is_fixed=False)
        return cls(max_rows=size if max_size is None else min(size, max_size), is_fixed=True)


def find_profile(model: str, chosen: str | None) -> Path | None:
    """Return the profile to use, or None if none is chosen and none is bundled for the model.

    Args:
        model: The model's name.
        chosen: The `profile` argument, or None if it was not given. It is the path of a file, the
            name of a bundled profile, or the name of a model that has a bundled profile.
    """
    bundled = sorted((bundled_folder("configs") / "profiles").glob("*.yaml"))
    if chosen is None:
        for path in bundled:
            if _read_profile(path)["model"].lower() == model.lower():
                return path
        return None
    if Path(chosen).expanduser().is_file():
        return Path(chosen).expanduser()
    for path in bundled:
        if chosen.lower() in (path.stem, _read_profile(path)["model"].lower()):
            return path
    names = ", ".join(path.stem for path in bundled)
    raise UspaceError(f"profile={chosen} is neither a file nor one of {names}.")


def merge_options(model: str, profile: Path | None, arguments: Json) -> ModelOptions:
    """Combine the user's arguments with a profile's defaults. The arguments win.

    An argument whose value is None does not override the profile. Neither does `lens=auto`.
    """
    merged = _profile_defaults(profile, model) if profile else {}
    for name, value in arguments.items():
        is_unset = value is None or (name == "lens" and value == "auto")
        if not is_unset:
            merged[name] = value
    if merged.get("lens") is False:  # YAML reads `lens: off` as False.
        merged["lens"] = "off"
    # A revision must be text, but lm-eval parses the argument revision=1234567 as a number.
    merged["revision"] = str(merged.get("revision", "main"))
    return ModelOptions(**merged)


def parse_args(text: str) -> Json:
    """Parse `key=value,...` or a JSON object, just as the lm_eval command does."""
    if text.lstrip().startswith("{"):
        try:
            return dict(json.loads(text))
        except ValueError as error:
            raise UspaceError(f"Cannot read the arguments as JSON: {error}.") from None
    # Imported here, so that commands that only read a run need not wait for lm-eval to load.
    from lm_eval.utils import simple_parse_args_string

    return dict(simple_parse_args_string(text))


def _profile_defaults(profile: Path, model: str) -> Json:
    """Return a profile's options as they apply to `model`."""
    defaults = _read_profile(profile)
    # A profile's optional key `model` names the model that it was written for.
    profile_model = str(defaults.pop("model", model))
    if profile_model.lower() != model.lower():
        # The user chose this profile for another model, such as a local copy. The other options
        # still apply, but the branch or commit belongs to the repository of `profile_model`.
        defaults.pop("revision", None)
    for name in PATH_OPTIONS:
        if name in defaults:
            path = profile.parent / str(defaults[name])  # Paths are relative to the profile.
            # Any other value stays as it is, since `lens` may also be "fit" or a URL.
            if path.is_file():
                defaults[name] = str(path)
    return defaults


def _read_profile(path: Path) -> Json:
    try:
        values = yaml.load(read_text(path), _ProfileLoader)
    except yaml.YAMLError as error:
        raise UspaceError(f"Cannot read the profile {path}: {error}") from error
    if not isinstance(values, dict):
        raise UspaceError(f"The profile {path} must hold `key: value` lines, such as `block: 20`.")
    refuse_unknown_keys(values, (*OPTION_NAMES, "model"), f"the profile {path}")
    return values


class _ProfileLoader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys, and reads a revision as text.

    The usual loader silently keeps the last of two equal keys. It also reads the commit 0123456 as
    an octal number, which `str` would not turn back into the same digits.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen_keys = set()
        for key_node, value_node in node.value:
            key = str(key_node.value)  # YAML also allows a list as a key, which is not hashable.
            if key in seen_keys:
                line = key_node.start_mark.line + 1
                raise yaml.YAMLError(f"line {line} repeats `{key}`. Keep one.")
            seen_keys.add(key)
            if key == "revision" and isinstance(value_node, yaml.ScalarNode):
                value_node.tag = self.DEFAULT_SCALAR_TAG  # This is the tag of a string.
        return super().construct_mapping(node, deep)
