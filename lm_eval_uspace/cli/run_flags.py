"""lm_eval's flags, for the commands that prepare a run: `check` and `fetch`."""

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

GROUP = [f"uspace_{name}" for name in PAPER_BENCHMARKS]
KINDS = [f"uspace-{name}" for name in SOURCES]
_OF_THE_MODEL = ("device", "batch_size", "max_batch_size")
# So that a run's whole command line can be pasted.
_WITHOUT_EFFECT = ("--seed", "--output_path", "--num_fewshot", "--apply_chat_template")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="MODEL", help="a name on the hub, a folder, or a server's name")
    add("--config", metavar="FILE", help="as for lm_eval; flags replace its keys")
    add("--model", choices=KINDS, help="as for lm_eval (default: uspace-hf)")
    add("--tasks", nargs="+", help="as for lm_eval (default: uspace_demo)")
    add("--metadata", type=json.loads, help="as for lm_eval")
    for flag in ("--model_args", "--gen_kwargs"):
        add(flag, nargs="+", help="as for lm_eval")
    for name in ("system_instruction", "include_path", *_OF_THE_MODEL):
        add(f"--{name}", help="as for lm_eval")
    add("--trust_remote_code", action="store_true", default=None, help="as for lm_eval")
    add(
        *_WITHOUT_EFFECT,
        "--log_samples",
        nargs="?",
        help="as for lm_eval; they change nothing here",
    )


@dataclass(frozen=True)
class RunFlags:
    """What the flags and the config file say together."""

    source: str
    model_args: Json
    tasks: list[str]
    gen_kwargs: Json
    metadata: Json
    system: str | None
    include_path: str | None

    @classmethod
    def of(cls, args: argparse.Namespace) -> "RunFlags":
        # These flags take several words, and so also the model's name if it follows them.
        for words in (args.model_args, args.gen_kwargs):
            if words and words[1:] and not args.name and not {"=", "}"} & set(words[-1]):
                args.name = words.pop()
        given = read_config(args.config) | {k: v for k, v in vars(args).items() if v is not None}
        if (kind := given.get("model", KINDS[0])) not in KINDS:
            raise UspaceError(f"{args.config} is for the model {kind}. Add --model uspace-hf.")
        source = kind.removeprefix("uspace-")
        key, model_args = source_class(source).model_key, _assignments(given.get("model_args"))
        model_args |= (
            {key: args.name} if args.name and not (args.model_args and key in model_args) else {}
        )
        model_args.setdefault(key, DEFAULT_MODEL if key == "pretrained" else None)
        more = {
            name: given[name] for name in (*_OF_THE_MODEL, "trust_remote_code") if given.get(name)
        }
        Shard.parse(model_args.get("shard"))
        typed = given.get("tasks") or ["uspace_demo"]
        names = ",".join([typed] if isinstance(typed, str) else typed).split(",")
        return cls(
            source,
            more | model_args,
            [task for name in names for task in (GROUP if name == "uspace" else [name])],
            _assignments(given.get("gen_kwargs")),
            given.get("metadata") or {},
            given.get("system_instruction"),
            given.get("include_path"),
        )


def _assignments(given: Json | list[str] | str | None) -> Json:
    """As a config file or the command line has them: a mapping, JSON, or key=value."""
    if not isinstance(given, list | str):
        return dict(given or {})
    return parse_args(given if isinstance(given, str) else ",".join(given))
