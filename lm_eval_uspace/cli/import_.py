"""`uspace import PATH...`"""

import argparse
import json
import shlex

from lm_eval_uspace.cli.reading import path_of
from lm_eval_uspace.data.tasks import Tasks
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.sources.files.source import Importer, find_answers
from lm_eval_uspace.words import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "the authors' trace files, saved chat completions or logged samples; or their folder"
    add("paths", nargs="+", type=path_of, metavar="PATH", help=about)
    add("--tasks", metavar="TASK", help="the one task whose items the answers name by id")
    about = "as for lm_eval; pretrained=WEIGHTS replays the answers, and run_dir says where they go"
    add("--model_args", default="", help=about)
    add("--gen_kwargs", default="", help="as for lm_eval, where the files do not say")
    add("--metadata", type=json.loads, default={}, help="as for lm_eval")
    add("--system_instruction", help="as for lm_eval, if the answers were generated with one")
    add("--seed", type=int, default=1234, help="for files that name none (default: 1234)")


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.seed < 2**32:
        raise UspaceError(f"--seed {args.seed} is not valid: give a whole number below 2**32.")
    model_args, tasks = parse_args(args.model_args), Tasks(args.tasks, args.metadata)
    root = path_of(str(model_args.pop("run_dir", "uspace_runs")))
    importer = Importer(
        root, tasks, model_args, parse_args(args.gen_kwargs), args.system_instruction
    )
    prepared = [importer.prepare(found) for found in find_answers(args.paths, tasks, args.seed)]
    folders = []
    for found, tracer in prepared:
        made, said = importer.save(found, tracer)
        folders.append(str(made.path))
        print(printable(f"{found.model}, {said}"))
    print(f"Next: {shlex.join(['uspace', 'report', *dict.fromkeys(folders)])}")
    return 0
