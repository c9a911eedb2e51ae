import json
from functools import cache

import numpy as np
import pytest
import tiny
import torch
from accelerate import dispatch_model

from lm_eval_uspace import UspaceError
from lm_eval_uspace.cli import main
from lm_eval_uspace.model.lens import backward, fit, pullback
from lm_eval_uspace.model.lens.basis import Basis, BasisMaker
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.store.trace import DOUBT_KINDS, cone_norm, doubt_shares

WORDS = tiny.tokenizer()
TEXTS = fit.read_corpus(None)[:6]
BLOCK = 2


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("USPACE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(TEXTS))
    return str(tmp_path / "corpus.txt")


def basis_of(model, **args):
    return BasisMaker(ModelSpec(model, tokenizer=WORDS, **args)).make(lambda: model)


@cache
def full_jacobian(family):
    """By the definition, with autograd's own Jacobian."""
    model = tiny.random_model(family)
    matrices = []
    for text in TEXTS:
        ids = torch.tensor([[WORDS.bos_token_id, *WORDS.encode(text)][:128]])

        def summed_targets(shift, ids=ids):
            last = []
            with (
                model.model.layers[BLOCK].register_forward_hook(lambda m, i, out: out + shift),
                model.model.layers[-1].register_forward_hook(lambda m, i, out: last.append(out)),
            ):
                model(input_ids=ids, use_cache=False)
            return last[0][0, 16:-1].sum(0)

        whole = torch.autograd.functional.jacobian(summed_targets, torch.zeros(ids.shape[1], 32))
        matrices.append(whole[:, 16:-1].mean(1))
    return torch.stack(matrices).mean(0)


def plain_basis(model, jacobian, offset=0):
    terms = BasisMaker(ModelSpec(model, tokenizer=WORDS)).terms.used_words
    gain = model.model.norm.weight + offset

    def mean_direction(words):
        rows = model.lm_head.weight[[WORDS.encode(" " + word)[0] for word in words]] * gain
        rows = (rows @ jacobian).detach().double().numpy()
        return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).mean(0)

    m = np.stack(
        [mean_direction(t["anchors"]) - mean_direction(t["poles"]) for t in terms.values()]
    )
    m = (m / np.linalg.norm(m, axis=1, keepdims=True)).T
    values, vectors = np.linalg.eigh(m.T @ m)
    return m @ vectors @ np.diag(values**-0.5) @ vectors.T


def cosines(basis, expected):
    return (basis.matrix.numpy() * np.asarray(expected)).sum(0)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "offset"), [("llama", 0), ("gemma3", 1)])
def test_the_fit_equals_the_basis_of_the_full_jacobian(family, offset, corpus):
    model = tiny.random_model(family)
    fitted = basis_of(model, corpus=corpus)
    assert cosines(fitted, plain_basis(model, full_jacobian(family), offset)).min() >= 0.999
    # The test could not pass by accident: the identity in place of J is far off.
    assert cosines(fitted, plain_basis(model, torch.eye(32), offset)).min() < 0.99
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.slow
def test_the_fit_works_in_bfloat16_and_with_blocks_and_head_elsewhere(corpus, tmp_path):
    expected = basis_of(tiny.random_model(), corpus=corpus).matrix
    assert cosines(basis_of(tiny.random_model().bfloat16(), corpus=corpus), expected).min() > 0.995
    model = tiny.random_model()
    maker = BasisMaker(ModelSpec(tiny.save(model, tmp_path / "model"), corpus=corpus))
    places = {
        f"model.{name}": "cpu" for name in ("embed_tokens", "rotary_emb", "layers.0", "layers.1")
    }
    places |= dict.fromkeys(["model.layers.2", "model.layers.3", "model.norm", "lm_head"], "disk")
    spread = dispatch_model(model, places, main_device="cpu", offload_dir=tmp_path / "offload")
    assert spread.lm_head.weight.is_meta
    assert cosines(maker.make(lambda: spread), expected).min() > 0.99999


@pytest.mark.slow
@pytest.mark.parametrize(("place", "factor"), [(0, 100), (4, 100), (1, float("nan"))])
def test_a_passage_that_would_dominate_is_skipped_and_named(place, factor, tmp_path, monkeypatch):
    model, real_pullback = tiny.random_model(), pullback.pullback
    (rest := tmp_path / "rest").write_text("\n".join(TEXTS[:place] + TEXTS[place + 1 :]))
    (every := tmp_path / "every").write_text("\n".join([*TEXTS, "Too short."]))
    expected = basis_of(model, corpus=str(rest)).matrix
    wild = fit.encode_passages(WORDS, TEXTS)[place]

    def distorted(architecture, block, batch):
        pull = real_pullback(architecture, block, batch)
        is_wild = torch.tensor([[ids == wild] for ids in batch])
        return lambda *asked: torch.where(is_wild, factor * pull(*asked).flip(-1), pull(*asked))

    monkeypatch.setattr(pullback, "pullback", distorted)
    basis = basis_of(model, corpus=str(every))
    assert list(basis.about["skipped"]) == [str(place + 1), "7"]
    assert basis.about["passages"] == 5
    torch.testing.assert_close(basis.matrix, expected)


