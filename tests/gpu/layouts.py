"""Tiny models in the layouts of the paper's models, and ways to run them on pretend GPUs."""

from contextlib import contextmanager

import tiny
import transformers as hf
from fake_cuda import fake_cuda

# Like Magistral, this Mistral has no sliding window.
LAYOUTS = {
    "qwen3.5": tiny.FAMILIES["qwen3.5"],
    "gemma4": tiny.FAMILIES["gemma4"],
    "mistral": lambda: hf.MistralConfig(**tiny.SHAPE, sliding_window=None),
}


def save_layout(name, folder):
    """Save a random model that does not think, and return its folder."""
    model = tiny.random_model(LAYOUTS[name]())
    return tiny.save(model, folder, template=tiny.PLAIN_TEMPLATE, added=())


@contextmanager
def on_gpus(count):
    """Run a block on pretend GPUs, and check that it used each one and swallowed no fault."""
    with fake_cuda(count) as gpus:
        yield gpus
    assert not gpus.faults, gpus.faults
    assert sorted(gpus.operations) == list(range(count))


def spread_over(count):
    """Return the model arguments that put a model on this many GPUs."""
    return {"parallelize": True} if count > 1 else {}
