"""Test a gate's promise on score tables of real answers, for docs/results.md.

    python benchmarks/gate.py TABLE... [--column OURS=THEIRS] [--confidence NAME]

Each model's answers are split at random, 100 times. A gate is made from 3,000 of them, with a risk
of 10% and a confidence level of 90%, and is then tried on the others. A split is a *miss* if more
than 10% of the answers that its gate keeps are wrong. The level allows a miss in one split of ten.
"""

import argparse
import sys

import numpy as np
from markdown_table import print_header, print_row

from lm_eval_uspace.analysis.calibration import calibration_data
from lm_eval_uspace.analysis.cell import ScoredCell, describe_lacking_answers
from lm_eval_uspace.analysis.gate_threshold import CalibrationData, calibrate
from lm_eval_uspace.analysis.numbers.fitted import feature_names
from lm_eval_uspace.analysis.options import ReadingOptions
from lm_eval_uspace.analysis.read.inputs import read_inputs
from lm_eval_uspace.analysis.stats.arrays import Floats
from lm_eval_uspace.cli.arguments import add_options, add_paths_argument, parsed_options
from lm_eval_uspace.utils.grouping import group_by

SPLITS = 100
RISK = 0.1
LEVEL = 0.9


def try_random_splits(cells: list[ScoredCell], label_count: int) -> tuple[Floats, Floats]:
    """Make a gate from each random split of one model's answers, and try it on the other answers.

    Returns:
        For each split, the share of the other answers that the gate keeps, and the share of the
        kept answers that is wrong. Both are 0 for a gate that keeps nothing.
    """
    # These are the answers as `uspace calibrate` takes them. A reply without a final answer is
    # wrong, and a gate can keep it. One that was truncated or lacks a score is never kept.
    data = calibration_data(cells, feature_names(cells))
    kept_shares = np.zeros(SPLITS)
    error_rates = np.zeros(SPLITS)
    for split in range(SPLITS):
        shuffled_rows = np.random.default_rng(split).permutation(len(data.items))
        labelled_rows, test_rows = np.split(shuffled_rows, [label_count])
        labelled = CalibrationData(
            features=data.features[labelled_rows],
            wrong=data.wrong[labelled_rows],
            items=[data.items[row] for row in labelled_rows],
            seeds=[data.seeds[row] for row in labelled_rows],
        )
        calibration = calibrate(labelled, RISK, LEVEL)
        if calibration.threshold is not None:
            chance_of_error = calibration.fit.probability(data.features[test_rows])
            is_kept = chance_of_error <= calibration.threshold
            kept_shares[split] = is_kept.mean()
            error_rates[split] = data.wrong[test_rows][is_kept].mean()
    return kept_shares, error_rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_paths_argument(parser)
    add_options(parser, ReadingOptions)
    parser.add_argument("--labels", type=int, default=3000, help="the answers behind each gate")
    args = parser.parse_args()

    inputs = read_inputs(args.paths, parsed_options(args, ReadingOptions))
    if any(cell.lacks_many_answers for cell in inputs.table.cells):
        sys.exit(
            "`uspace calibrate` would make no gate: "
            f"{describe_lacking_answers(inputs.table.cells)}."
        )
    print_header("model", "kept: mean (middle 95% of splits)", "splits that keep nothing", "misses")
    for model, cells in group_by(inputs.table.cells, lambda cell: cell.model).items():
        kept_shares, error_rates = try_random_splits(cells, args.labels)
        low, high = 100 * np.quantile(kept_shares, [0.025, 0.975])
        kept = f"{100 * kept_shares.mean():.1f} ({low:.1f}, {high:.1f})"
        print_row(model, kept, (kept_shares == 0).sum(), (error_rates > RISK).sum())


if __name__ == "__main__":
    main()
