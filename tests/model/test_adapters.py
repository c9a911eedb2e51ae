"""`peft=`, held against the same adapter merged into the weights."""

import numpy as np
import peft
import pytest
import tiny
import torch
from driving import assert_same_traces, evaluate, traces_by_id
from transformers import AutoModelForCausalLM

from lm_eval_uspace import UspaceError, load_runs
from lm_eval_uspace.cli import main
from lm_eval_uspace.store.stored_scores import stored_scores


def lora(**options):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["q_proj"], **options})


def adapt(base, config, folder):
    """Saves an adapter that changes the model much, and returns the adapted model."""
    torch.manual_seed(0)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def run(model, folder, **args):
    evaluate(model, folder, limit=6, bootstrap_iters=0, model_args=args)
    return load_runs(folder)[0]


def added_values(run):
    (cell,) = run.cells()
    values = {}
    for added in stored_scores(cell):
        for item_id, record in added.records().items():
            for name in added.scores:
                values[item_id, name] = record["values"][name]
    return values


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [lora(target_modules="all-linear"), lora(modules_to_save=["lm_head"])]
)
def test_an_adapter_equals_its_merged_model(config, random_thinker, tmp_path):
    model = adapt(random_thinker, config, tmp_path / "adapter")
    adapted = run(random_thinker, tmp_path / "a", peft=str(tmp_path / "adapter"))
    merged = run(tiny.save(model.merge_and_unload(), tmp_path / "merged"), tmp_path / "m")
    assert_same_traces(traces_by_id(tmp_path / "a"), traces_by_id(tmp_path / "m"))
    np.testing.assert_allclose(adapted.basis, merged.basis, atol=1e-4)


@pytest.mark.slow
def test_added_scores_use_the_runs_adapter(thinker, tmp_path):
    model = adapt(thinker, lora(target_modules=["up_proj"]), tmp_path / "adapter")
    runs = (
        run(thinker, tmp_path / "a", peft=str(tmp_path / "adapter")),
        run(tiny.save(model.merge_and_unload(), tmp_path / "merged"), tmp_path / "m"),
    )
    for scored_run in runs:
        assert main(["score", str(scored_run.path), "--add", "p_true,tokur"]) == 0
    adapted, merged = map(added_values, runs)
    assert {"p_true", "tokur_epistemic"} <= {name for _, name in merged}
    assert adapted == pytest.approx(merged, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lora(target_modules=["q_proj", "lm_head"]), "output head.*merge_and_unload"),
        (lora(modules_to_save=["model.norm"]), "final norm.*merge_and_unload"),
        (lora(alora_invocation_tokens=[5]), "only after certain tokens"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "virtual tokens"),
    ],
)
def test_an_adapter_that_would_be_missed_is_refused(config, message, random_thinker, tmp_path):
    adapt(random_thinker, config, tmp_path / "adapter")
    with pytest.raises(UspaceError, match=message):
        run(random_thinker, tmp_path / "a", peft=str(tmp_path / "adapter"))
    assert not list(tmp_path.glob("a/*"))
