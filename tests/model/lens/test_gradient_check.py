import peft
import pytest
import tiny
import torch
import transformers as hf
from torch import nn

from lm_eval_uspace import UspaceError
from lm_eval_uspace.model.architecture import find_architecture
from lm_eval_uspace.model.lens import fit
from lm_eval_uspace.model.lens.basis import BasisMaker
from lm_eval_uspace.model.lens.gradient_check import check_gradients
from lm_eval_uspace.model.options import ModelOptions
from lm_eval_uspace.model.spec import ModelSpec

WORDS = tiny.tokenizer()
TEXTS = fit.read_corpus(None)[:2]
PASSAGE = fit.encode_passages(WORDS, TEXTS)[0][:40]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
MIXTURES = {
    # Its one weight is always 1, so its router changes the output and rightly gets no gradient.
    "one of 16": lambda: hf.MixtralConfig(
        **tiny.SHAPE, num_local_experts=16, num_experts_per_tok=1
    ),
    "8 of 64": lambda: hf.Qwen3MoeConfig(
        **tiny.SHAPE, num_experts=64, num_experts_per_tok=8, moe_intermediate_size=16
    ),
}


def check(model):
    """Of blocks 2 and 3."""
    check_gradients(find_architecture(model.requires_grad_(False), ModelOptions()), 1, PASSAGE)


def scale_gradient(module, factor):
    """The module's output stays as it is. With a factor of None it is outside the graph."""

    def scaled(output):
        fixed = output.detach()
        return fixed if factor is None else fixed + factor * (output - fixed)

    def hook(_module, _inputs, output):
        return scaled(output) if torch.is_tensor(output) else (scaled(output[0]), *output[1:])

    return module.register_forward_hook(hook)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *MIXTURES, "thinker"])
def test_a_sound_model_passes_and_any_one_detached_sublayer_is_named(family):
    for dtype in DTYPES:
        config = MIXTURES[family]() if family in MIXTURES else family
        model = tiny.scripted_thinker() if family == "thinker" else tiny.random_model(config)
        check(model.to(dtype))
        architecture = find_architecture(model, ModelOptions())
        for name, sublayer in architecture.blocks[2].named_children():
            path = f"{architecture.blocks_path}.2.{name}"
            with scale_gradient(sublayer, None), pytest.raises(UspaceError, match=f" {path} "):
                check(model)


@pytest.mark.parametrize(
    ("path", "factor"),
    [
        ("model.layers.3.self_attn.k_proj", None),
        ("model.layers.3", None),
        ("model.layers.3.mlp", 0),
    ],
)
def test_a_cut_at_any_depth_is_named_and_so_is_a_gradient_of_zeros(path, factor):
    model = tiny.random_model().bfloat16()
    scale_gradient(model.get_submodule(path), factor)
    with pytest.raises(UspaceError, match=f" {path} changes the model's output but passes no"):
        check(model)


def test_fused_experts_that_pass_a_gradient_only_to_their_router_are_named():
    model = tiny.random_model("gpt-oss").bfloat16()
    experts = model.model.layers[3].mlp.experts
    experts.register_forward_pre_hook(lambda _module, args: (args[0].detach(), *args[1:]))
    with pytest.raises(UspaceError, match=" model.layers.3.mlp.experts "):
        check(model)


