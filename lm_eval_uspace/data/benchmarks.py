"""The paper's four benchmarks: where each file comes from, and how its rows become items.

A task uses a random sample of a benchmark's rows. `loading.py` reads the file, calls
`Benchmark.pool` to get the rows that are eligible, and draws the sample from them. This use of
"pool" is unrelated to the pool from which the analysis draws its resamples.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lm_eval_uspace.data.downloads import PinnedFile
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import choice_item, math_item, short_item
from lm_eval_uspace.matching.letters import LETTERS
from lm_eval_uspace.utils.files import Json

PAPER_SIZE = 1000
"""The number of items that the paper draws from each benchmark."""

# The paper uses only the harder Omni-MATH problems, and groups them into bands of difficulty.
_LEAST_MATH_DIFFICULTY = 4.25
# Each pair is (the band's highest difficulty, the band's name). The numbers in a name are only
# approximate. Bands are sampled in the order of their names, so renaming one can change the sample.
_MATH_BANDS = ((5, "d4.5-5"), (6, "d5.25-6"), (7.5, "d6.5-7.5"))
_HARDEST_MATH_BAND = "d8+"


class EligibleRow(NamedTuple):
    """One row that may be drawn."""

    id: str
    stratum: str
    """The row's group, such as its subject. Each group is drawn in proportion to its size."""
    item: Item | None
    """None if the row lacks a question or a gold, or is a multiple-choice row without options.

    Such a row stays eligible, since removing it would change which other rows are drawn.
    """


@dataclass(frozen=True)
class Benchmark:
    """All that is needed to draw the paper's items from one benchmark."""

    source: PinnedFile
    key: str
    """The paper's name for the benchmark. It is part of the random seed for drawing the rows."""
    ids_sha256: str
    """The hash of the ids that the paper used, against which our draw is checked."""
    pool: Callable[[list[Json]], Iterator[EligibleRow]]
    """The function that takes all rows of the file, and yields the eligible ones."""


def _mmlu_pro_pool(rows: list[Json]) -> Iterator[EligibleRow]:
    """Yield every question, grouped by category."""
    for row in rows:
        item_id = str(row["question_id"])
        yield _eligible_choice_row(item_id, row, gold=row.get("answer"), subject=row["category"])


def _supergpqa_pool(rows: list[Json]) -> Iterator[EligibleRow]:
    """Yield what the paper uses: the hard questions with 2 to 10 options, grouped by discipline."""
    for row in rows:
        if row["difficulty"] == "hard" and 2 <= len(row["options"] or ()) <= 10:
            yield _eligible_choice_row(
                str(row["uuid"]), row, gold=row.get("answer_letter"), subject=row["discipline"]
            )


def _eligible_choice_row(item_id: str, row: Json, gold: str | None, subject: str) -> EligibleRow:
    """Convert a multiple-choice row, whose gold is an option's letter."""
    question = _text(row.get("question"))
    gold = _text(gold)
    options = row.get("options")
    if not isinstance(subject, str):  # Even a row without an item needs its group for the draw.
        raise ValueError(f"row {item_id} has no subject")
    if not (question and gold and options):
        return EligibleRow(item_id, stratum=subject, item=None)
    # The gold must be the letter of an option: one of ["A", "B", "C"] if there are three options.
    # `LETTERS` is a string, so without `list` the `in` test would accept the substring "AB" too.
    if not isinstance(options, list) or gold not in list(LETTERS[: len(options)]):
        raise ValueError(f"the gold {gold!r} of row {item_id} is not a letter in a list of options")
    item = choice_item(item_id, question, gold, options, subject)
    return EligibleRow(item_id, stratum=subject, item=item)