@pytest.mark.slow
def test_a_basis_is_cached_by_model_settings_and_corpus(corpus, tmp_path):
    (other := tmp_path / "other").write_text(TEXTS[0])
    fits = []
    for seed, args in [(0, {}), (0, {}), (1, {}), (0, {"block": 1}), (0, {"corpus": str(other)})]:
        model = tiny.random_model(seed=seed)
        spec = ModelSpec(model, tokenizer=WORDS, **{"corpus": corpus, **args})
        BasisMaker(spec).make(lambda model=model: fits.append(1) or model)
    assert len(fits) == 4


def write_lens(path, content):
    if path.suffix == ".npy":
        np.save(path, content)
    else:
        torch.save(content, path)
    return str(path)


J = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)).half()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pt", {"J": {1: J * 0, 2: J}}),
        ("b.pt", {"jacobian_sum": {2: J.float() * 8}, "n_done": 8, "n_prompts": 1000}),
        ("c.pt", {"jacobian_sum": {"2": J.float() * 8}, "n_prompts": 8}),
        ("block2.npy", J.numpy()),
    ],
)
@pytest.mark.parametrize(("gain", "offset"), [("effective", 1), ("stored", 0)])
def test_each_published_layout_gives_the_plain_basis(name, content, gain, offset, tmp_path):
    model = tiny.random_model("gemma3")
    basis = basis_of(model, lens=write_lens(tmp_path / name, content), gain=gain)
    np.testing.assert_allclose(basis.matrix, plain_basis(model, J.float(), offset), atol=1e-5)


def test_a_lens_is_read_from_the_hubs_layout(tmp_path, monkeypatch):
    commit = "ab" * 20
    folder = tmp_path / "models--lab--lenses" / "snapshots" / commit / "tiny" / "jlens"
    folder.mkdir(parents=True)
    local = write_lens(folder / "lens.pt", {"J": {2: J}})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model = tiny.random_model()
    from_hub = basis_of(model, lens=f"hf://lab/lenses@{commit}/tiny/jlens/lens.pt")
    np.testing.assert_allclose(from_hub.matrix, plain_basis(model, J.float()), atol=1e-5)
    assert from_hub.about["recipe"] == basis_of(model, lens=local).about["recipe"]


