"""`uspace import PATH...`: make run folders from answers that were generated elsewhere.

The files can be a server's saved completions (such as a batch's output or a service's log), a table
of answers, lm-eval's logged samples, or the paper's trace files. The answers of one model to one
task under one seed become one `ImportSource`, which fills a cell as any other source would. If
`--model_args` names the weights, the answers are also replayed to compute their signals.

The underscore in this module's name is there because `import` is a Python keyword.
"""

import argparse
import json
import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_eval_uspace.cli.arguments import parse_path
from lm_eval_uspace.cli.import_cell import CellImporter
from lm_eval_uspace.data.logs import LoggedItem, SampleLog
from lm_eval_uspace.data.tasks import check_metadata
from lm_eval_uspace.grading.grader import check_grading, open_cell
from lm_eval_uspace.grading.rules import RULES
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.sources.files.existing_runs import (
    continued_run,
    keys_with_mixed_values,
    stored_system_settings,
)
from lm_eval_uspace.sources.files.finding import ImportOptions, find_answers
from lm_eval_uspace.sources.files.opening import ImportSource, open_files
from lm_eval_uspace.sources.files.saved import SavedAnswers
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.source import requests_to_check
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store.request_settings import RequestSettings
from lm_eval_uspace.store.run import find_run
from lm_eval_uspace.store.settings import RunSettings, Setup
from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.spool import Spool

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument(
        "paths",
        nargs="+",
        type=parse_path,
        metavar="PATH",
        help="a server's saved completions, a table of answers, logged samples or trace files; or "
        "their folder",
    )
    parser.add_argument(
        "--tasks", metavar="TASK", help="the task whose questions were answered, matched by id"
    )
    parser.add_argument(
        "--model_args",
        default="",
        help="as for lm_eval; pretrained=WEIGHTS replays the answers, and run_dir=FOLDER sets "
        "where the runs are stored",
    )
    parser.add_argument(
        "--gen_kwargs",
        default="",
        help="as for lm_eval; used for settings that the files do not record",
    )
    parser.add_argument("--metadata", type=json.loads, default={}, help="as for lm_eval")
    parser.add_argument(
        "--system_instruction", help="as for lm_eval, if the answers were generated with one"
    )
    parser.add_argument(
        "--seed", type=int, default=1234, help="the seed, if the files record none (default: 1234)"
    )
    parser.add_argument(
        "--subset",
        action="store_true",
        help="the batch asked only some of the task's questions, so do not count the others as "
        "missing",
    )
    parser.add_argument(
        "--rating",
        metavar="FIELD",
        help="the field or column with a person's rating of each answer, such as up or down, "
        "which becomes its label",
    )


def run(args: argparse.Namespace) -> int:
    """Import the answers, and return the exit status."""
    if not 0 <= args.seed < 2**32:
        raise UspaceError(f"--seed {args.seed} is not valid: give a whole number below 2**32.")
    check_metadata(args.metadata)
    model_args = parse_args(args.model_args)
    run_dir = parse_path(str(model_args.pop("run_dir", "uspace_runs")))
    shard = Shard.parse(model_args.pop("shard", None))
    options = ImportOptions(
        task=args.tasks,
        metadata=args.metadata,
        seed=args.seed,
        rating=args.rating,
        # The system instructions of the runs that were imported into `run_dir` earlier. A new
        # answer with one of these instructions can then be added to its existing run.
        stored_systems=stored_system_settings(run_dir),
    )
    # The spool is a temporary file that holds the answers, since they may not fit in memory.
    with Spool() as spool:
        # A group has the saved answers of one model to one task under one seed.
        groups = find_answers(args.paths, options, spool, grade_repeats=_grade_repeats)
        _check_grading(args.metadata.get("grading"), groups)

        # `open_files` adds each model's recorder to this cache, so that its sources share one.
        recorders: dict[str, Any] = {}
        setups = {}
        # Before anything is written, run every check that does not need the weights.
        for saved in groups:
            source = open_files(saved, model_args, recorders)
            setups[source] = source.setup(parse_args(args.gen_kwargs), args.system_instruction)
            # Raise an error if an answer cannot become a trace, as when its length is unknown. The
            # items are checked a few at a time, since they may not all fit in memory.
            for items in saved.item_batches(saved.answers):
                partial_task = replace(saved.task, items=items)
                source.check(setups[source], requests_to_check(partial_task))
        settings = _run_settings(setups, run_dir, args.system_instruction)

        folders = []
        for source, setup in setups.items():
            # Only a source that replays its answers has weights.
            needed_recorder = source.recorder if isinstance(source, WeightsSource) else None
            for recorder in recorders.values():  # Keep only one model's weights in memory.
                if recorder is not needed_recorder:
                    recorder.unload()
            target_run = open_run(run_dir, source, settings[source])
            CellImporter(source, setup, target_run).store(shard, is_subset=args.subset)
            if str(target_run.path) not in folders:
                folders.append(str(target_run.path))
    print_safely(f"Next: {shlex.join(['uspace', 'report', *folders])}")
    return 0


