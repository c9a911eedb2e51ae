"""The four-pass fit against the full Jacobian, and the bundled corpus against WikiText.

    python benchmarks/lens.py WIKITEXT

WIKITEXT is WikiText-2's validation text, plain or gzipped. The passages are 100 of its paragraphs
of at least 100 words, evenly spaced, so that they come from all of its articles.
"""

import argparse
import gzip
import tempfile
import time
from pathlib import Path

import torch

from lm_eval_uspace.model.architecture import find_architecture
from lm_eval_uspace.model.lens.basis import BasisMaker
from lm_eval_uspace.model.lens.fit import agreement, fit_bases
from lm_eval_uspace.model.lens.pullback import Pullbacks
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.recorder import Recorder

PASSAGES = 100
TIMED_PASSAGES = 2


def show(name: str, cosines: list[float]) -> None:
    print(f"| {name} | {', '.join(f'{cosine:.4f}' for cosine in cosines)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    data = args.wikitext.read_bytes()
    lines = (gzip.decompress(data) if args.wikitext.suffix == ".gz" else data).decode().split("\n")
    texts = [line for line in lines if len(line.split()) >= 100]
    texts = texts[:: max(1, len(texts) // PASSAGES)][:PASSAGES]
    recorder = Recorder(pretrained=args.model, lens="fit")
    model, spec = recorder.loaded.model.requires_grad_(False), recorder.spec
    with tempfile.TemporaryDirectory() as folder:
        (corpus := Path(folder, "corpus.txt")).write_text("\n".join(texts), encoding="utf-8")
        maker = BasisMaker(ModelSpec(args.model, lens="fit", corpus=str(corpus)))
    architecture, terms = find_architecture(model, spec.options), maker.terms
    rows = architecture.head_rows(terms.tokens) * architecture.gain(spec.options.gain)

    start = time.perf_counter()
    pullbacks = Pullbacks(architecture, None)
    fit = fit_bases(pullbacks, [spec.block], rows, terms.weights, maker.passages)[spec.block]
    fitting = time.perf_counter() - start

    start = time.perf_counter()
    passages = maker.passages[:TIMED_PASSAGES]
    pullbacks.shared(torch.eye(architecture.width), [spec.block], passages, "Full Jacobian")
    full = (time.perf_counter() - start) * len(texts) / TIMED_PASSAGES

    print(f"{args.model}, {spec.dtype}, {torch.get_num_threads()} threads, {len(texts)} passages")
    print(f"fit {fitting:.0f} s; full Jacobian {full:.0f} s, scaled; {full / fitting:.1f} times")
    print(f"skipped: {fit.skipped or 'none'}\n\n| bases compared | cosine per axis |\n|---|---|")
    bundled = recorder.make_basis()
    show("halves of WikiText", fit.halves or [])
    show("halves of the bundled corpus", bundled.about["halves"])
    show("bundled corpus and WikiText", agreement(bundled.matrix, fit.basis))


if __name__ == "__main__":
    main()
