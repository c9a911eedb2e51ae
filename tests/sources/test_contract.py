"""What every source promises. Each test runs over our loop, vLLM, a server and a file."""

import csv
import json
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny
from driving import command
from made_runs import Report, write_table
from stub_server import Stub, completion

from lm_eval_uspace import load_runs
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.sources import SOURCES, vllm, vllm_process
from lm_eval_uspace.sources.local import LocalSource
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell

pytestmark = pytest.mark.slow

SIZE = 12
BUDGET = 60  # Every answer here ends within it.


class Driver:
    """Runs a file of questions on one source. `paid` counts the answers that it had to give."""

    def __init__(self, name, folder, model, stack):
        self.name, self.folder, self.paid = name, folder, 0
        self.file, self.runs = folder / "q.csv", folder / "runs"
        self.write_questions(SIZE)
        self.args = {"pretrained": model, "lens": "off"}
        if name == "hf":
            self._count_jobs(stack)
        elif name == "vllm":
            stack.enter_context(mock.patch.object(vllm, "find_spec", lambda _: True))
            stack.enter_context(mock.patch.object(vllm_process, "_child", self._vllm))
        elif name == "api":
            self.args = {"base_url": stack.enter_context(Stub(self._serve)).url, "model": "m"}

    def write_questions(self, n):
        questions = [f"Which is city no. {i}?" for i in range(n)]
        write_table(self.file, {"id": range(n), "question": questions, "answer": ["Rome"] * n})

    def run(self, root=None, budget=BUDGET, places=None, shard=None):
        """`places` are those of `--samples`. Returns the run."""
        root, metadata = root or self.runs, json.dumps({"file": str(self.file)})
        words = ["--tasks", "uspace_custom", "--metadata", metadata]
        if self.name == "import":
            return self._import(root, words, budget, places, shard)
        args = json.dumps({**self.args, "run_dir": str(root), "shard": shard})
        words += ["--model", f"uspace-{self.name}", "--model_args", args]
        words += ["--gen_kwargs", f"max_gen_toks={budget}"]
        words += ["--samples", json.dumps({"uspace_custom": list(places)})] if places else []
        return load_runs(command(*words, limit=None)["config"]["uspace_runs"][0]["folder"])[0]

    def _import(self, root, words, budget, places, shard):
        """A file has no budget. Its other settings are a stop string that never fires."""
        items = load_items("custom", file=self.file)[0]
        lines = [
            json.dumps({"custom_id": item.id, "response": {"body": self._reply(item.prompt)}})
            for place, item in enumerate(items)
            if not places or place in places
        ]
        (path := self.folder / "batch.jsonl").write_text("\n".join(lines))
        words += [
            "--model_args",
            f"run_dir={root},shard={shard}",
            "--gen_kwargs",
            f"until=never{budget}",
        ]
        if (status := main(["import", str(path), *words])) == 130:
            raise KeyboardInterrupt
        assert status == 0
        return next(run for run in load_runs(root) if f"never{budget}" in str(run.manifest))

    def _count_jobs(self, stack):
        generate = LocalSource.generate

        def counting(source, *args):
            for job in generate(source, *args):
                self.paid += 1
                yield job

        stack.enter_context(mock.patch.object(LocalSource, "generate", counting))

    @contextmanager
    def _vllm(self, plan):
        for request in plan["requests"]:
            self.paid += 1
            pieces = ["</think>", tiny.ANSWERS[request["sampling"]["seed"] % 2], "<eos>"]
            tokens = tiny.tokenizer().convert_tokens_to_ids(pieces)
            Artifact(Path(request["stash"]), request["key"]).write({"tokens": tokens})
        yield SimpleNamespace(wait=lambda _: 0, poll=lambda: 0, returncode=0)

    def _serve(self, body):
        self.paid += 1
        return self._reply(body["messages"][0]["content"])

    def _reply(self, prompt):
        return completion([" It", " is", " Rome" if sum(prompt.encode()) % 2 else " Paris", ""])

    def rows(self, *paths, name="items"):
        return Report(self.folder / "out", *(paths or [self.runs])).rows(name)

    def verdicts(self, *paths):
        return {row["id"]: row["correct"] for row in self.rows(*paths)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tiny.scripted_thinker(poison=False), tmp_path_factory.mktemp("sound"))


@pytest.fixture(params=[*SOURCES, "import"])
def source(request, tmp_path, model):
    with ExitStack() as stack:
        yield Driver(request.param, tmp_path, model, stack)


