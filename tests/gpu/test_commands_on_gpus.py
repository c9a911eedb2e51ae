"""Whole commands on pretend GPUs, offline, store what they store on the CPU."""

import re
import sys

import numpy as np
import pytest
import tiny
from driving import assert_same_traces, evaluate, run_process, traces_by_id
from gpu.layouts import LAYOUTS, on_gpus, save_layout, spread_over
from made_runs import write_table
from places import TESTS
from scores.test_baselines_judges import NLI_LABELS, save_judge

from lm_eval_uspace import load_model, load_runs
from lm_eval_uspace.cli import main
from lm_eval_uspace.cli.score import METHODS
from lm_eval_uspace.store.stored_scores import STUDIES_FOLDER, stored_scores

pytestmark = pytest.mark.slow

# A random model ends its answer within a few tokens if a sixth of its vocabulary stops it.
STOP_TOKENS = list(range(300, 364))
# Feature-Gaps trains on right and wrong answers, and a random model is never right.
UNTRAINED_METHODS = [name for name in METHODS if name != "feature_gaps"]
FALLBACKS = re.compile("does not work for this model|cannot be read in batches")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A folder with a short corpus for the lens, and tiny models that compare answers."""
    root = tmp_path_factory.mktemp("inputs")
    (root / "corpus.txt").write_text("The river rises in the hills and flows north.\n" * 2)
    save_judge(root / "nli", NLI_LABELS)
    save_judge(root / "similarity", ["score"])
    return root


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    caplog.set_level("INFO", logger="lm_eval_uspace")
    yield
    assert not [line for line in caplog.get_records("call") if FALLBACKS.search(line.getMessage())]


def generate(model, root, inputs, *, items, **model_args):
    """Fit the lens in an empty cache and answer some questions. Return the folder of runs."""
    questions = {"question": [f"City {n}?" for n in range(items)], "answer": ["Paris"] * items}
    metadata = {"file": str(write_table(root / "questions.csv", questions)), "grading": "paper"}
    model_args = {"corpus": str(inputs / "corpus.txt"), **model_args}
    evaluate(
        model,
        root / "runs",
        tasks=["uspace_custom"],
        metadata=metadata,
        model_args=model_args,
        gen_kwargs={"max_gen_toks": 16, "temperature": 1.0, "do_sample": True},
        bootstrap_iters=0,
    )
    return root / "runs"


def uspace(*words):
    assert main(list(map(str, words))) == 0


def run_everything(model, root, inputs, **model_args):
    """Generate, add the baselines and run both studies. Return the folder of runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USPACE_CACHE_DIR", str(root / "cache"))
        runs = generate(model, root, inputs, items=3, stop_tokens=STOP_TOKENS, **model_args)
        judges = ["--nli_model", inputs / "nli", "--similarity_model", inputs / "similarity"]
        few = ["--samples", 2, "--tokur_passes", 2]
        uspace("score", runs, "--add", ",".join(UNTRAINED_METHODS), *few, *judges)
        uspace("study", "layers", runs, "--blocks", "0,2")
        uspace("study", "padding", runs, "--multiples", "1")
    return runs


def stored_values(runs):
    """Return every value that a baseline or a study stored, by its name and its item."""
    (cell,) = load_runs(runs)[0].cells()
    values = {}
    for added in [*stored_scores(cell), *stored_scores(cell, STUDIES_FOLDER)]:
        for item_id, record in added.records().items():
            for name, value in record["values"].items():
                if value is not None:
                    values[name, item_id] = value
    return values


def assert_same_values(values, expected):
    assert values.keys() == expected.keys()
    for key, value in values.items():
        assert value == pytest.approx(expected[key], abs=1e-3, rel=1e-3), key


