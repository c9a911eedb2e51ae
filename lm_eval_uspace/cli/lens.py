"""`uspace lens`: make a model's basis, and print how it was made and from which words.

The basis is computed from a lens, which is fitted or downloaded depending on `--model_args`. A run
makes its basis automatically, so this command is needed only to inspect a basis or to save one.
"""

import argparse
from pathlib import Path

from lm_eval_uspace.model.describe import describe_basis, describe_model
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.utils.console import format_facts, print_safely
from lm_eval_uspace.utils.errors import UspaceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument(
        "--model_args", default="", help="model arguments as for lm_eval, such as lens=fit,block=9"
    )
    parser.add_argument(
        "--corpus",
        metavar="FILE",
        help="fit the lens on this text file, which has one passage per line",
    )
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="save the basis, for later use with lens=FILE"
    )


def run(args: argparse.Namespace) -> int:
    """Make, describe and optionally save the basis. Return the exit status."""
    if args.out and args.out.suffix != ".safetensors":
        raise UspaceError(f"--out {args.out} must end in .safetensors, for lens=FILE to read it.")
    model_args = {"pretrained": args.model}
    if args.corpus:
        model_args.update(lens="fit", corpus=args.corpus)
    # `parse_args` turns "lens=fit,block=9" into a dict. Its entries override the ones above.
    model_args.update(parse_args(args.model_args))
    recorder = Recorder(**model_args)

    model_facts = describe_model(recorder.spec)  # `spec` describes the model without its weights.
    basis = recorder.make_basis()
    # `basis.about` is a dict that records how the basis was made. It can be empty if the user
    # supplied a finished basis with `lens=FILE`.
    print_safely(format_facts(model_facts | describe_basis(basis.about)))
    # Each category of doubt has two lists of words, named "anchors" and "poles".
    for category, word_lists in basis.about.get("words", {}).items():
        for list_name, words in word_lists.items():
            print_safely(f"\n{category} {list_name}: {', '.join(words)}")
    if args.out:
        basis.save(args.out)
        print_safely(f"\nSaved. Use it with --model_args pretrained={args.model},lens={args.out}")
    return 0
