"""Which rule or metric decides when the user names none."""

import json
import shutil

import numpy as np
import pytest
import yaml
from driving import command
from made_runs import Report
from places import TESTS
from scipy.special import softmax
from stub_server import Stub, completion

from lm_eval_uspace import grade
from lm_eval_uspace.analysis.columns import ALL_STATUSES
from lm_eval_uspace.utils.files import bundled_folder


@pytest.mark.slow
def test_careful_decides_and_a_benchmark_has_the_papers_accuracy_beside_it(tmp_path):
    assert not grade("triviaqa", "It is in Romania.", gold="Oman").correct
    assert yaml.safe_load((bundled_folder("configs") / "paper.yaml").read_text())["metadata"] == {
        "grading": "paper"
    }
    answer = {"value": "Oman", "normalized_aliases": ["oman"]}
    rows = [{"question_id": f"q{n}", "question": f"No. {n}?", "answer": answer} for n in range(12)]
    (tmp_path / "triviaqa.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def accuracies(**more):
        metadata = json.dumps({"data_dir": str(tmp_path), "items": "all", **more})
        words = ["--model_args", f"base_url={stub.url},model=m,run_dir={tmp_path / 'runs'}"]
        words += ["--tasks", "uspace_triviaqa", "--metadata", metadata]
        table = command("--model", "uspace-api", *words)["results"]["uspace_triviaqa"]
        in_report = Report(tmp_path / "out", tmp_path / "runs").number("metrics", metric="acc")
        return table["acc,answers"], table["acc_paper,answers"], in_report

    with Stub(lambda _: completion(["Romania", ""])) as stub:
        assert accuracies() == (0, 1, 0)
        assert accuracies(grading="paper") == (1, 1, 1)
        assert accuracies() == (1, 1, 1)


@pytest.mark.slow
def test_undecided_answers_have_a_row_so_that_the_shares_add_up(tmp_path):
    golds = ["Canberra", "Canberra", "Canberra", "Oman"]
    rows = [{"question": f"No. {n}?", "answer": gold} for n, gold in enumerate(golds)]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with Stub(lambda _: completion(["Canberra or Sydney", ""])) as stub:
        words = ["--model_args", f"base_url={stub.url},model=m,run_dir={tmp_path / 'runs'}"]
        words += ["--metadata", json.dumps({"file": str(tmp_path / "q.jsonl")})]
        results = command("--model", "uspace-api", "--tasks", "uspace_custom", *words)
    table = results["results"]["uspace_custom"]
    assert table["ungraded,answers"] == 0.75
    assert sum(table.get(f"{status},answers", 0) for status in ALL_STATUSES) == 1


@pytest.mark.slow
def test_the_first_listed_metric_decides_and_the_scores_describe_its_option(
    random_thinker, tmp_path, monkeypatch
):
    for ending in ("yaml", "jsonl"):
        shutil.copy(TESTS / "fixtures" / "field" / f"acc_norm_choice.{ending}", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", str(tmp_path / "cache"))
    words = ["--model", "uspace-hf", "--model_args", f"pretrained={random_thinker},record=True"]
    results = command(*words, "--tasks", "field_mc", "--include_path", tmp_path, "--log_samples")
    samples = sorted(results.pop("samples"), key=lambda sample: sample["doc_id"])
    logs = tmp_path / "logs"
    logs.mkdir()
    (logs / "results_2026-01-01T00-00-00.1.json").write_text(json.dumps(results))
    (logs / "samples_field_mc_2026-01-01T00-00-00.1.jsonl").write_text(
        "\n".join(map(json.dumps, samples))
    )
    assert [s["acc"] for s in samples] != [s["acc_norm"] for s in samples]
    for source in ("uspace_runs", logs):
        for metric, flags in (("acc_norm", ()), ("acc", ("--grading", "acc,none"))):
            for row, sample in zip(
                Report(tmp_path / "out", source, *flags).rows("items"), samples, strict=True
            ):
                values = np.array([float(option[0]) for option in sample["filtered_resps"]])
                sizes = [len(text) if metric == "acc_norm" else 1 for text in sample["doc"]["c"]]
                assert float(row["correct"]) == sample[metric]
                assert float(row["choice_prob"]) == pytest.approx(-softmax(values / sizes).max())
