"""`uspace lens`: fit or fetch a basis, and say how it was made."""

import argparse
from pathlib import Path

from lm_eval_uspace.model.describe import basis_facts, model_facts
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.utils.console import aligned, print_safely
from lm_eval_uspace.utils.errors import UspaceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("--model_args", default="", help="as for lm_eval, such as lens=fit,block=9")
    parser.add_argument("--corpus", metavar="FILE", help="fit on this text, a passage per line")
    parser.add_argument("--out", metavar="FILE", type=Path, help="save it for lens=FILE")


def run(args: argparse.Namespace) -> int:
    if args.out and args.out.suffix != ".safetensors":
        raise UspaceError(f"--out {args.out} must end in .safetensors, for lens=FILE to read it.")
    corpus = {"lens": "fit", "corpus": args.corpus} if args.corpus else {}
    recorder = Recorder(**{"pretrained": args.model, **corpus, **parse_args(args.model_args)})
    facts = model_facts(recorder.spec)
    basis = recorder.make_basis()
    print_safely(aligned(facts | basis_facts(basis.about)))
    for category, sides in basis.about.get("words", {}).items():
        for side, words in sides.items():
            print_safely(f"\n{category} {side}: {', '.join(words)}")
    if args.out:
        basis.save(args.out)
        print_safely(f"\nSaved. Use it with --model_args pretrained={args.model},lens={args.out}")
    return 0
