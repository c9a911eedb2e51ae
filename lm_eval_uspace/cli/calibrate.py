"""`uspace calibrate PATH... --risk R --out gate.json`"""

import argparse
import logging
from pathlib import Path

from lm_eval_uspace.analysis.calibration import make_gate
from lm_eval_uspace.analysis.numbers.scopes import earlier_versions
from lm_eval_uspace.analysis.scored import ScoredCell
from lm_eval_uspace.cli.reading import (
    add_reading_arguments,
    add_scores_argument,
    path_of,
    read_paths,
)
from lm_eval_uspace.report.write.text import wrapped
from lm_eval_uspace.utils.console import print_safely
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.formatting import printable
from lm_eval_uspace.utils.grouping import group_by

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reading_arguments(parser)
    add_scores_argument(parser)
    about = "the largest share of wrong answers to allow among those kept, such as 0.1"
    parser.add_argument("--risk", type=float, required=True, metavar="R", help=about)
    about = "the confidence with which that must hold (default: 0.9)"
    parser.add_argument("--level", type=float, default=0.9, metavar="L", help=about)
    about = "where to write the gate (default: gate.json)"
    parser.add_argument("--out", type=path_of, default="gate.json", metavar="FILE", help=about)
    parser.add_argument("--model", metavar="NAME", help="which model, where PATH has several")


def run(args: argparse.Namespace) -> int:
    for name, example in (("risk", "0.1 for 10%"), ("level", "0.9 for 90%")):
        if not 0 < getattr(args, name) < 1:
            raise UspaceError(f"--{name} must lie between 0 and 1, such as {example}.")
    _check_out(args.out, args.paths)
    inputs = read_paths(args)
    cells = _independent(_one_model(inputs.cells, args.model))
    for note in inputs.notes:
        logger.info("%s", printable(note))
    if any(cell.pending for cell in cells):
        logger.info(
            "The run is unfinished, so only a fair beginning of its shuffled order is used."
        )
    gate, sentences = make_gate(cells, inputs, args.risk, args.level, args.scores)
    gate.save(args.out)
    last = f"The gate is {args.out}. Open it with load_gate, or try it with `uspace apply`."
    for sentence in (*sentences, last):
        print_safely(wrapped(sentence))
    return 0


def _check_out(out: Path, paths: list[Path]) -> None:
    if out.is_dir() or out.resolve() in {path.resolve() for path in paths}:
        raise UspaceError(f"--out {out} is a folder or an input. Name a new file, as in gate.json.")


def _one_model(cells: list[ScoredCell], chosen: str | None) -> list[ScoredCell]:
    by_model = group_by(cells, lambda cell: cell.model)
    if chosen in by_model:
        return by_model[str(chosen)]
    if chosen or len(by_model) > 1:
        raise UspaceError(
            "A gate holds for one model under one set of settings. Name one run folder, or choose "
            f"--model from: {', '.join(map(repr, by_model))}."
        )
    return cells


def _independent(cells: list[ScoredCell]) -> list[ScoredCell]:
    """Without what would count a question twice, or under a gold that has since been mended."""
    by_task, kept = group_by(cells, lambda cell: cell.task), []
    earlier = earlier_versions(by_task)
    for task, own in by_task.items():
        if task in earlier:
            logger.info("%s is passed over for its later version, %s.", task, earlier[task])
        elif own[1:] and not all(cell.has_ids for cell in own):
            message = "Only seed %s of %s is used: without an id, a question would count twice."
            logger.warning(message, own[0].seed, task)
            kept.append(own[0])
        else:
            kept += own
    return kept
