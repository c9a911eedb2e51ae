"""Time the fit of the lens, and measure how much its basis depends on the text of the fit.

    python benchmarks/lens.py WIKITEXT

The fit needs four backward passes for each passage, and is timed against the full Jacobian, which
needs one for each dimension of the model. Then the basis from the bundled passages is compared with
one from WikiText. Two bases are compared by the cosine of each of their four axes.

WIKITEXT is WikiText-2's validation text, plain or gzipped. The passages are 100 of its paragraphs
of at least 100 words, evenly spaced, so that they come from all of its articles.
"""

import argparse
import gzip
import tempfile
import time
from pathlib import Path

import torch
from markdown_table import print_header, print_row

from lm_eval_uspace.model.architecture import find_architecture
from lm_eval_uspace.model.lens.basis import BasisMaker
from lm_eval_uspace.model.lens.fit import axis_cosines, fit_bases
from lm_eval_uspace.model.lens.pullback import Pullbacks
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import DEFAULT_MODEL

PASSAGES = 100
MIN_WORDS = 100
# The full Jacobian is so slow that it is timed on this many passages, and the time is scaled up.
JACOBIAN_PASSAGES = 2


def read_paragraphs(path: Path) -> list[str]:
    """Return evenly spaced long paragraphs of a text that has one paragraph on each line."""
    data = path.read_bytes()
    if path.suffix == ".gz":
        data = gzip.decompress(data)
    paragraphs = [line for line in data.decode().split("\n") if len(line.split()) >= MIN_WORDS]
    step = max(1, len(paragraphs) // PASSAGES)
    return paragraphs[::step][:PASSAGES]


def print_cosines(name: str, cosines: list[float]) -> None:
    """Print the row of one pair of bases."""
    print_row(name, ", ".join(f"{cosine:.4f}" for cosine in cosines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()

    paragraphs = read_paragraphs(args.wikitext)
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.txt")
        corpus.write_text("\n".join(paragraphs), encoding="utf-8")
        maker = BasisMaker(ModelSpec(args.model, lens="fit", corpus=str(corpus)))
    recorder = Recorder(pretrained=args.model, lens="fit")
    spec = recorder.spec
    architecture = find_architecture(recorder.loaded.model.requires_grad_(False), spec.options)
    # The directions in which the model's last hidden state predicts each of the lens's words.
    word_rows = architecture.head_rows(maker.terms.tokens) * architecture.gain(spec.options.gain)
    pullbacks = Pullbacks(architecture, folder=None)

    start = time.perf_counter()
    fits = fit_bases(pullbacks, [spec.block], word_rows, maker.terms.weights, maker.passages)
    fit_seconds = time.perf_counter() - start
    wikitext_fit = fits[spec.block]

    start = time.perf_counter()
    all_dimensions = torch.eye(architecture.width)
    few_passages = maker.passages[:JACOBIAN_PASSAGES]
    pullbacks.pull_same_rows(all_dimensions, [spec.block], few_passages, label="Full Jacobian")
    jacobian_seconds = (time.perf_counter() - start) * len(paragraphs) / JACOBIAN_PASSAGES

    print(f"{args.model}, {spec.dtype}, {torch.get_num_threads()} threads")
    print(f"{len(paragraphs)} passages. Skipped: {wikitext_fit.skipped or 'none'}")
    print(f"The fit: {fit_seconds:.0f} s. The full Jacobian: {jacobian_seconds:.0f} s, scaled.")
    bundled = recorder.make_basis()
    print_header("bases compared", "cosine of each axis")
    print_cosines("halves of WikiText", wikitext_fit.halves or [])
    print_cosines("halves of the bundled corpus", bundled.about["halves"])
    print_cosines("bundled corpus and WikiText", axis_cosines(bundled.matrix, wikitext_fit.basis))


if __name__ == "__main__":
    main()