def answers(*runs):
    return {trace.item_id: trace.text for run in runs for trace in run.traces()}


def test_a_killed_run_resumes_and_pays_only_for_what_was_in_flight(source):
    whole, write = source.run(source.folder / "whole"), Cell.write
    source.paid = 0

    def write_five(cell, *args):
        if len(list(cell.traces())) == 5:
            raise KeyboardInterrupt
        write(cell, *args)

    with mock.patch.object(Cell, "write", write_five), pytest.raises(KeyboardInterrupt):
        source.run()
    assert len(answers(*load_runs(source.runs))) == 5
    assert answers(source.run()) == answers(whole)
    assert source.paid <= SIZE + 1
    source.paid = 0
    assert answers(source.run()) == answers(whole)
    assert source.paid == 0


def test_answers_labels_and_a_judges_verdicts_follow_a_larger_budget_and_a_grown_file(source):
    first = source.run()
    before = source.verdicts()
    turned = {id_: str(1 - int(before[id_])) for id_ in [i for i in before if before[i]][:3]}
    labels = write_table(source.folder / "l.csv", {"id": turned, "correct": turned.values()})
    assert main(["grade", str(source.runs), "--labels", str(labels)]) == 0
    with Stub(lambda _: completion(["Yes"])) as judge:
        words = ["--rule", "judge", "--judge", f"base_url={judge.url},model=j"]
        assert main(["grade", str(source.runs), *words]) == 0
        judged, asked = source.verdicts(first.path, "--grading", "judge"), len(judge.bodies)
        assert asked
        assert judged != before
        paid, then = source.paid, answers(first)
        larger = source.run(budget=2 * BUDGET)
        assert larger.path != first.path
        assert answers(larger) == then
        assert source.paid == paid
        shutil.rmtree(first.path)
        assert source.verdicts() == before | turned
        assert main(["grade", str(source.runs), *words]) == 0
        assert len(judge.bodies) == asked
    assert source.verdicts(larger.path, "--grading", "judge") == judged

    source.write_questions(SIZE + 1)
    source.run(budget=2 * BUDGET)
    assert source.paid == paid + (source.name != "import")
    for flags, expected in (((), before | turned), (("--grading", "judge"), judged)):
        rows = source.rows(larger.path, *flags)
        (latest,) = {row["task"] for row in rows if row["id"] == str(SIZE)}
        now = {row["id"]: row["correct"] for row in rows if row["task"] == latest}
        assert expected.items() < now.items()


def test_parts_in_two_folders_are_one_run(source):
    whole = source.run()
    parts = [source.folder / name for name in "ab"]
    for part, places in zip(parts, (range(7), range(5, SIZE)), strict=True):
        source.run(part, places=places)
    merged, expected = source.rows(*parts), source.rows(whole.path)
    assert len(merged) == SIZE
    for row, expected_row in zip(merged, expected, strict=True):
        names = ("model", "task", "id", "status", "correct", "length")
        assert [row[name] for name in names] == [expected_row[name] for name in names]
        assert float(row["mean_nll"]) == pytest.approx(float(expected_row["mean_nll"]), abs=1e-4)

    rows = source.rows(*parts, name="answers")
    with (source.folder / "l.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({**row, "correct": 1} for row in rows)
    assert main(["grade", *map(str, parts), "--labels", str(source.folder / "l.csv")]) == 0
    assert set(source.verdicts(*parts).values()) <= {"1", ""}


@pytest.mark.parametrize("folders", [1, 3])
def test_shards_together_are_one_run_and_one_alone_is_a_part(folders, source):
    whole, paid = source.rows(source.run(source.folder / "whole").path), source.paid
    roots = [source.folder / f"part{index % folders}" for index in range(3)]
    for index, root in enumerate(roots):
        source.run(root, shard=f"{index}/3")
        report = Report(source.folder / "out", *dict.fromkeys(roots[: index + 1]))
        assert len(report.rows("items")) == 4 * (index + 1)
        assert ("only a part" in report.text) == (index < 2)
    assert source.paid == 2 * paid
    for row, expected_row in zip(report.rows("items"), whole, strict=True):
        assert row["id"] == expected_row["id"]
        assert row["correct"] == expected_row["correct"]
        assert row["length"] == expected_row["length"]
        assert float(row["mean_nll"]) == pytest.approx(float(expected_row["mean_nll"]), abs=1e-5)