def _grade_repeats(log: SampleLog) -> list[dict[str, LoggedItem]]:
    """Grade each answer in the log of an lm-eval task that sampled several answers for each item.

    Returns:
        One dict for each repeat. Dict i holds the verdicts of each item's i-th answer, by item id.
    """
    # Imported here, since it loads lm-eval's filters, which are needed only for such logs.
    from lm_eval_uspace.harness.repeats import grade_logged_repeats

    return grade_logged_repeats(log)


def _check_grading(grading: str | None, groups: Sequence[SavedAnswers]) -> None:
    """Raise an error if `grading` is given, and is neither our rule nor a logged task's metric."""
    known_names = dict.fromkeys(RULES)  # The dict is used as an ordered set.
    for saved in groups:
        # `logged` is empty unless the files are lm-eval's samples. `verdicts` are keyed by metric.
        for logged_item in saved.logged.values():
            known_names.update(dict.fromkeys(logged_item.verdicts))
    check_grading(grading, known_names)


def _new_settings(source: ImportSource, setup: Setup, system: str | None) -> RunSettings:
    """Return the settings of a new run of a source's answers. `system` is --system_instruction."""
    settings = source.settings(setup)
    if source.saved.request is not None:
        # The files include the requests, which show the instruction that was really sent.
        return settings.with_changes(request=source.saved.request)

    # A replayed run has the instruction in `settings.prompt`. Other imports keep it in `request`.
    is_replayed = settings.weights is not None
    if system and not is_replayed:
        return settings.with_changes(request=RequestSettings(system=system))
    return settings


def _run_settings(
    setups: dict[ImportSource, Setup], run_dir: Path, system: str | None
) -> dict[ImportSource, RunSettings]:
    """Return the settings of the run that each source's answers go into.

    Raises:
        UspaceError: If that run exists, and has another answer to one of the items.
    """
    settings = {source: _new_settings(source, setup, system) for source, setup in setups.items()}
    sources_by_fingerprint = group_by(settings, lambda source: settings[source].fingerprint)
    for sources in sources_by_fingerprint.values():  # These share their settings and their run.
        new_settings = settings[sources[0]]
        groups = [source.saved for source in sources]
        # Answers that are imported once with their requests and once without get two fingerprints.
        # `continued_run` finds the run of the earlier import, so that both imports share it.
        existing_run = continued_run(run_dir, new_settings, groups)
        if not existing_run:  # Look for a run with equal settings.
            existing_run = find_run(run_dir, new_settings)
        if not existing_run:  # The answers go into a new run.
            continue

        # Release 0.3 of this package put requests with different settings, such as temperatures,
        # into one run. Such a run has no `settings.request`, but its manifest lists the values.
        mixed_keys = keys_with_mixed_values(existing_run)
        has_no_request_settings = existing_run.settings.request is None
        if has_no_request_settings and mixed_keys:
            logger.warning(
                "These answers are part of %s, whose requests differ in %s. To get a separate "
                "run for each combination of settings, import the files into a new run_dir.",
                existing_run.path,
                ", ".join(mixed_keys),
            )
        for source in sources:
            # Take over the existing run's request settings, so that the answers go into that run.
            settings[source] = new_settings.with_changes(request=existing_run.settings.request)
            cell = open_cell(existing_run, source.saved.task, source.saved.cell_seed)
            # Raise an error if the import would replace one of the cell's stored answers.
            source.reuse_policy.refuse_conflicts(setups[source], cell)
    return settings
