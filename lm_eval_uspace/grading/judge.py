"""The `judge` rule: `careful` where that is sure, and a model where it is in doubt."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from lm_eval_uspace.grading.judge_protocol import Judge, JudgeQuery
from lm_eval_uspace.grading.string_rules import careful
from lm_eval_uspace.grading.verdict import UNGRADED, Gold, Verdict
from lm_eval_uspace.matching import overlap, phrases
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

DEFAULT_JUDGE = "facebook/bart-large-mnli"
FAILED = "judge"
"""The `problem` of an answer on which the judge failed."""
_DENIAL = re.compile(
    r"\b(?:not|never|no(?!\.? ?\d)|neither|nor|cannot|rather than|instead of|unlike|wrong(?:ly)?"
    r"|incorrect(?:ly)?|mistaken(?:ly)?|false(?:ly)?|myth|misconception)\b|n['\u2019]t\b",
    re.IGNORECASE,
)


def open_judge(name: str | None = None) -> Judge:
    """The same name gives the same object, whose weights load when they are first needed."""
    # Imported here, since a server needs no torch.
    if name and "base_url=" in name:
        from lm_eval_uspace.grading import server_judge

        return server_judge.open_judge(name)
    from lm_eval_uspace.grading import model_judges

    return model_judges.open_judge(name or DEFAULT_JUDGE)


def judge_one(text: str, gold: Gold, name: str | None = None) -> Verdict:
    return judge_all([(text, gold)], name)[0]


def judge_all(answers: Sequence[tuple[str, Gold]], name: str | None = None) -> list[Verdict]:
    verdicts = [careful(text, gold) for text, gold in answers]
    doubts = {
        number: doubt
        for number, (text, gold) in enumerate(answers)
        if (doubt := doubt_about(text, gold, verdicts[number]))
    }
    said = _ask(open_judge(name), [*doubts.values()]) if doubts else []
    for number, (correct, reason) in zip(doubts, said, strict=True):
        problem = FAILED if correct is None else None
        verdict = Verdict(verdicts[number].prediction, correct, problem, reason)
        verdicts[number] = replace(verdict, unscored=UNGRADED) if problem else verdict
    return verdicts


def doubt_about(text: str, gold: Gold, verdict: Verdict) -> JudgeQuery | None:
    """A rejected answer may be a paraphrase. An accepted one may deny its gold, or only list it."""
    if gold.kind != "short" or verdict.correct is None:
        return None
    if not gold.match_suffices:
        named = phrases.careful_match(text, gold.answers) or gold.answers[0]
        return JudgeQuery(gold.question, text, {named: 1.0}, True)
    if verdict.correct and (match := phrases.careful_match(text, gold.answers, gold.question)):
        sentences = re.split(r"(?<=[.!?])(?!(?<=[Nn]o\.) \d)\s|\n", text)
        naming = [one for one in sentences if phrases.careful_match(one, [match])] or [text]
        is_denied = len(_DENIAL.findall(naming[0])) > len(_DENIAL.findall(match))
        is_listed = phrases.is_offered(match, gold.question) and len(text.split()) > 3
        return (
            JudgeQuery(gold.question, text, {match: 1.0}, True) if is_denied or is_listed else None
        )
    # With an alias from the question, any answer that repeats the question would seem to agree.
    usable = [
        one
        for one in map(_without_gloss, gold.answers)
        if phrases.has_words(one)
        and (
            phrases.is_offered(one, gold.question)
            or not phrases.careful_match(gold.question, [one])
        )
    ]
    if not usable or not overlap.own_words(text, gold.question):
        return None
    shares = overlap.shares(text, usable, gold.question)
    nearest = max(shares, key=shares.__getitem__)
    return JudgeQuery(gold.question, text, {one: shares[one] for one in (usable[0], nearest)})


def _without_gloss(gold: str) -> str:
    """No answer entails all of "Mercury (planet)"."""
    return re.sub(r"(?<=\S) \([^()]*\)", "", gold).strip()


def _ask(judge: Judge, doubts: list[JudgeQuery]) -> list[tuple[bool | None, str]]:
    """A failure costs only the answer that caused it. A model that cannot load is an error."""
    try:
        return judge(doubts)
    except UspaceError:
        raise
    except Exception as error:
        if doubts[1:]:
            return [_ask(judge, [doubt])[0] for doubt in doubts]
        logger.warning("The judge failed on an answer, which gets no verdict: %s", error)
        return [(None, f"the judge failed: {error}")]