@pytest.fixture(scope="module", params=LAYOUTS)
def model(request, tmp_path_factory):
    return save_layout(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def cpu_runs(model, inputs, tmp_path_factory):
    return run_everything(model, tmp_path_factory.mktemp("cpu"), inputs)


@pytest.mark.parametrize("count", [1, 2])
def test_the_lens_traces_baselines_and_studies_equal_the_cpus(
    model, cpu_runs, count, inputs, tmp_path
):
    with on_gpus(count):
        runs = run_everything(model, tmp_path, inputs, **spread_over(count))
    np.testing.assert_allclose(load_runs(runs)[0].basis, load_runs(cpu_runs)[0].basis, atol=1e-4)
    assert_same_traces(traces_by_id(runs), traces_by_id(cpu_runs))
    expected = stored_values(cpu_runs)
    names = {name for name, _item_id in expected}
    assert {"p_true", "semantic_entropy"} <= names
    assert_same_values(stored_values(runs), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_steered_answers_equal_the_cpus(model, count, inputs):
    def ask(**args):
        loaded = load_model(model, corpus=str(inputs / "corpus.txt"), **args)
        replies = loaded.ask(["Who?", "Why not?"], max_gen_toks=6, temperature=0)
        return {number: reply.trace for number, reply in enumerate(replies)}

    expected = ask(steer="ambiguity:0.7")
    with on_gpus(count):
        steered = ask(steer="ambiguity:0.7", **spread_over(count))
    assert_same_traces(steered, expected)
    assert not np.allclose(expected[0].state, ask()[0].state, atol=0.1)


def test_feature_gaps_on_two_gpus_equals_the_cpus(inputs, tmp_path):
    model = tiny.save(tiny.scripted_thinker(LAYOUTS["mistral"](), poison=False), tmp_path / "model")

    def feature_gaps(root, **model_args):
        root.mkdir()
        runs = generate(model, root, inputs, items=60, **model_args)
        uspace("score", runs, "--add", "feature_gaps")
        return stored_values(runs)

    expected = feature_gaps(tmp_path / "cpu")
    with on_gpus(2):
        values = feature_gaps(tmp_path / "gpu", **spread_over(2))
    assert expected
    assert_same_values(values, expected)


def on_a_gpu(*words, **options):
    """Run a command in a process of its own on one pretend GPU, and return its output."""
    done = run_process(sys.executable, TESTS / "fake_cuda.py", *words, **options)
    assert re.search(r"Pretend GPUs ran [1-9]\d+ operations", done.stderr)
    assert not FALLBACKS.search(done.stderr)
    return done.stdout


def test_the_lm_eval_command_gives_the_cpus_tokens(thinker, inputs, tmp_path):
    """Outside the checkout, the command finds only the installed package: in CI, the wheel."""
    corpus = inputs / "corpus.txt"
    on_a_gpu(
        *("lm_eval", "--model", "uspace-hf", "--tasks", "uspace_demo", "--limit", 16),
        *("--model_args", f"pretrained={thinker},run_dir=gpu,dtype=float32,corpus={corpus}"),
        *("--gen_kwargs", "max_gen_toks=16"),
        cwd=tmp_path,
    )
    model_args = {"dtype": "float32", "corpus": str(corpus)}
    evaluate(thinker, tmp_path / "cpu", limit=16, model_args=model_args, bootstrap_iters=0)
    traces = traces_by_id(tmp_path / "gpu")
    assert len(traces) == 16
    assert_same_traces(traces, traces_by_id(tmp_path / "cpu"))


def test_the_gpu_benchmark_passes_from_a_checkout_without_lm_eval(tmp_path):
    # Python treats a module that is None in sys.modules as not installed.
    (tmp_path / "benchmark.py").write_text(
        "import runpy, sys\n"
        "sys.modules['lm_eval'] = None\n"
        f"runpy.run_path({str(TESTS.parent / 'benchmarks/gpu.py')!r}, run_name='__main__')\n"
    )
    output = on_a_gpu(tmp_path / "benchmark.py", "--shape", "small")
    assert "on Pretend GPU" in output
    assert output.count("| ok |") == 11
