"""`device_map` places the model as asked, on pretend GPUs."""

import pytest
import tiny
import transformers as hf
from driving import assert_same_traces, evaluate, traces_by_id
from fake_cuda import fake_cuda

from lm_eval_uspace import UspaceError, load_runs
from lm_eval_uspace.model.text_model import HelperCheckpoint, HelperModel
from lm_eval_uspace.sources.recorder import Recorder

BOTH = {"cuda:0", "cuda:1"}
MODEL_BYTES = sum(parameter.nbytes for parameter in tiny.random_model().parameters())


def devices_of(recorder):
    return {str(parameter.device) for parameter in recorder.loaded.model.parameters()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({}, {"cuda:0"}),
        ({"device_map": "auto"}, BOTH),
        ({"device_map": "auto", "device": "cuda:0"}, BOTH),
        ({"device_map": "balanced"}, BOTH),
        ({"device_map": "sequential"}, {"cuda:0"}),
        ({"parallelize": True}, BOTH),
        ({"device_map": {"model": 0, "lm_head": 1}}, BOTH),
        ({"device_map": "cuda:1"}, {"cuda:1"}),
        ({"device_map": 0, "parallelize": True}, {"cuda:0"}),
        ({"device_map": {"": 1}}, {"cuda:1"}),
        ({"device_map": "cpu"}, {"cpu"}),
    ],
)
def test_the_weights_go_where_the_arguments_say(args, expected, random_thinker):
    with fake_cuda(count=2) as gpus:
        assert devices_of(Recorder(random_thinker, **args)) == expected
    assert gpus.faults == []


@pytest.mark.slow
def test_a_spread_model_gives_the_same_answers_in_a_folder_of_the_same_name(thinker, tmp_path):
    def run(name, **args):
        evaluate(thinker, tmp_path / name, limit=2, model_args={"lens": "off", **args})
        return load_runs(tmp_path / name)[0]

    on_cpu = run("cpu")
    with fake_cuda(count=2) as gpus:
        spread = run("spread", device_map="auto")
    assert gpus.faults == []
    assert gpus.peak[1] > 0
    assert spread.path.name == on_cpu.path.name
    assert_same_traces(traces_by_id(tmp_path / "spread"), traces_by_id(tmp_path / "cpu"))


def test_without_gpus_a_strategy_runs_on_the_cpu(random_thinker):
    with fake_cuda(count=0):
        assert devices_of(Recorder(random_thinker, device_map="auto")) == {"cpu"}


def test_a_run_does_not_keep_a_device_of_this_machine(random_thinker):
    assert "device_map" not in Recorder(random_thinker, device_map="cpu").spec.args_for_manifest()
    assert (
        Recorder(random_thinker, device_map="auto").spec.args_for_manifest()["device_map"] == "auto"
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"device_map": "atuo"}, "names no device.*auto, balanced"),
        ({"device_map": 2}, "cuda:2 names no device"),
        ({"device_map": "cuda:1", "device": "cpu"}, "disagree"),
    ],
)
def test_a_map_that_cannot_be_followed_is_refused(args, message, random_thinker):
    with fake_cuda(count=2), pytest.raises(UspaceError, match=message):
        Recorder(random_thinker, **args)


def test_a_loaded_model_is_not_moved():
    with pytest.raises(UspaceError, match="stays where it is"):
        devices_of(Recorder(tiny.random_model(), tokenizer=tiny.tokenizer(), device_map="auto"))


def test_a_model_too_large_for_one_gpu_is_refused_and_the_remedy_works(random_thinker):
    remedies = "memory of cuda:0.*device_map=auto.*dtype=bfloat16"
    with fake_cuda(count=2, memory=int(0.9 * MODEL_BYTES)):
        with pytest.raises(UspaceError, match=remedies):
            devices_of(Recorder(random_thinker))
        with pytest.raises(UspaceError, match="(?i)out of memory.*another model with --judge"):
            HelperModel(
                HelperCheckpoint(random_thinker, "--judge", "float32", "cuda:0"),
                hf.AutoModelForCausalLM,
            )
    with fake_cuda(count=2, memory=int(0.9 * MODEL_BYTES)):
        assert devices_of(Recorder(random_thinker, device_map="auto")) == BOTH


def test_a_model_too_large_for_all_gpus_is_offloaded_only_on_request(
    random_thinker, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    args = {"device_map": "auto", "max_memory_per_gpu": int(0.45 * MODEL_BYTES)}
    with fake_cuda(count=2):
        with pytest.raises(UspaceError, match="GPUs' memory.*more GPUs.*max_cpu_memory"):
            devices_of(Recorder(random_thinker, **args))
        for remedy in ({"max_cpu_memory": "1GiB"}, {"offload_folder": "weights"}):
            assert "meta" in devices_of(Recorder(random_thinker, **args, **remedy))
