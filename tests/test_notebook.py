"""The example notebook, executed on a tiny model, and the steps that only its guide describes."""

import json
import re
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
from driving import evaluate
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from places import TESTS

from lm_eval_uspace import load_answers

pytestmark = pytest.mark.slow

NOTEBOOK = TESTS.parent / "examples" / "new_score.ipynb"
NEW_SCORES = {"negated_confidence_gain", "entropy_centroid"}


@pytest.fixture(scope="module")
def folder(thinker, tmp_path_factory):
    """A user's folder, with a run of the tiny model in `uspace_runs`."""
    folder = tmp_path_factory.mktemp("notebook")
    rows = [{"question": f"No. {n}?", "options": ["x", "y"], "answer": "A"} for n in range(240)]
    (folder / "q.jsonl").write_text("\n".join(json.dumps(row) for row in rows))
    evaluate(
        str(thinker),
        folder / "uspace_runs",
        tasks=["uspace_custom"],
        metadata={"file": str(folder / "q.jsonl")},
        gen_kwargs={"max_gen_toks": 40},
        bootstrap_iters=0,
    )
    return folder


def execute(notebook, folder):
    """Run every cell in a kernel of this Python. It is reached by IPC, or else over loopback."""
    manager = AsyncKernelManager(kernel_name="python3")
    manager.kernel_spec_manager.kernel_dirs = []  # A kernel that the user installed is not ours.
    if sys.platform != "win32":
        manager.transport = "ipc"
        manager.ip = str(folder / "kernel")
    client = NotebookClient(notebook, km=manager, resources={"metadata": {"path": folder}})
    client.execute(cleanup_kc=True)


def test_the_notebook_is_valid_and_stores_no_output():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


def test_the_notebook_goes_from_two_formulas_to_a_table_and_a_gate(folder):
    execute(nbformat.read(NOTEBOOK, as_version=4), folder)

    report = folder / "my_report"
    latex = (report / "tables.tex").read_text(encoding="utf-8")
    rows = re.search(r"\\midrule\n(.*?)\\bottomrule", latex, re.DOTALL)[1].splitlines()
    titles = ["Length", "Max entropy", "U-Lens", "Confidence gain (negated)", "Entropy centroid"]
    assert [row.partition(" & ")[0] for row in rows] == titles
    assert set(pd.read_csv(report / "padding.csv").dropna().score) >= NEW_SCORES
    assert set(pd.read_csv(report / "comparisons.csv")["first"]) >= NEW_SCORES
    gate = (folder / "my_gate.json").read_text(encoding="utf-8")
    assert all(name in gate for name in NEW_SCORES)

    # This process has no formulas, so these are the values that the notebook stored.
    answers = load_answers(folder / "uspace_runs", traces=True).query("status == 'scored'")
    assert len(answers) > 40
    for answer in answers.itertuples():
        entropy = answer.trace.entropy.tolist()
        confidence = (-answer.trace.top_logprob).tolist()
        length = len(entropy)
        tenth = (length + 9) // 10
        gain = (sum(confidence[-tenth:]) - sum(confidence[:tenth])) / tenth
        moment = sum(weight * (index + 0.5) for index, weight in enumerate(entropy))
        assert answer.negated_confidence_gain == pytest.approx(-gain, abs=1e-4)
        assert answer.entropy_centroid == pytest.approx(moment / sum(entropy) / length, abs=1e-5)


def test_the_guides_score_with_needs_gets_a_column_though_a_row_has_no_trace(folder, monkeypatch):
    monkeypatch.chdir(folder)
    answers = load_answers("uspace_runs", traces=True).query("status == 'scored'").iloc[::-9].copy()
    answers.loc[answers.index[0], "trace"] = None
    page = (TESTS.parent / "docs/guides/notebook.md").read_text(encoding="utf-8")
    section = page.partition("Try a score that needs the model")[2]
    exec(re.search("```python\n(.*?)```", section, re.DOTALL)[1], {"answers": answers})

    assert np.isnan(answers.last_top20.iloc[0])
    for answer in answers.iloc[1:].itertuples():
        assert answer.last_top20 == pytest.approx(answer.trace.top_logprob[-1], abs=1e-3)
