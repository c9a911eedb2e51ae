"""`uspace calibrate PATH... --risk R --out gate.json`: make a gate from labelled answers.

This module selects the answers to use, and `analysis/calibration.py` computes the gate from them.
"""

import argparse
import logging
from pathlib import Path

from lm_eval_uspace.analysis.calibration import make_gate
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.layout import earlier_versions
from lm_eval_uspace.analysis.options import ReadingOptions, ReportOptions
from lm_eval_uspace.analysis.read.inputs import read_inputs
from lm_eval_uspace.cli.arguments import (
    add_option,
    add_options,
    add_paths_argument,
    parse_path,
    parsed_options,
)
from lm_eval_uspace.report.write.text import wrap_for_terminal
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import join_with_and, printable
from lm_eval_uspace.utils.grouping import group_by

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    add_paths_argument(parser)
    add_options(parser, ReadingOptions)  # The flags that say how to read the input files.
    add_option(parser, "scores")  # `--scores` names the scores that the gate is fitted on.
    about = "the largest share of wrong answers to allow among those kept, such as 0.1"
    parser.add_argument("--risk", type=float, required=True, metavar="R", help=about)
    about = "the confidence that the gate stays within --risk (default: 0.9)"
    parser.add_argument("--level", type=float, default=0.9, metavar="L", help=about)
    about = "where to write the gate (default: gate.json)"
    parser.add_argument("--out", type=parse_path, default="gate.json", metavar="FILE", help=about)
    about = "the model to make the gate for, if PATH has several"
    parser.add_argument("--model", metavar="NAME", help=about)


def run(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    for name, example in (("risk", "0.1 for 10%"), ("level", "0.9 for 90%")):
        if not 0 < getattr(args, name) < 1:
            raise UspaceError(f"--{name} must lie between 0 and 1, such as {example}.")
    _check_out(args.out, args.paths)
    inputs = read_inputs(args.paths, parsed_options(args, ReadingOptions))
    cells = _cells_of_one_model(inputs.table.cells, args.model)
    cells = _prefer_generated_answers(cells)
    cells = _without_repeated_questions(cells)
    for note in inputs.notes:
        logger.info("%s", printable(note))
    is_unfinished = any(cell.info.pending for cell in cells)  # Some items have no answer yet.
    if is_unfinished:
        # Short answers finish first, so the finished answers are not a random sample.
        # `read_inputs` has therefore kept only the items that come before the first unfinished
        # item in the shuffled order.
        logger.info(
            "The run is unfinished. Its questions are asked in a random order, and only those "
            "before the first unfinished one are used."
        )
    # `ReportOptions` is built only to parse `--scores` into names, exactly as the report does.
    # Without `--scores` the result is None, and `make_gate` chooses the scores.
    score_names = ReportOptions.from_keywords({"scores": args.scores}).scores
    gate, sentences = make_gate(cells, inputs, risk=args.risk, level=args.level, fit_on=score_names)
    gate.save(args.out)
    next_step = f"The gate is {args.out}. Open it with load_gate, or try it with `uspace apply`."
    for sentence in (*sentences, next_step):
        print_safely(wrap_for_terminal(sentence))
    return 0


def _check_out(out: Path, paths: list[Path]) -> None:
    """Refuse an `--out` that is a folder, or that would overwrite an input."""
    if out.is_dir() or out.resolve() in {path.resolve() for path in paths}:
        raise UspaceError(f"--out {out} is a folder or an input. Name a new file, as in gate.json.")


def _cells_of_one_model(cells: list[ScoredCell], chosen: str | None) -> list[ScoredCell]:
    """Return the cells of the model that `--model` names, or of the only model."""
    by_model = group_by(cells, lambda cell: cell.model)
    if chosen is not None and chosen in by_model:
        return by_model[chosen]
    is_unknown_model = chosen not in (None, "")  # An empty `--model` counts as not given.
    if is_unknown_model or len(by_model) > 1:
        raise UspaceError(
            "A gate holds for one model under one set of settings. Name one run folder, or choose "
            f"--model from: {', '.join(map(repr, by_model))}."
        )
    return cells


def _prefer_generated_answers(cells: list[ScoredCell]) -> list[ScoredCell]:
    """Leave out the tasks that only rank options, if other tasks have generated answers.

    A task *ranks options* if the model generates nothing, and its answer is the option with the
    highest log-likelihood. Such answers have no score in common with generated answers, so one
    gate cannot serve both.
    """
    generated = [cell for cell in cells if not cell.info.ranks_options]
    if not generated:
        return cells
    # `dict.fromkeys` removes repeated names and keeps their order.
    ranking_tasks = dict.fromkeys(cell.task for cell in cells if cell.info.ranks_options)
    if ranking_tasks:
        logger.info(
            "Passed over, since these tasks only rank options: %s.", join_with_and(ranking_tasks)
        )
    return generated


def _without_repeated_questions(cells: list[ScoredCell]) -> list[ScoredCell]:
    """Leave out the cells that would make one question count twice.

    There are two cases:

    - A user's file of questions was edited and run again. Only its latest version is kept.
    - A task has several seeds, but some cell has neither ids nor question texts (`can_be_matched`
      is False). `make_gate` needs ids or texts to group the answers to one question, so only the
      first seed is kept.
    """
    by_task = group_by(cells, lambda cell: cell.task)
    # Each version of a question file is a separate task, whose name may have a tag.
    latest_by_outdated_task = earlier_versions(by_task)
    kept = []
    for task, seed_cells in by_task.items():
        if task in latest_by_outdated_task:
            logger.info(
                "%s is passed over for its later version, %s.", task, latest_by_outdated_task[task]
            )
        elif len(seed_cells) > 1 and not all(cell.can_be_matched for cell in seed_cells):
            message = "Only seed %s of %s is used: without an id, a question would count twice."
            logger.warning(message, seed_cells[0].seed, task)
            kept.append(seed_cells[0])
        else:
            kept += seed_cells
    return kept