class SeparateExperts(nn.Module):
    """Each expert is a module of its own, and sees a few of the tokens."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 8)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))

    def forward(self, states):
        weights, chosen = self.router(states).softmax(-1).max(-1)
        output = torch.zeros_like(states)
        for index, expert in enumerate(self.experts):
            output[chosen == index] = expert(states[chosen == index])
        return weights[..., None] * output


def test_detached_experts_are_found_although_their_router_has_a_gradient():
    model = tiny.random_model()
    torch.manual_seed(0)
    mixture = model.model.layers[3].mlp = SeparateExperts()
    check(model)
    for expert in mixture.experts:
        scale_gradient(expert, None)
    with pytest.raises(UspaceError, match=r"layers\.3\.mlp\.experts\.\d "):
        check(model)


@pytest.mark.parametrize(
    ("dtype", "factor", "ratio"), [(torch.float32, 0.5, "2"), (torch.bfloat16, -1, "-1")]
)
def test_a_gradient_of_the_wrong_size_is_refused(dtype, factor, ratio):
    model = tiny.random_model().to(dtype)
    block = model.model.layers[3]
    block.self_attn.o_proj.weight.data.zero_()
    scale_gradient(block.mlp, factor)
    with pytest.raises(UspaceError, match=f"layers.3 changes {ratio} times as much"):
        check(model)


def test_modules_that_rightly_get_no_gradient_pass():
    # An adapter that was never trained multiplies by zero.
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(tiny.random_model(), config)
    blocks = find_architecture(model, ModelOptions()).blocks
    # Some kernels give slightly other values each time.
    blocks[3].mlp.register_forward_hook(lambda m, i, out: out + 1e-3 * torch.randn_like(out))
    # The fit never goes back through the read-out block.
    scale_gradient(blocks[1].mlp, None)
    check(model)


@pytest.fixture
def maker_of(tmp_path, monkeypatch):
    monkeypatch.setenv("USPACE_CACHE_DIR", str(tmp_path / "cache"))
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(TEXTS))
    return lambda model: BasisMaker(ModelSpec(model, tokenizer=WORDS, corpus=str(corpus)))


def fit_unchecked(maker, model, folder, monkeypatch):
    """Returns the basis and its file in the cache."""
    with monkeypatch.context() as patch:
        patch.setattr(fit, "check_gradients", lambda *_: None)
        basis = maker.make(lambda: model)
    (path,) = folder.rglob("*.safetensors")
    return basis, path


def test_a_fit_is_refused_with_the_ways_out_and_caches_nothing(maker_of, tmp_path):
    model = tiny.random_model()
    for block in model.model.layers:
        scale_gradient(block.mlp, None)
    with pytest.raises(UspaceError, match="layers.3.mlp .*lens=FILE.*published lens.*lens=off"):
        maker_of(model).make(lambda: model)
    assert not list(tmp_path.rglob("*.safetensors"))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_the_check_changes_no_bit_of_a_basis_nor_the_random_state(maker_of, tmp_path, monkeypatch):
    model = tiny.random_model()
    expected, path = fit_unchecked(maker_of(model), model, tmp_path, monkeypatch)
    path.unlink()
    maker, state = maker_of(model), torch.get_rng_state()
    assert torch.equal(maker.make(lambda: model).matrix, expected.matrix)
    assert torch.equal(torch.get_rng_state(), state)
    assert path.is_file()


REFUSING_KERNEL = """
class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, states):
        return states.clone()

    @staticmethod
    def backward(context, gradient):
        raise RuntimeError(message)
"""


@pytest.mark.parametrize(
    ("module", "message", "cause"),
    [
        ("fla.ops.chunk", "Triton >= 3.4.0 on Hopper GPUs is wrong", "fla .* refuses.*tilelang"),
        ("fla.ops.fused", "Backward pass is not implemented", "is from fla.*without fla"),
        ("other_package", "No derivative", "Quantised models"),
    ],
)
def test_a_refused_backward_pass_is_blamed_on_its_real_cause(module, message, cause):
    namespace = {"__name__": module, "torch": torch, "message": message}
    exec(REFUSING_KERNEL, namespace)
    model = tiny.random_model("qwen3.5")
    layer = model.model.layers[3].linear_attn
    layer.register_forward_hook(lambda _module, _inputs, output: namespace["Kernel"].apply(output))
    with pytest.raises(UspaceError, match=f"(?s){message}.*{cause}") as refusal:
        check(model)
    assert ("Quantised" in str(refusal.value)) == (module == "other_package")
