"""The paper's four benchmarks: where each comes from, its pool, and how a row becomes an item."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lm_eval_uspace.data.downloads import Download
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import choice_item, math_item, short_item
from lm_eval_uspace.matching.letters import LETTERS
from lm_eval_uspace.utils.files import Json

PAPER_SIZE = 1000


class PoolEntry(NamedTuple):
    id: str
    stratum: str
    item: Item | None
    """None without a question or gold. The row stays in the pool, or the draw would change."""


@dataclass(frozen=True)
class Benchmark:
    source: Download
    key: str
    """Seeds the draw."""
    ids_sha256: str
    """Of the paper's list."""
    pool: Callable[[list[Json]], Iterator[PoolEntry]]


def _mmlu_pro(rows: list[Json]) -> Iterator[PoolEntry]:
    for row in rows:
        yield _choice(str(row["question_id"]), row, row.get("answer"), row["category"])


def _supergpqa(rows: list[Json]) -> Iterator[PoolEntry]:
    for row in rows:
        if row["difficulty"] == "hard" and 2 <= len(row["options"] or ()) <= 10:
            yield _choice(str(row["uuid"]), row, row.get("answer_letter"), row["discipline"])


def _choice(id_: str, row: Json, gold: str | None, subject: str) -> PoolEntry:
    question, gold, options = _text(row.get("question")), _text(gold), row.get("options")
    if not isinstance(subject, str):
        raise ValueError(f"row {id_} has no subject")
    if not (question and gold and options):
        return PoolEntry(id_, subject, None)
    if not isinstance(options, list) or gold not in list(LETTERS[: len(options)]):
        raise ValueError(f"the gold {gold!r} of row {id_} is not a letter in a list of options")
    return PoolEntry(id_, subject, choice_item(id_, question, gold, options, subject))


def _omni_math(rows: list[Json]) -> Iterator[PoolEntry]:
    bands = ((5, "d4.5-5"), (6, "d5.25-6"), (7.5, "d6.5-7.5"))
    for index, row in enumerate(rows):
        difficulty = float(row["difficulty"])
        if difficulty >= 4.25:
            id_ = f"omni-{index}"
            band = next((name for top, name in bands if difficulty <= top), "d8+")
            question, gold = _text(row.get("problem")), _text(row.get("answer"))
            yield PoolEntry(
                id_, band, math_item(id_, question, gold) if question and gold else None
            )


def _triviaqa(rows: list[Json]) -> Iterator[PoolEntry]:
    seen = set()
    for row in rows:
        id_ = str(row["question_id"])
        if id_ in seen:
            continue
        seen.add(id_)
        question, answer = _text(row.get("question")), row.get("answer") or {}
        gold, aliases = _text(answer.get("value")), answer.get("normalized_aliases") or []
        if not isinstance(aliases, list):
            raise ValueError(f"the normalized_aliases of row {id_} are not a list")
        aliases = [alias for alias in map(_text, aliases) if alias]
        is_whole = question and (gold or aliases)
        yield PoolEntry(id_, "", short_item(id_, question, gold, aliases) if is_whole else None)


def _text(value: object) -> str:
    """The value untouched, since prompts must match to the character, or "" if it is blank."""
    return "" if value is None or not str(value).strip() else str(value)


PAPER_BENCHMARKS = {
    "mmlu_pro": Benchmark(
        Download(
            "hub",
            "TIGER-Lab/MMLU-Pro",
            "b189ec765aa7ed75c8acfea42df31fdae71f97be",
            "data/test-00000-of-00001.parquet",
        ),
        "mmlupro",
        "89730b61045905a0dcf1b38ab8a5f0928e3ffee61bc84e06a68d67b6aec8c0b1",
        _mmlu_pro,
    ),
    "omni_math": Benchmark(
        Download(
            "github",
            "KbsdJames/omni-math-rule",
            "4793415ef37d31c9cdb4e5b82dbe172f76f8cf08",
            "omni_math_rule.jsonl",
            sha256="d566d5b5a9865a04b507fdc4c0669cf0ff391748e13f190ecc925e78b584b172",
        ),
        "omnimath",
        "ec66b11d7603cda7b786cf389d2b9ab8ae230eebd51ee57f22a7703dbffd37d9",
        _omni_math,
    ),
    "supergpqa": Benchmark(
        Download(
            "hub",
            "m-a-p/SuperGPQA",
            "4430d4458112c7d4497fdcf94d7cc223313d6acf",
            "SuperGPQA-all.jsonl",
        ),
        "supergpqa",
        "ee01eb7b339b82ea5a3f2dbebda4d3d2198b71f8710cad621f1b571588c4ac7e",
        _supergpqa,
    ),
    "triviaqa": Benchmark(
        Download(
            "hub",
            "mandarjoshi/trivia_qa",
            "0f7faf33a3908546c6fd5b73a660e0f8ff173c2f",
            "rc.nocontext/validation-00000-of-00001.parquet",
        ),
        "triviaqa",
        "7f613832db55fb5b8fd07e139382df8be9709f254b1a4da0e5da22573948df0f",
        _triviaqa,
    ),
}
