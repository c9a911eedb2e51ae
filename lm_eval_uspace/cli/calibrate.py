"""`uspace calibrate PATH... --risk R --out gate.json`: make a gate from labelled answers.

This module chooses which of the answers the gate is made from. `analysis/calibration.py` makes it.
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
    add_options(parser, ReadingOptions)
    add_option(parser, "scores")
    about = "the largest share of wrong answers to allow among those kept, such as 0.1"
    parser.add_argument("--risk", type=float, required=True, metavar="R", help=about)
    about = "the confidence with which that must hold (default: 0.9)"
    parser.add_argument("--level", type=float, default=0.9, metavar="L", help=about)
    about = "where to write the gate (default: gate.json)"
    parser.add_argument("--out", type=parse_path, default="gate.json", metavar="FILE", help=about)
    parser.add_argument("--model", metavar="NAME", help="which model, where PATH has several")


def run(args: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    for name, example in (("risk", "0.1 for 10%"), ("level", "0.9 for 90%")):
        if not 0 < getattr(args, name) < 1:
            raise UspaceError(f"--{name} must lie between 0 and 1, such as {example}.")
    _check_out(args.out, args.paths)
    inputs = read_inputs(args.paths, parsed_options(args, ReadingOptions))
    cells = _independent_cells(_generated_cells(_one_model(inputs.table.cells, args.model)))
    for note in inputs.notes:
        logger.info("%s", printable(note))
    # `pending` counts the items from the first unfinished one on.
    if any(cell.info.pending for cell in cells):
        # A run takes its items in a shuffled order, but short answers finish first, so the
        # finished ones are a biased sample. `read_inputs` has therefore kept only an initial
        # stretch of that order, which is a random sample.
        logger.info(
            "The run is unfinished. Its questions are asked in a random order, and only those "
            "before the first unfinished one are used."
        )
    # `ReportOptions` is built only to parse `--scores` into names, exactly as the report does.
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


def _one_model(cells: list[ScoredCell], chosen: str | None) -> list[ScoredCell]:
    """Return the cells of the model that `--model` names, or of the only model."""
    by_model = group_by(cells, lambda cell: cell.model)
    if chosen in by_model:
        return by_model[str(chosen)]
    if chosen or len(by_model) > 1:
        raise UspaceError(
            "A gate holds for one model under one set of settings. Name one run folder, or choose "
            f"--model from: {', '.join(map(repr, by_model))}."
        )
    return cells


def _generated_cells(cells: list[ScoredCell]) -> list[ScoredCell]:
    """Leave out the tasks that only rank options, if other tasks have generated answers.

    The two kinds have no score in common, so one gate cannot serve both.
    """
    generated = [cell for cell in cells if not cell.info.ranks_options]
    if not generated:
        return cells
    if choice_tasks := dict.fromkeys(cell.task for cell in cells if cell.info.ranks_options):
        logger.info(
            "Passed over, since these tasks only rank options: %s.", join_with_and(choice_tasks)
        )
    return generated


def _independent_cells(cells: list[ScoredCell]) -> list[ScoredCell]:
    """Leave out the cells that would make one question count twice.

    If a user's file of questions was edited and run again, only its latest version is kept. If a
    task has several seeds, and neither ids nor question texts show which of their answers are to
    the same question, only the first seed is kept.
    """
    by_task = group_by(cells, lambda cell: cell.task)
    # Each version of the file is a task of its own. This maps an outdated one to the latest.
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
