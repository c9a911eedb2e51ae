"""How the time to read a score table grows with its rows, in each format.

python benchmarks/tables.py
"""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from lm_eval_uspace.analysis.read.inputs import read_inputs

SIZES = (5_000, 50_000)
WRITERS = {
    "csv": pd.DataFrame.to_csv,
    "csv.gz": pd.DataFrame.to_csv,
    "jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True),
    "parquet": pd.DataFrame.to_parquet,
    "xlsx": pd.DataFrame.to_excel,
}


def made_table(n: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    head = {"id": [f"q{i}" for i in range(n)], "correct": rng.integers(2, size=n)}
    scores = {f"score{i}": rng.normal(size=n) for i in range(8)}
    return pd.DataFrame({**head, "length": rng.integers(20, 9000, n), **scores})


def main() -> None:
    print("| format | seconds for 5,000 rows | for 50,000 | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for ending, write in WRITERS.items():
            reads = []
            for n in SIZES:
                write(made_table(n), path := Path(folder, f"{n}.{ending}"))
                reads.append(partial(read_inputs, [path]))
            # In turns, and the fastest of each, since a ratio of single timings is mostly noise.
            rounds = [[timeit.timeit(read, number=1) for read in reads] for _ in range(3)]
            small, large = np.min(rounds, axis=0)
            print(f"| {ending} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
