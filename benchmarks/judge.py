"""Compare each grading rule with people's verdicts on short answers, for the manual.

    python benchmarks/judge.py evouna_triviaqa.jsonl.gz

The file has EVOUNA's answers to TriviaQA, with the keys `question`, `golds`, `answer` and `human`.
A quarter of the questions, chosen by their hash, served to tune the rules (`--part tuning`). The
manual reports the others.
"""

import argparse
import hashlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from markdown_table import print_header, print_row

from lm_eval_uspace.data.downloads import read_rows
from lm_eval_uspace.grading.judge import judge_all
from lm_eval_uspace.grading.string_rules import careful, paper
from lm_eval_uspace.grading.verdict import Gold, Verdict

Answers = list[tuple[str, Gold]]
"""Each answer's text, with what it is graded against."""


def part_of(question: str) -> str:
    """Return the part of the data that a question belongs to: "tuning" or "reported"."""
    first_byte = hashlib.sha256(question.encode()).digest()[0]
    return "tuning" if first_byte % 4 == 0 else "reported"


def grade_each(rule: Callable[[str, Gold], Verdict], answers: Answers) -> list[Verdict]:
    """Grade the answers one at a time by a string rule."""
    return [rule(text, gold) for text, gold in answers]


def print_agreement(
    rule_name: str, verdicts: list[Verdict], human_verdicts: list[bool], seconds: float
) -> None:
    """Print a rule's row. An undecided answer is neither an error nor an agreement."""
    agreed = undecided = false_accepts = false_rejects = 0
    for verdict, is_right in zip(verdicts, human_verdicts, strict=True):
        is_accepted = bool(verdict.correct)  # An empty answer has None, and is not accepted.
        if verdict.is_undecided:
            undecided += 1
        elif is_accepted == is_right:
            agreed += 1
        elif is_accepted:
            false_accepts += 1
        else:
            false_rejects += 1
    print_row(
        f"`{rule_name}`",
        f"{agreed / len(verdicts):.1%}",
        undecided,
        false_accepts,
        f"{false_accepts / human_verdicts.count(False):.1%}",
        false_rejects,
        f"{len(verdicts) / seconds:,.1f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--part", choices=("reported", "tuning"), default="reported")
    parser.add_argument("--judge", help="another model than the default judge")
    parser.add_argument("--no-judge", action="store_true", help="run only the string rules")
    args = parser.parse_args()

    rows = [row for row in read_rows(args.file) if part_of(row["question"]) == args.part]
    human_verdicts = [bool(row["human"]) for row in rows]
    answers: Answers = []
    for row in rows:
        gold = Gold(kind="short", answers=row["golds"], n_options=None, question=row["question"])
        answers.append((row["answer"], gold))
    rules: dict[str, Callable[[Answers], list[Verdict]]] = {
        "paper": partial(grade_each, paper),
        "careful": partial(grade_each, careful),
    }
    if not args.no_judge:
        rules["judge"] = partial(judge_all, name=args.judge)

    print(f"{len(rows)} answers, {sum(human_verdicts)} of them right.")
    print_header(
        "rule",
        "agreement",
        "undecided",
        "false accepts",
        "as a share of the wrong answers",
        "false rejects",
        "answers a second",
    )
    for name, grade_all in rules.items():
        start = time.perf_counter()
        verdicts = grade_all(answers)
        print_agreement(name, verdicts, human_verdicts, seconds=time.perf_counter() - start)


if __name__ == "__main__":
    main()