def _omni_math_pool(rows: list[Json]) -> Iterator[EligibleRow]:
    """Yield the harder problems, grouped by difficulty. The id is the row's index in the file."""
    for index, row in enumerate(rows):
        difficulty = float(row["difficulty"])
        if difficulty >= _LEAST_MATH_DIFFICULTY:
            item_id = f"omni-{index}"
            question = _text(row.get("problem"))
            gold = _text(row.get("answer"))
            item = math_item(item_id, question, gold) if question and gold else None
            yield EligibleRow(item_id, stratum=_difficulty_band(difficulty), item=item)


def _difficulty_band(difficulty: float) -> str:
    for highest_difficulty, name in _MATH_BANDS:
        if difficulty <= highest_difficulty:
            return name
    return _HARDEST_MATH_BAND


def _triviaqa_pool(rows: list[Json]) -> Iterator[EligibleRow]:
    """Yield each question once, all in one group. The file has some questions more than once."""
    seen_ids = set()
    for row in rows:
        item_id = str(row["question_id"])
        if item_id in seen_ids:
            continue
        seen_ids.add(item_id)

        question = _text(row.get("question"))
        # `answer` is an object: its `value` is the main gold, and it also lists the aliases.
        answer = row.get("answer") or {}
        gold = _text(answer.get("value"))
        aliases = answer.get("normalized_aliases") or []
        if not isinstance(aliases, list):
            raise ValueError(f"the normalized_aliases of row {item_id} are not a list")
        aliases = [alias for alias in map(_text, aliases) if alias]

        item = None
        has_any_gold = bool(gold or aliases)  # An item may have aliases but an empty main gold.
        if question and has_any_gold:
            item = short_item(item_id, question, gold, aliases)
        yield EligibleRow(item_id, stratum="", item=item)


def _text(value: object) -> str:
    """Return a value as text, or "" if it is missing or blank.

    The text is not stripped, since our prompts must match the paper's prompts exactly.
    """
    if value is None or not str(value).strip():
        return ""
    return str(value)


# A file on the Hub is pinned by its revision. A download from GitHub is also checked by `sha256`.
PAPER_BENCHMARKS = {
    "mmlu_pro": Benchmark(
        source=PinnedFile(
            host="hub",
            repo="TIGER-Lab/MMLU-Pro",
            revision="b189ec765aa7ed75c8acfea42df31fdae71f97be",
            file="data/test-00000-of-00001.parquet",
        ),
        key="mmlupro",
        ids_sha256="89730b61045905a0dcf1b38ab8a5f0928e3ffee61bc84e06a68d67b6aec8c0b1",
        pool=_mmlu_pro_pool,
    ),
    "omni_math": Benchmark(
        source=PinnedFile(
            host="github",
            repo="KbsdJames/omni-math-rule",
            revision="4793415ef37d31c9cdb4e5b82dbe172f76f8cf08",
            file="omni_math_rule.jsonl",
            sha256="d566d5b5a9865a04b507fdc4c0669cf0ff391748e13f190ecc925e78b584b172",
        ),
        key="omnimath",
        ids_sha256="ec66b11d7603cda7b786cf389d2b9ab8ae230eebd51ee57f22a7703dbffd37d9",
        pool=_omni_math_pool,
    ),
    "supergpqa": Benchmark(
        source=PinnedFile(
            host="hub",
            repo="m-a-p/SuperGPQA",
            revision="4430d4458112c7d4497fdcf94d7cc223313d6acf",
            file="SuperGPQA-all.jsonl",
        ),
        key="supergpqa",
        ids_sha256="ee01eb7b339b82ea5a3f2dbebda4d3d2198b71f8710cad621f1b571588c4ac7e",
        pool=_supergpqa_pool,
    ),
    "triviaqa": Benchmark(
        source=PinnedFile(
            host="hub",
            repo="mandarjoshi/trivia_qa",
            revision="0f7faf33a3908546c6fd5b73a660e0f8ff173c2f",
            file="rc.nocontext/validation-00000-of-00001.parquet",
        ),
        key="triviaqa",
        ids_sha256="7f613832db55fb5b8fd07e139382df8be9709f254b1a4da0e5da22573948df0f",
        pool=_triviaqa_pool,
    ),
}
