"""Measure how the time to read a score table grows with its rows, in each file format.

    python benchmarks/tables.py [--rows 5000]

The large table has ten times the rows of the small one, so the ratio should be about 10 or less.
"""

import argparse
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from markdown_table import print_header, print_row

from lm_eval_uspace.analysis.read.inputs import read_inputs

SCORE_COLUMNS = 8
ROUNDS = 3
WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    "csv": pd.DataFrame.to_csv,
    "csv.gz": pd.DataFrame.to_csv,
    "jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True),
    "parquet": pd.DataFrame.to_parquet,
    "xlsx": pd.DataFrame.to_excel,
}


def random_table(rows: int) -> pd.DataFrame:
    """Build a score table of random verdicts, lengths and scores."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": [f"q{row}" for row in range(rows)]})
    table["correct"] = rng.integers(2, size=rows)
    table["length"] = rng.integers(20, 9000, size=rows)
    for number in range(SCORE_COLUMNS):
        table[f"score{number}"] = rng.normal(size=rows)
    return table


def time_reading(path: Path) -> float:
    """Return the seconds that it takes to read a table once."""
    return timeit.timeit(partial(read_inputs, [path]), number=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000, help="the rows of the small table")
    small_rows = parser.parse_args().rows
    large_rows = 10 * small_rows

    print_header("format", f"seconds for {small_rows:,} rows", f"for {large_rows:,}", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        for ending, write in WRITERS.items():
            small_file = Path(folder, f"small.{ending}")
            large_file = Path(folder, f"large.{ending}")
            write(random_table(small_rows), small_file)
            write(random_table(large_rows), large_file)
            # A ratio of two single timings is mostly noise, so each file's fastest round counts.
            rounds = [(time_reading(small_file), time_reading(large_file)) for _ in range(ROUNDS)]
            small, large = np.min(rounds, axis=0)
            print_row(ending, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}")


if __name__ == "__main__":
    main()
