"""`uspace lens`: make a model's basis, and print how it was made and from which words.

The lens behind the basis is fitted or downloaded, as the model's arguments say. A run does the
same when it first needs a basis, so this command is for looking at one or saving it to a file.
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
    parser.add_argument("--model_args", default="", help="as for lm_eval, such as lens=fit,block=9")
    parser.add_argument("--corpus", metavar="FILE", help="fit on this text, a passage per line")
    parser.add_argument("--out", metavar="FILE", type=Path, help="save it for lens=FILE")


def run(args: argparse.Namespace) -> int:
    """Make, describe and optionally save the basis. Return the exit status."""
    if args.out and args.out.suffix != ".safetensors":
        raise UspaceError(f"--out {args.out} must end in .safetensors, for lens=FILE to read it.")
    model_args = {"pretrained": args.model}
    if args.corpus:
        model_args.update(lens="fit", corpus=args.corpus)
    # This comes last, so that `--model_args` wins over what `--corpus` has set.
    model_args.update(parse_args(args.model_args))
    recorder = Recorder(**model_args)

    facts = describe_model(recorder.spec)
    basis = recorder.make_basis()
    # `basis.about` is the record of how the basis was made. A user's own basis may lack one.
    print_safely(format_facts(facts | describe_basis(basis.about)))
    # Each kind of doubt has two lists of words: its anchors and its poles.
    for kind_of_doubt, word_lists in basis.about.get("words", {}).items():
        for list_name, words in word_lists.items():
            print_safely(f"\n{kind_of_doubt} {list_name}: {', '.join(words)}")
    if args.out:
        basis.save(args.out)
        print_safely(f"\nSaved. Use it with --model_args pretrained={args.model},lens={args.out}")
    return 0
