"""Read the flags of an `lm_eval` command, for `uspace check` and `uspace fetch`.

Both commands prepare a run, so they accept that run's whole command line and its `--config` file.
"""

import argparse
import json
from dataclasses import dataclass

from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS
from lm_eval_uspace.harness.preparing import read_config
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.sources import SOURCES
from lm_eval_uspace.sources.source import DEFAULT_MODEL, source_class
from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

PAPER_TASKS = [f"uspace_{name}" for name in PAPER_BENCHMARKS]
"""The tasks that `--tasks uspace` stands for."""
LM_EVAL_MODELS = [f"uspace-{name}" for name in SOURCES]
"""The values that `--model` may have."""
_MODEL_FLAGS = ("device", "batch_size", "max_batch_size")
"""Flags with a value that lm-eval passes to the model as if they were in `--model_args`.

`--trust_remote_code` is passed on too. It takes no value, so it is declared separately.
"""
_IGNORED_FLAGS = (
    "--seed",
    "--output_path",
    "--num_fewshot",
    "--apply_chat_template",
    "--log_samples",
)
"""Flags that are accepted only so that a run's whole command line can be pasted."""


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Declare lm-eval's flags, and a positional argument as a short way to name the model."""
    parser.add_argument(
        "name", nargs="?", metavar="MODEL", help="the model's folder, hub name or name on a server"
    )
    parser.add_argument("--config", metavar="FILE", help="as for lm_eval; flags override this file")
    parser.add_argument(
        "--model", choices=LM_EVAL_MODELS, help="as for lm_eval (default: uspace-hf)"
    )
    parser.add_argument("--tasks", nargs="+", help="as for lm_eval (default: uspace_demo)")
    parser.add_argument("--metadata", type=json.loads, help="as for lm_eval")
    for flag in ("--model_args", "--gen_kwargs"):
        parser.add_argument(flag, nargs="+", help="as for lm_eval")
    for name in ("system_instruction", "include_path", *_MODEL_FLAGS):
        parser.add_argument(f"--{name}", help="as for lm_eval")
    # The default is None and not False, so that it does not replace the config file's value.
    parser.add_argument(
        "--trust_remote_code", action="store_true", default=None, help="as for lm_eval"
    )
    # The ignored flags are declared as aliases of a single option, whose value is never read.
    parser.add_argument(*_IGNORED_FLAGS, nargs="?", help="as for lm_eval; they change nothing here")


@dataclass(frozen=True)
class RunFlags:
    """A run's settings, from the flags and the config file together. A flag wins over the file."""

    source: str
    """The source's name, such as "hf" for `--model uspace-hf`."""
    model_args: Json
    tasks: list[str]
    gen_kwargs: Json
    metadata: Json
    system: str | None
    """The system instruction."""
    include_path: str | None
    """A folder of the user's own task files."""

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "RunFlags":
        """Combine the parsed flags from `add_run_flags` with the config file that they name."""
        _recover_model_name(args)  # This may change `args`, so it must come first.
        given_flags = {name: value for name, value in vars(args).items() if value is not None}
        settings = read_config(args.config) | given_flags
        lm_eval_model = settings.get("model", "uspace-hf")
        # argparse has already checked `--model`, so a wrong value must come from the config file.
        if lm_eval_model not in LM_EVAL_MODELS:
            raise UspaceError(
                f"{args.config} sets `model` to {lm_eval_model}, which is not a uspace model. "
                "Add --model uspace-hf to override it."
            )
        source = lm_eval_model.removeprefix("uspace-")
        return cls(
            source=source,
            model_args=_model_args(source, settings, args),
            tasks=_task_names(settings.get("tasks") or "uspace_demo"),
            gen_kwargs=_parse_mapping(settings.get("gen_kwargs")),
            metadata=settings.get("metadata") or {},
            system=settings.get("system_instruction"),
            include_path=settings.get("include_path"),
        )


def _recover_model_name(args: argparse.Namespace) -> None:
    """Move the model's name to `args.name`, if a flag that takes several words swallowed it.

    That happens in `uspace check --model_args dtype=float32 gpt2`. The last word is taken for the
    name if it is neither `key=value` nor the end of a JSON object. `--tasks` also takes several
    words, but is left alone, because a model's name looks just like a task's.
    """
    for words in (args.model_args, args.gen_kwargs):
        # `words` is None if the flag was not given. A single word must be the flag's own value.
        if args.name or not words or len(words) == 1:
            continue
        if "=" not in words[-1] and "}" not in words[-1]:
            args.name = words.pop()


def _model_args(source: str, settings: Json, args: argparse.Namespace) -> Json:
    """Return the source's arguments: `model_args`, the model's name, and flags such as `device`."""
    # The key that names the model is "pretrained" for local weights, and "model" for a server.
    name_key = source_class(source).model_argument_name
    model_args = _parse_mapping(settings.get("model_args"))
    # A name in --model_args wins over the positional name, which wins over the config file.
    came_from_flag = bool(args.model_args)  # If not, `model_args` came from the config file.
    is_named_by_flag = came_from_flag and name_key in model_args
    if args.name and not is_named_by_flag:
        model_args[name_key] = args.name
    # Only local weights have a default. For a server, the name stays None if the user gave none.
    model_args.setdefault(name_key, DEFAULT_MODEL if name_key == "pretrained" else None)
    Shard.parse(model_args.get("shard"))  # Called only to raise an error unless it is None or I/N.

    flag_names = (*_MODEL_FLAGS, "trust_remote_code")
    from_flags = {name: settings[name] for name in flag_names if settings.get(name)}
    # For example, `--model_args device=cpu` wins over `--device cuda`.
    return from_flags | model_args


def _task_names(tasks: str | list[str]) -> list[str]:
    """Split the value of `--tasks` at its commas, and replace the group `uspace` by its tasks."""
    text = tasks if isinstance(tasks, str) else ",".join(tasks)
    names = []
    for name in text.split(","):
        if name == "uspace":
            names += PAPER_TASKS
        else:
            names.append(name)
    return names


def _parse_mapping(value: Json | list[str] | str | None) -> Json:
    """Read `model_args` or `gen_kwargs` in any form that a config file or a flag gives them.

    For example, `{"a": 1}` can be given as that dict, as a JSON string, as "a=1" or as ["a=1"].
    """
    if isinstance(value, str):
        return parse_args(value)
    if isinstance(value, list):
        return parse_args(",".join(value))
    return dict(value or {})
