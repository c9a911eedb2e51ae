"""The NLI and similarity models, on tiny local stand-ins."""

import json
import math

import numpy as np
import pytest
import tiny
import torch
import transformers as hf

from lm_eval_uspace.model.text_model import EntailmentModel, HelperCheckpoint
from lm_eval_uspace.scores.baselines.similarity import Similarity
from lm_eval_uspace.utils.errors import UspaceError

NLI_LABELS = ("neutral", "ENTAILMENT", "contradiction")
TEXTS = ["Paris.", "It is Rome, I think.", "No", "Oslo or Bern", "<eos> 7", "A long way off"]


def save_judge(folder, labels=None, *, pooling="mean_tokens", most=64):
    """A classifier with these labels, or without any an embedding model."""
    config = hf.BertConfig(**{**tiny.SHAPE, "num_hidden_layers": 1, "initializer_range": 0.5})
    config.id2label = dict(enumerate(labels or ["none"]))
    with torch.random.fork_rng():
        torch.manual_seed(3)
        model = (hf.BertForSequenceClassification if labels else hf.BertModel)(config).eval()
    model.save_pretrained(folder)
    words = tiny.tokenizer(None)
    words.model_max_length = most
    words.save_pretrained(folder)
    if not labels:
        steps = [{"path": "", "type": "st.Transformer"}, {"path": "pool", "type": "st.Pooling"}]
        (folder / "modules.json").write_text(json.dumps(steps))
        (folder / "pool").mkdir()
        modes = {"pooling_mode_max_tokens": False, f"pooling_mode_{pooling}": True}
        (folder / "pool/config.json").write_text(json.dumps(modes))

    @torch.no_grad()
    def alone(*texts):
        return model(**words(*texts, return_tensors="pt", split_special_tokens=True))

    return alone


def source(folder):
    return HelperCheckpoint(str(folder), "--the_option", "float32", "cpu")


def test_batched_entailment_equals_one_pair_at_a_time_with_the_configs_label(tmp_path):
    alone = save_judge(tmp_path, NLI_LABELS)
    pairs = [(a, b) for a in TEXTS for b in TEXTS]
    expected = [int(alone(*pair).logits.argmax()) == 1 for pair in pairs]
    assert set(expected) == {True, False}
    assert EntailmentModel(source(tmp_path))(pairs) == (expected, [False] * len(pairs))


def test_a_cross_encoder_gives_the_sigmoid_of_its_logit_and_equal_texts_give_1(tmp_path):
    alone = save_judge(tmp_path, ["score"])
    matrix, cut = Similarity(source(tmp_path))([*TEXTS, TEXTS[1]])
    for i, j in zip(*np.triu_indices(len(TEXTS), 1), strict=True):
        expected = 1 / (1 + math.exp(-float(alone(TEXTS[i], TEXTS[j]).logits)))
        assert matrix[i, j] == matrix[j, i] == pytest.approx(expected, abs=1e-4)
    assert matrix[-1].tolist() == matrix[1].tolist()
    assert matrix[1, -1] == 1
    assert cut == 0


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_an_embedding_model_gives_the_cosine_under_its_own_pooling(tmp_path, pooling):
    alone = save_judge(tmp_path, pooling=pooling)
    states = [alone(text).last_hidden_state[0] for text in TEXTS]
    vectors = torch.stack(
        [state[0] if pooling == "cls_token" else state.mean(0) for state in states]
    )
    expected = torch.cosine_similarity(vectors[:, None], vectors[None], dim=-1).clamp(min=0)
    np.testing.assert_allclose(Similarity(source(tmp_path))(TEXTS)[0], expected, atol=1e-4)


def test_a_long_text_keeps_its_end_and_is_counted(tmp_path):
    save_judge(tmp_path, most=8)
    matrix, cut = Similarity(source(tmp_path))(["x" * 99 + "12345678", "12345678", "x" * 8])
    assert cut == 1
    assert matrix[0, 1] == pytest.approx(1)
    assert matrix[0, 2] < 0.99


@pytest.mark.parametrize(
    ("judge", "made", "message"),
    [
        (EntailmentModel, {"labels": ["LABEL_0", "LABEL_1"]}, "names its entailment label"),
        (Similarity, {"labels": NLI_LABELS}, "several labels"),
        (Similarity, {"pooling": "lasttoken"}, "pools by"),
    ],
)
def test_the_wrong_kind_of_model_is_refused(tmp_path, judge, made, message):
    save_judge(tmp_path, **made)
    with pytest.raises(UspaceError, match=f"{message}.*--the_option"):
        judge(source(tmp_path))


def test_a_classifier_without_trained_weights_is_refused(tmp_path):
    save_judge(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["id2label"] = dict(enumerate(NLI_LABELS))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UspaceError, match="would be left random"):
        EntailmentModel(source(tmp_path))
