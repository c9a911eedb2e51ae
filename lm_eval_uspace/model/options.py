"""Our model arguments, and the profiles that give them defaults."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import get_args, get_type_hints

import yaml

from lm_eval_uspace.data.user_files import read_text
from lm_eval_uspace.store.trace import CATEGORIES
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown
from lm_eval_uspace.utils.files import Json, bundled_folder

PATH_OPTIONS = ("lens", "terms", "corpus")
CHOICES = {"gain": ("effective", "stored"), "prompt_format": ("auto", "plain", "magistral")}


@dataclass(frozen=True)
class ModelOptions:
    """Each is a key of a profile and of `--model_args`. None means "detect it"."""

    revision: str = "main"
    lens: str = "auto"
    terms: str | None = None
    corpus: str | None = None
    block: int | None = None
    gain: str = "effective"
    steer: str | None = None
    thinking: bool | None = None
    think_end_token: str | int | None = None
    prompt_format: str = "auto"
    chat_template_args: dict | None = None
    stop_tokens: str | int | list | None = None
    max_gen_toks: int | None = None
    think_budget: int | None = None
    reread: bool = False
    temperature: float | int | None = None
    top_p: float | int | None = None
    top_k: int | None = None
    blocks_path: str | None = None
    final_norm_path: str | None = None

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(ModelOptions).items():
            value, allowed = getattr(self, name), get_args(hint) or (hint,)
            if type(value) not in allowed:
                wanted = " or ".join(t.__name__ for t in allowed if t is not type(None))
                raise UspaceError(f"{name}={value!r} is not valid: its type must be {wanted}.")
            if name in CHOICES and value not in CHOICES[name]:
                raise UspaceError(f"{name}={value} is unknown: use {' or '.join(CHOICES[name])}.")
        if self.steer and SteerOption.of(self.steer).kind in CATEGORIES and self.lens == "off":
            raise UspaceError(f"steer={self.steer} needs the basis. Drop lens=off.")


@dataclass(frozen=True)
class SteerOption:
    """`steer=KIND:STRENGTH`"""

    kind: str
    strength: float

    @classmethod
    def of(cls, text: str) -> "SteerOption":
        kind, _, strength = text.partition(":")
        kinds = (*CATEGORIES, "random")
        if kind not in kinds or not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e-?\d)?", strength):
            raise UspaceError(
                f"steer={text} is not valid. Write KIND:STRENGTH, as in ambiguity:0.1, with a kind "
                f"from {', '.join(kinds)}."
            )
        return cls(kind, float(strength) + 0.0)

    def __str__(self) -> str:
        return f"{self.kind}:{self.strength:.12g}"


NO_STEERING = (
    "steer changes the model's hidden state as it generates, which only uspace-hf and ask on local "
    "weights can do. Drop it, or use those."
)
OPTION_NAMES = tuple(field.name for field in fields(ModelOptions))
OUR_ARGS = (*OPTION_NAMES, "pretrained", "profile", "run_dir", "record", "shard", "enable_thinking")


@dataclass(frozen=True)
class RowLimit:
    """The most rows that the user allows in a batch. If `fixed`, free memory is not asked."""

    most: int | None = None
    fixed: bool = False

    @classmethod
    def of(cls, args: Json) -> "RowLimit":
        """A batch size of 1 is lm-eval's default, so like `auto` it leaves the choice to us."""
        size, most = str(args.get("batch_size", 1)), args.get("max_batch_size")
        if size.startswith("auto"):
            size = "1"
        if not size.isdigit() or int(size) < 1 or (most is not None and int(most) < 1):
            raise UspaceError("--batch_size and --max_batch_size must be 1 or more.")
        if int(size) == 1:
            return cls(most and int(most))
        return cls(min(int(size), int(most or size)), fixed=True)


def find_profile(model: str, chosen: str | None) -> Path | None:
    """The profile given by path or by the name of a bundled one, else the model's own."""
    profiles = sorted((bundled_folder("configs") / "profiles").glob("*.yaml"))
    if chosen is None:
        return next((p for p in profiles if _read(p)["model"].lower() == model.lower()), None)
    if Path(chosen).expanduser().is_file():
        return Path(chosen).expanduser()
    for path in profiles:
        if chosen.lower() in (path.stem, _read(path)["model"].lower()):
            return path
    names = ", ".join(path.stem for path in profiles)
    raise UspaceError(f"profile={chosen} is neither a file nor one of {names}.")


def merge_options(model: str, profile: Path | None, given: Json) -> ModelOptions:
    """Arguments win over the profile. `lens=auto` leaves the choice to the profile."""
    defaults = _read(profile) if profile else {}
    if str(defaults.pop("model", model)).lower() != model.lower():
        # The pin is a commit of another repository.
        defaults.pop("revision", None)
    for name in PATH_OPTIONS:
        if profile and name in defaults and (profile.parent / str(defaults[name])).is_file():
            defaults[name] = str(profile.parent / defaults[name])
    given = {k: v for k, v in given.items() if v is not None and (k, v) != ("lens", "auto")}
    merged = defaults | given
    if merged.get("lens") is False:  # As YAML reads `lens: off`.
        merged["lens"] = "off"
    return ModelOptions(**{**merged, "revision": str(merged.get("revision", "main"))})


class _ProfileLoader(yaml.SafeLoader):
    """YAML would take the last of two equal keys, and read the commit 0123456 as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, value in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(
                    f"line {key.start_mark.line + 1} repeats `{key.value}`. Keep one."
                )
            seen.add(str(key.value))
            if key.value == "revision" and isinstance(value, yaml.ScalarNode):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def _read(path: Path) -> Json:
    try:
        values = yaml.load(read_text(path), _ProfileLoader)
    except yaml.YAMLError as error:
        raise UspaceError(f"Cannot read the profile {path}: {error}") from error
    if not isinstance(values, dict):
        raise UspaceError(f"The profile {path} must hold `key: value` lines, such as `block: 20`.")
    refuse_unknown(values, (*OPTION_NAMES, "model"), f"the profile {path}")
    return values


def parse_args(text: str) -> Json:
    """`key=value,...` or a JSON object, read just as the lm_eval command reads them."""
    if text.lstrip().startswith("{"):
        try:
            return dict(json.loads(text))
        except ValueError as error:
            raise UspaceError(f"Cannot read the arguments as JSON: {error}.") from None
    from lm_eval.utils import simple_parse_args_string  # Reading a run must not wait for lm-eval.

    return dict(simple_parse_args_string(text))
