"""`uspace fetch`: download everything that a run will need, so that it then works offline.

The command takes the run's `lm_eval` flags. It fetches the tasks' items, the model and its lens,
and optionally the judge and the helper models. A *helper model* is a model that a baseline uses to
compare sampled answers. Most downloads happen as a side effect: the command opens each task or
model as a run would, which fills the caches.
"""

import argparse

from lm_eval_uspace.cli.arguments import parse_comma_list
from lm_eval_uspace.cli.run_flags import RunFlags, add_run_flags
from lm_eval_uspace.data.tasks import TaskItems, check_metadata
from lm_eval_uspace.grading.grader import split_grading
from lm_eval_uspace.grading.judge import DEFAULT_JUDGE, open_judge
from lm_eval_uspace.grading.rules import JUDGE
from lm_eval_uspace.harness.preparing import fetch_builtin_tasks
from lm_eval_uspace.model.text_model import EntailmentModel, HelperCheckpoint
from lm_eval_uspace.scores.baselines.method import baselines
from lm_eval_uspace.scores.baselines.samples import SampledMethod
from lm_eval_uspace.scores.baselines.similarity import Similarity
from lm_eval_uspace.sources.source import open_source
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import refuse_unknown_keys
from lm_eval_uspace.utils.files import cache_dir

HELPER_CLASSES = {"nli": EntailmentModel, "similarity": Similarity}
"""The class that loads a helper model, for each *role* that such a model can have.

The role "nli" is natural language inference. The flags `--nli_model` and `--similarity_model`
choose the model for each role.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    add_run_flags(parser)
    # `--limit` is ignored. It is accepted so that the flags of an `lm_eval` command can be copied.
    parser.add_argument("--limit", help="as for lm_eval; all items are fetched either way")
    parser.add_argument(
        "--add",
        type=parse_comma_list,
        action="extend",
        default=[],
        metavar="NAME,...",
        help="also fetch the helper models of these baselines, named as for `uspace score`",
    )
    for role in HELPER_CLASSES:
        parser.add_argument(f"--{role}_model", metavar="NAME", help="as for `uspace score`")
    parser.add_argument(
        "--judge",
        nargs="?",
        const=DEFAULT_JUDGE,
        metavar="NAME",
        help="also fetch the judge for `uspace grade`; without NAME, the default judge",
    )


def run(args: argparse.Namespace) -> int:
    """Download everything, and return the exit status."""
    flags = RunFlags.from_args(args)
    refuse_unknown_keys(args.add, baselines(), "--add")
    _fetch_items(flags)
    _fetch_model(flags)
    _fetch_helper_models(args)
    grading_rule, _uses_labels = split_grading(flags.metadata.get("grading"))
    run_needs_judge = grading_rule == JUDGE
    if args.judge or run_needs_judge:
        _fetch_judge(args.judge)
    print_safely(
        f"Everything is in the Hugging Face cache and in {cache_dir()}. On a machine that can read "
        "both, set HF_HUB_OFFLINE=1 and run as usual."
    )
    return 0


def _fetch_items(flags: RunFlags) -> None:
    """Download the data of our tasks and of built-in tasks."""
    our_tasks = [name for name in flags.tasks if name.startswith("uspace_")]
    builtin_tasks = [name for name in flags.tasks if name not in our_tasks]
    # `check_metadata` rejects the keys that our tasks do not use. A built-in task may need other
    # keys, so the check is skipped if there is such a task.
    if not builtin_tasks:
        check_metadata(flags.metadata)
    for name in our_tasks:
        task = TaskItems.load(name, flags.metadata)
        print_safely(f"Fetched {name}: {len(task.items):,} items.")
    if builtin_tasks:
        fetch_builtin_tasks(builtin_tasks, flags.include_path, flags.metadata)
        print_safely(f"Fetched {', '.join(builtin_tasks)}.")


def _fetch_model(flags: RunFlags) -> None:
    """Download the model's weights and any published lens, unless the source has no weights."""
    source = open_source(flags.source, **flags.model_args)
    if not isinstance(source, WeightsSource):
        return
    recorder = source.recorder
    # Computing the run's settings downloads every file that the run needs, without loading the
    # weights. The settings themselves are not used.
    recorder.settings(recorder.default_setup(flags.system), source.engine)
    # The user or the model's profile may name a lens by its path or URL. Otherwise there is none to
    # download: the run fits its own lens ("auto" or "fit"), or uses none ("off").
    has_lens_file = recorder.spec.options.lens not in ("auto", "fit", "off")
    and_lens = " and its lens" if has_lens_file else ""
    print_safely(f"Fetched {source.model}{and_lens}.")


def _fetch_helper_models(args: argparse.Namespace) -> None:
    """Download the helper models of the baselines in `--add`, and any that are named by a flag.

    A flag such as `--nli_model` replaces the default helper model for that role.
    """
    methods = baselines()
    model_by_role = {}
    for baseline_name in args.add:
        method = methods[baseline_name]
        # Only a baseline that compares samples has a helper model. `text_model_kind` is its role.
        if issubclass(method, SampledMethod):
            model_by_role[method.text_model_kind] = method.default_text_model
    for role in HELPER_CLASSES:
        chosen_model = getattr(args, f"{role}_model")
        if chosen_model:
            model_by_role[role] = chosen_model

    for role, model_name in model_by_role.items():
        flag = f"--{role}_model"  # Error messages name this flag.
        # The model is loaded only to download it, so the dtype and the device do not matter.
        checkpoint = HelperCheckpoint(model_name, option=flag, dtype="float32", device="cpu")
        HELPER_CLASSES[role](checkpoint)
        print_safely(f"Fetched the helper model {model_name}.")


def _fetch_judge(name: str | None) -> None:
    """Download the named judge, or the default judge if `name` is None."""
    judge = open_judge(name)
    checkpoint = getattr(judge, "checkpoint", None)  # A judge behind a server has none.
    if checkpoint:
        checkpoint.download()
    print_safely(f"Fetched the judge {judge.name}.")
