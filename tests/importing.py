"""Helpers for the tests of `uspace import`."""

import gzip
import json
import re
import shlex

from places import TESTS

from lm_eval_uspace import load_runs
from lm_eval_uspace.cli import main

FIELD = TESTS / "fixtures" / "field"


def write_lines(path, records):
    """Write records as JSONL, gzipped if the name says so, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def run_import(run_dir, *words, questions=None):
    """Run `uspace import` into `run_dir`, with an optional question file, and return its status."""
    if questions:
        words += ("--tasks", "uspace_custom", "--metadata", json.dumps({"file": str(questions)}))
    return main(["import", *map(str, words), "--model_args", f"run_dir={run_dir}"])


def stored_traces(run_dir):
    """Return the traces of all runs in a folder, sorted by item and seed."""
    traces = [trace for run in load_runs(run_dir) for trace in run.traces()]
    return sorted(traces, key=lambda trace: (trace.item_id, trace.seed))


def by_item(report, column):
    """Return a column of a report's items.csv as a list for each item, in the order of seeds."""
    values = {}
    for row in sorted(report.rows("items"), key=lambda row: (row["id"], int(row["seed"]))):
        values.setdefault(row["id"], []).append(row[column])
    return values


def snapshot(folder):
    """Return the content and time of each file in a folder."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def documented(page, heading, language):
    """Return the first block of code in this language under a heading of the manual."""
    text = (TESTS.parent / "docs" / page).read_text(encoding="utf-8")
    _, section = text.split(f"# {heading}\n")
    return re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run_commands(block):
    """Run each `uspace` command in a block of shell code."""
    for line in block.splitlines():
        program, *words = shlex.split(line)
        assert program == "uspace"
        assert main(words) == 0
