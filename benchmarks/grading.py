"""Compare the grading rules `paper` and `careful` on public data, for the manual.

    python benchmarks/grading.py FOLDER

FOLDER holds two files. mmlu_pro_answers.jsonl.gz has models' answers to MMLU-Pro, with the keys
`model`, `text`, `gold` and `n_options`. benchmarks/omni_math.jsonl.gz has the Omni-MATH questions.
A *gold* is a reference answer. Omni-MATH has no answers of models here, so each gold is put in a
box and graded against itself.
"""

import argparse
from pathlib import Path

from markdown_table import print_header, print_row

from lm_eval_uspace.data.downloads import read_rows
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.grading.rules import apply_rule, grade, same_prediction
from lm_eval_uspace.grading.verdict import Gold, Verdict
from lm_eval_uspace.matching.latex import gold_expression
from lm_eval_uspace.matching.math_process import run_in_math_worker
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.grouping import group_by

RULES = ("paper", "careful")
FAULTS = ("rejects itself", "read in part", "text only")

Verdicts = dict[str, Verdict]
"""One answer's verdict under each rule."""


def boxed(expression: str) -> str:
    """Write an expression as a model gives its final answer."""
    return f"$\\boxed{{{expression}}}$"


def grade_letter(row: Json) -> Verdicts:
    """Grade an answer to MMLU-Pro under each rule."""
    return {
        rule: grade(
            "mmlu_pro", row["text"], gold=row["gold"], n_options=row["n_options"], rule=rule
        )
        for rule in RULES
    }


def grade_against_itself(gold: str) -> Verdicts:
    """Grade a gold of Omni-MATH as if it were the answer, under each rule."""
    return {rule: grade("omni_math", boxed(gold), gold=gold, rule=rule) for rule in RULES}


def print_accuracies(letter_rows: list[Json]) -> None:
    """Print each model's accuracy under each rule, and how often the rules disagree."""
    print_header("model", "rule", "answers", "scored", "right", "`acc`", "`acc_all`", "disagree")
    for model, rows in group_by(letter_rows, lambda row: row["model"]).items():
        answers = [grade_letter(row) for row in rows]
        disagree = sum(answer["paper"].correct != answer["careful"].correct for answer in answers)
        for rule in RULES:
            outcomes = [answer[rule].correct for answer in answers]
            scored = len(outcomes) - outcomes.count(None)
            right = outcomes.count(True)
            acc = f"{right / scored:.3f}"
            acc_all = f"{right / len(answers):.3f}"
            print_row(model, rule, len(answers), scored, right, acc, acc_all, disagree)


def gold_fault(item: Item, rule: str) -> str | None:
    """Return which of `FAULTS` a rule has in reading an item's gold, or None if it has none."""
    expression = gold_expression(item.gold) or item.gold
    expression = " ".join(expression.split())
    if not apply_rule(rule, boxed(expression), Gold.from_item(item)).correct:
        return "rejects itself"
    parsed_gold = run_in_math_worker("gold", gold=item.gold, rule=rule).value
    if parsed_gold is None:
        return "text only"
    if not same_prediction("math", parsed_gold, expression):
        return "read in part"
    return None


def print_gold_faults(data_dir: Path) -> None:
    """Count and list the golds among the paper's Omni-MATH items that each rule misreads."""
    items, _item_set = load_items("omni_math", data_dir=data_dir)
    items.sort(key=lambda item: int(item.id.removeprefix("omni-")))
    faults_by_rule = {}
    print_header("rule", "golds", "parsed", *FAULTS)
    for rule in RULES:
        faults = {item.id: gold_fault(item, rule) for item in items}
        faults_by_rule[rule] = faults
        counts = [list(faults.values()).count(fault) for fault in (None, *FAULTS)]
        print_row(rule, len(items), *counts)

    print_header("rule", "fault", "ids")
    for rule, faults in faults_by_rule.items():
        for fault in FAULTS:
            ids = [item_id for item_id in faults if faults[item_id] == fault]
            if ids:
                print_row(rule, fault, ", ".join(ids))


def print_losses(answers_by_name: dict[str, list[Verdicts]]) -> None:
    """Print how often `careful` does not accept an answer that `paper` accepts."""
    print_header(
        "answers", "all", "right by `paper`", "of those, no answer by `careful`", "or wrong"
    )
    for name, answers in answers_by_name.items():
        outcomes = [answer["careful"].correct for answer in answers if answer["paper"].correct]
        no_answer = outcomes.count(None)
        no_answer_text = f"{no_answer}, {no_answer / len(answers):.2%} of all"
        print_row(name, len(answers), len(outcomes), no_answer_text, outcomes.count(False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    letter_rows = read_rows(folder / "mmlu_pro_answers.jsonl.gz")
    math_rows = read_rows(folder / "benchmarks" / "omni_math.jsonl.gz")

    print_accuracies(letter_rows)
    print_gold_faults(folder / "benchmarks")
    print_losses(
        {
            "MMLU-Pro": [grade_letter(row) for row in letter_rows],
            "Omni-MATH golds, boxed": [grade_against_itself(row["answer"]) for row in math_rows],
        }
    )


if __name__ == "__main__":
    main()
