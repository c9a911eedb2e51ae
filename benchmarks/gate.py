"""The gate and the fitted score on tables of real answers.

    python benchmarks/gate.py TABLE... [--column OURS=THEIRS] [--confidence NAME]

In each of 100 seeded splits a gate is made from 3,000 labelled answers, at a risk of 10% and a
level of 90%, and is tried on the table's other answers. A miss is a split in which over 10% of
those that it keeps are wrong.
"""

import argparse

import numpy as np

from lm_eval_uspace.analysis.calibration import CalibrationData, calibrate
from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.fitted import feature_names, features_of
from lm_eval_uspace.analysis.options import ReadingOptions
from lm_eval_uspace.analysis.read.inputs import read_inputs
from lm_eval_uspace.cli.reading import add_options, add_paths_argument, parsed_options
from lm_eval_uspace.utils.grouping import group_by

SPLITS, RISK, LEVEL = 100, 0.1, 0.9


def splits(cells: list[ScoredCell], labels: int) -> tuple[np.ndarray, np.ndarray]:
    """For each split, the share of the other answers that is kept, and the errors among them."""
    names = feature_names(cells)
    features = np.concatenate([features_of(cell, names) for cell in cells])
    features[~np.concatenate([cell.scored for cell in cells])] = np.nan
    wrong = np.concatenate([cell.wrong for cell in cells])
    items = [(cell.task, id_) for cell in cells for id_ in cell.ids]
    shares, errors = np.zeros((2, SPLITS))
    for seed in range(SPLITS):
        seen, others = np.split(np.random.default_rng(seed).permutation(len(items)), [labels])
        labelled = CalibrationData(
            features[seen], wrong[seen], [items[i] for i in seen], [""] * labels
        )
        found = calibrate(labelled, RISK, LEVEL)
        if found.threshold is not None:
            kept = found.fit.probability(features[others]) <= found.threshold
            shares[seed], errors[seed] = kept.mean(), wrong[others][kept].mean()
    return shares, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_paths_argument(parser)
    add_options(parser, ReadingOptions)
    parser.add_argument("--labels", type=int, default=3000)
    args = parser.parse_args()
    inputs = read_inputs(args.paths, parsed_options(args, ReadingOptions))
    print(
        "| model | kept: mean (middle 95% of splits) | keep nothing | misses |\n" + "|---" * 4 + "|"
    )
    for model, cells in group_by(inputs.table.cells, lambda cell: cell.model).items():
        shares, errors = splits(cells, args.labels)
        low, high = 100 * np.quantile(shares, [0.025, 0.975])
        kept = f"{100 * shares.mean():.1f} ({low:.1f}, {high:.1f})"
        print(f"| {model} | {kept} | {(shares == 0).sum()} | {(errors > RISK).sum()} |", flush=True)


if __name__ == "__main__":
    main()
