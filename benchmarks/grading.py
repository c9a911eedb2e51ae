"""Compare the two grading rules on public data, for the figures in docs/reference/grading.md.

    python benchmarks/grading.py FOLDER

FOLDER holds mmlu_pro_answers.jsonl.gz and benchmarks/omni_math.jsonl.gz.
"""

import argparse
from collections import defaultdict
from pathlib import Path

from lm_eval_uspace.data.downloads import read_rows
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.grading.rules import Verdict, apply_rule, grade, same_prediction
from lm_eval_uspace.grading.verdict import Gold
from lm_eval_uspace.matching.latex import gold_expression
from lm_eval_uspace.matching.math_process import in_worker

RULES = ("paper", "careful")
FAULTS = ("rejects itself", "read in part", "text only")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def compare_letters(path: Path) -> None:
    verdicts: dict[str, dict[str, list[Verdict]]] = defaultdict(lambda: defaultdict(list))
    for row in read_rows(path):
        item = {"gold": row["gold"], "n_options": row["n_options"]}
        for rule in RULES:
            verdicts[row["model"]][rule].append(grade("mmlu_pro", row["text"], rule=rule, **item))
    print_header("model", "rule", "answers", "scored", "right", "`acc`", "`acc_all`", "disagree")
    for model, by_rule in verdicts.items():
        disagree = sum(a.correct != b.correct for a, b in zip(*by_rule.values(), strict=True))
        for rule, found in by_rule.items():
            scored = sum(verdict.correct is not None for verdict in found)
            right = sum(verdict.correct is True for verdict in found)
            shares = f"{right / scored:.3f}", f"{right / len(found):.3f}"
            print_row(model, rule, len(found), scored, right, *shares, disagree)


def fault(item: Item, rule: str) -> str | None:
    """Why a gold is unusable. The test answer is the gold's own expression, in a box."""
    whole = " ".join((gold_expression(item.gold) or item.gold).split())
    if not apply_rule(rule, f"$\\boxed{{{whole}}}$", Gold.from_item(item)).correct:
        return "rejects itself"
    reading = in_worker("gold", gold=item.gold, rule=rule).value
    if reading is None:
        return "text only"
    return None if same_prediction("math", reading, whole) else "read in part"


def check_golds(folder: Path) -> None:
    items, _ = load_items("omni_math", data_dir=folder)
    items.sort(key=lambda item: int(item.id.removeprefix("omni-")))
    faults = [[fault(item, rule) for rule in RULES] for item in items]
    print_header("rule", "golds", "parsed", *FAULTS)
    for rule, found in zip(RULES, zip(*faults, strict=True), strict=True):
        print_row(rule, len(found), *map(found.count, (None, *FAULTS)))
    print_header("rule", "fault", "ids")
    for index, rule in enumerate(RULES):
        for name in FAULTS:
            ids = [item.id for item, row in zip(items, faults, strict=True) if row[index] == name]
            if ids:
                print_row(rule, name, ", ".join(ids))


def count_losses(folder: Path) -> None:
    """How often `careful` loses an answer that `paper` reads rightly. Golds meet themselves."""
    letters = [
        [
            grade("mmlu_pro", r["text"], gold=r["gold"], n_options=r["n_options"], rule=rule)
            for rule in RULES
        ]
        for r in read_rows(folder / "mmlu_pro_answers.jsonl.gz")
    ]
    golds = [row["answer"] for row in read_rows(folder / "benchmarks" / "omni_math.jsonl.gz")]
    boxed = [
        [grade("omni_math", f"$\\boxed{{{gold}}}$", gold=gold, rule=rule) for rule in RULES]
        for gold in golds
    ]
    print_header(
        "answers", "all", "right by `paper`", "of those, no answer by `careful`", "or wrong"
    )
    for name, pairs in (("MMLU-Pro", letters), ("Omni-MATH golds, boxed", boxed)):
        found = [careful.correct for paper, careful in pairs if paper.correct]
        lost = f"{found.count(None)}, {found.count(None) / len(pairs):.2%} of all"
        print_row(name, len(pairs), len(found), lost, found.count(False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    compare_letters(folder / "mmlu_pro_answers.jsonl.gz")
    check_golds(folder / "benchmarks")
    count_losses(folder)