class Trap:
    """Unpickling this would make a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pt", {"J": {2: J[:8, :8]}}, "width is 32"),
        ("a.pt", {"J": {0: J, 1: J}}, r"no block 2, only \[0, 1\]"),
        ("a.pt", {"J": {2: J / 0}}, "non-finite"),
        ("a.pt", {"J": {2: J * 0}}, "do not span"),
        ("a.pt", {"jacobian_sum": {2: J}}, "without a count"),
        ("a.pt", [J], "neither J"),
        ("a.pt", Trap, "plain tensors"),
        ("a.npy", Trap, "plain tensors"),
        ("x_block26.npy", J.numpy(), "block=26"),
        ("hf://lab/missing@main/lens.pt", None, "Cannot download"),
        ("hf://lab", None, "of the form"),
        ("fitt", None, "not auto, fit"),
    ],
)
def test_a_bad_lens_is_an_error_that_offers_the_fit(name, content, cause, tmp_path):
    content = {"J": Trap(tmp_path / "ran")} if content is Trap else content
    lens = name if content is None else write_lens(tmp_path / name, content)
    with pytest.raises(UspaceError, match=f"(?s){cause}.*lens=fit"):
        basis_of(tiny.random_model(), lens=lens)
    assert not (tmp_path / "ran").exists()


def test_own_terms_are_used_and_a_side_without_a_token_is_an_error(tmp_path, corpus):
    words = [word.strip() for word in tiny.THOUGHTS + tiny.ANSWERS]
    terms = {c: {"anchors": [words[i], "zzz"], "poles": ["x"]} for i, c in enumerate(DOUBT_KINDS)}
    (path := tmp_path / "terms.json").write_text(json.dumps(terms), encoding="utf-8-sig")
    about = basis_of(tiny.random_model(), terms=str(path), corpus=corpus).about
    assert about["words"]["ambiguity"] == {"anchors": ["hmm"], "poles": ["x"]}
    terms["incompleteness"]["poles"] = ["zzz"]
    path.write_text(json.dumps(terms))
    with pytest.raises(UspaceError, match="poles of incompleteness.*terms=FILE"):
        basis_of(tiny.random_model(), terms=str(path))


def test_the_lens_command_reports_and_saves_a_basis_that_a_run_accepts(
    random_thinker, corpus, tmp_path, capsys
):
    out = tmp_path / "basis.safetensors"
    assert main(["lens", random_thinker, "--corpus", corpus, "--out", str(out)]) == 0
    shown = capsys.readouterr().out
    assert all(s in shown for s in ("6 used; skipped: none", "halves agree", "anchors: ambiguity"))
    again = BasisMaker(ModelSpec(random_thinker, lens=str(out))).make(None)
    assert torch.equal(again.matrix, Basis.load(out).matrix)
    with pytest.raises(UspaceError, match="is for block 2"):
        BasisMaker(ModelSpec(random_thinker, lens=str(out), block=1))


def test_the_cone_gives_the_authors_worked_example():
    z = 3 * np.array([0.1178, 0.3687, 0.2070, -0.8983])
    assert cone_norm(z) == pytest.approx(1.678, abs=5e-4)
    assert doubt_shares(z) == pytest.approx([0.271, 0.374, 0.305, 0.051], abs=5e-4)
    assert cone_norm([[1] * 4, [-1] * 4]) == pytest.approx([2.627, 0.627], abs=5e-4)


def test_a_fit_that_is_interrupted_halfway_resumes_to_the_same_basis(corpus, tmp_path, monkeypatch):
    model, real_pullback, passes = tiny.random_model(), pullback.pullback, []

    def counting(*args):
        pull = real_pullback(*args)

        def counted(rows, blocks):
            if len(passes) == stop_at:
                raise KeyboardInterrupt
            passes.append(len(rows))
            return pull(rows, blocks)

        return counted

    monkeypatch.setattr(pullback, "pullback", counting)
    stop_at = None
    expected = basis_of(model, corpus=corpus)
    total = len(passes)
    assert min(passes) > 1
    assert {"torch", "transformers"} <= expected.about["versions"].keys()
    monkeypatch.setenv("USPACE_CACHE_DIR", str(tmp_path / "other"))
    passes.clear()
    stop_at = total // 2
    with pytest.raises(KeyboardInterrupt):
        basis_of(model, corpus=corpus)
    next((tmp_path / "other").rglob("*.unfinished/*")).write_bytes(b"cut short")
    stop_at = None
    assert torch.equal(basis_of(model, corpus=corpus).matrix, expected.matrix)
    assert len(passes) == total + 1
    assert not list((tmp_path / "other").rglob("*.unfinished"))


def test_passages_of_unequal_length_in_one_pass_give_what_each_gives_alone():
    model = tiny.random_model("gemma3").requires_grad_(False)
    architecture = ModelSpec(model, tokenizer=WORDS).architecture
    passages, rows = [list(range(n)) for n in (40, 18, 25)], torch.randn(2, 32)
    together = pullback.Pullbacks(architecture, None).pull_same_rows(rows, [BLOCK], passages, "")[0]
    for ids, batched in zip(passages, together, strict=True):
        pull = pullback.pullback(architecture, [BLOCK], [ids])
        alone = torch.cat([pull(row[None], [BLOCK])[0] for row in rows])
        torch.testing.assert_close(batched.float(), alone, atol=1e-4, rtol=1e-4)


def test_a_fit_that_runs_out_of_memory_takes_fewer_passages_and_never_cudnn(corpus):
    model, seen = tiny.random_model(), set()

    def refuse(_block, inputs):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    model.model.layers[-1].register_forward_pre_hook(refuse)
    expected = plain_basis(tiny.random_model(), full_jacobian("llama"))
    assert cosines(basis_of(model, corpus=corpus), expected).min() >= 0.999
    assert seen == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_without_bfloat16_kernels_only_the_fit_is_in_float32(corpus, monkeypatch):
    model, seen = tiny.random_model().bfloat16(), set()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.model.layers[-1].register_forward_hook(lambda *call: seen.add(call[2].dtype))
    monkeypatch.setattr(backward, "has_bfloat16_kernels", lambda: False)
    basis = basis_of(model, corpus=corpus)
    assert seen == {torch.float32}
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    monkeypatch.setattr(backward, "has_bfloat16_kernels", lambda: True)
    assert torch.equal(basis_of(model, corpus=corpus).matrix, basis.matrix)
    assert len(seen) == 1


@pytest.mark.parametrize(("named", "warns"), [("lab/other-7b", True), ("lab/Model", False)])
@pytest.mark.parametrize("nested", [False, True])
def test_a_lens_that_names_another_model_gets_a_warning(named, warns, nested, tmp_path, caplog):
    about = {"meta": {"hf_model_name": named}} if nested else {"model": named}
    basis_of(tiny.random_model(), lens=write_lens(tmp_path / "l.pt", {"J": {2: J}, **about}))
    assert (f"was made for {named}" in caplog.text) == warns
