"""Each rule against people's verdicts on short answers, for the table in docs/reference/grading.md.

    python benchmarks/judge.py evouna_triviaqa.jsonl.gz

A quarter of the questions, chosen by their hash, served to tune the rules (`--part tuning`). The
docs report the others.
"""

import argparse
import hashlib
import time
from pathlib import Path

from lm_eval_uspace.data.downloads import read_rows
from lm_eval_uspace.grading.judge import judge_all
from lm_eval_uspace.grading.string_rules import careful, paper
from lm_eval_uspace.grading.verdict import Gold


def part_of(question: str) -> str:
    return "reported" if hashlib.sha256(question.encode()).digest()[0] % 4 else "tuning"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--part", choices=("reported", "tuning"), default="reported")
    parser.add_argument("--judge")
    args = parser.parse_args()
    rows = [row for row in read_rows(args.file) if part_of(row["question"]) == args.part]
    answers = [(row["answer"], Gold("short", row["golds"], None, row["question"])) for row in rows]
    right = sum(row["human"] for row in rows)
    print(f"{len(rows)} answers, {right} of them right.\n")
    print("| rule | agreement | undecided | false accepts | of wrong | false rejects | rate |")
    print("|---|---|---|---|---|---|---|")
    rules = {
        "paper": lambda: [paper(text, gold) for text, gold in answers],
        "careful": lambda: [careful(text, gold) for text, gold in answers],
        "judge": lambda: judge_all(answers, args.judge),
    }
    for name, grade_all in rules.items():
        start = time.perf_counter()
        verdicts = grade_all()
        rate = len(rows) / (time.perf_counter() - start)
        # An answer without a word is wrong. An undecided one is neither an error nor an agreement.
        pairs = [
            (bool(verdict.correct), row["human"])
            for verdict, row in zip(verdicts, rows, strict=True)
            if not verdict.is_undecided
        ]
        accepts = pairs.count((True, False))
        rejects = pairs.count((False, True))
        agreement = (len(pairs) - accepts - rejects) / len(rows)
        undecided = len(rows) - len(pairs)
        errors = f"{accepts} | {accepts / (len(rows) - right):.1%} | {rejects}"
        print(f"| `{name}` | {agreement:.1%} | {undecided} | {errors} | {rate:,.1f} |", flush=True)


if __name__ == "__main__":
    main()
