"""`uspace fetch`: download all that a run will need, so that it then works offline."""

import argparse

from lm_eval_uspace.cli.reading import comma_list
from lm_eval_uspace.cli.run_flags import RunFlags, add_run_flags
from lm_eval_uspace.data.tasks import TaskItems, check_metadata
from lm_eval_uspace.grading.grader import split_grading
from lm_eval_uspace.grading.judge import DEFAULT_JUDGE, open_judge
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.harness.preparing import fetch_builtin_tasks
from lm_eval_uspace.model.text_model import Entailment, TextCheckpoint
from lm_eval_uspace.scores.baselines.method import baselines
from lm_eval_uspace.scores.baselines.samples import SampledMethod
from lm_eval_uspace.scores.baselines.similarity import Similarity
from lm_eval_uspace.sources.source import open_source
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import refuse_unknown
from lm_eval_uspace.utils.files import cache_dir

READERS = {"nli": Entailment, "similarity": Similarity}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    add = parser.add_argument
    add("--limit", help="as for lm_eval; all items are fetched either way")
    about = "also the helper models of these baselines, as for `uspace score`"
    add("--add", type=comma_list, action="extend", default=[], metavar="NAME,...", help=about)
    for reader in READERS:
        add(f"--{reader}_model", metavar="NAME", help="as for `uspace score`")
    about = "also the judge of `uspace grade`: the default one, or the one named"
    add("--judge", nargs="?", const=DEFAULT_JUDGE, metavar="NAME", help=about)


def run(args: argparse.Namespace) -> int:
    flags, methods = RunFlags.of(args), baselines()
    refuse_unknown(args.add, methods, "--add")
    _fetch_items(flags)
    _fetch_model(flags)
    asked = [method for method in map(methods.get, args.add) if method]
    helpers = {m.reader: m.default_reader for m in asked if issubclass(m, SampledMethod)}
    helpers |= {reader: name for reader in READERS if (name := vars(args)[f"{reader}_model"])}
    for reader, name in helpers.items():
        READERS[reader](TextCheckpoint(name, f"--{reader}_model", "float32", "cpu"))
        print_safely(f"Fetched the helper model {name}.")
    if args.judge or split_grading(flags.metadata.get("grading"))[0] == JUDGE:
        judge = open_judge(args.judge)
        if checkpoint := getattr(judge, "checkpoint", None):
            checkpoint.download()
        print_safely(f"Fetched the judge {judge.name}.")
    print_safely(
        f"All is in the hub's cache and in {cache_dir()}. Where both are shared, set "
        "HF_HUB_OFFLINE=1 and run as usual."
    )
    return 0


def _fetch_items(flags: RunFlags) -> None:
    ours = [task for task in flags.tasks if task.startswith("uspace_")]
    stock = [task for task in flags.tasks if task not in ours]
    if not stock:  # A stock task may read keys of its own.
        check_metadata(flags.metadata)
    for task in ours:
        print_safely(f"Fetched {task}: {len(TaskItems.load(task, flags.metadata).items):,} items.")
    if stock:
        fetch_builtin_tasks(stock, flags.include_path, flags.metadata)
        print_safely(f"Fetched {', '.join(stock)}.")


def _fetch_model(flags: RunFlags) -> None:
    """Settling a run's settings reads every file that it needs, but loads no weights."""
    source = open_source(flags.source, **flags.model_args)
    if recorder := source.recorder:
        recorder.settings(recorder.usual_setup(flags.system), source.engine)
        lens = "" if recorder.spec.options.lens in ("auto", "fit", "off") else " and its lens"
        print_safely(f"Fetched {source.model}{lens}.")
