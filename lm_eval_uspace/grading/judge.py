"""The `judge` grading rule: use the `careful` string rule, and ask a model where that is in doubt.

Only short answers can be in doubt. One that `careful` rejects may be a paraphrase of the gold. One
that it accepts may deny the gold, or only list it among others. `judge_all` builds a `JudgeQuery`
for each such answer, and replaces the string rule's verdict with the model's.
"""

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
JUDGE_FAILED = "judge"
"""The `Verdict.problem` of an answer on which the judge failed."""

# A word that may deny a gold, as in "It wasn't Paris" or "Lyon rather than Paris". The "No." of
# "No. 10" is not one.
_DENIAL = re.compile(
    r"\b(?:not|never|no(?!\.? ?\d)|neither|nor|cannot|rather than|instead of|unlike|wrong(?:ly)?"
    r"|incorrect(?:ly)?|mistaken(?:ly)?|false(?:ly)?|myth|misconception)\b|n['\u2019]t\b",
    re.IGNORECASE,
)
# A line break, or the space after a sentence. The space in "No. 10" is not one.
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])(?!(?<=[Nn]o\.) \d)\s|\n")
# An explanation in brackets after a name: " (planet)" in "Mercury (planet)".
_BRACKETED_GLOSS = re.compile(r"(?<=\S) \([^()]*\)")
# An answer of this many words or fewer is too short to go through the question's options.
_MOST_WORDS_IN_BARE_CHOICE = 3


def open_judge(name: str | None = None) -> Judge:
    """Return the judge that `--judge` names: a model, a server, or with None the default model.

    The same name gives the same object, whose weights load when they are first needed.
    """
    # The judges are imported here, so that torch loads only when a local model is used.
    if name and "base_url=" in name:
        from lm_eval_uspace.grading import server_judge

        return server_judge.open_judge(name)
    from lm_eval_uspace.grading import model_judges

    return model_judges.open_judge(name or DEFAULT_JUDGE)


def judge_one(text: str, gold: Gold, name: str | None = None) -> Verdict:
    """Grade one answer under the `judge` rule. `name` is as for `open_judge`."""
    return judge_all([(text, gold)], name)[0]


def judge_all(answers: Sequence[tuple[str, Gold]], name: str | None = None) -> list[Verdict]:
    """Grade `(answer, gold)` pairs under the `judge` rule. `name` is as for `open_judge`."""
    verdicts = [careful(text, gold) for text, gold in answers]
    query_by_index = {}
    for index, (text, gold) in enumerate(answers):
        query = _query_if_in_doubt(text, gold, verdicts[index])
        if query is not None:
            query_by_index[index] = query
    if not query_by_index:
        return verdicts

    decisions = _ask(open_judge(name), list(query_by_index.values()))
    for index, (correct, reason) in zip(query_by_index, decisions, strict=True):
        verdict = Verdict(verdicts[index].prediction, correct, reason=reason)
        if correct is None:
            verdict = replace(verdict, problem=JUDGE_FAILED, unscored=UNGRADED)
        verdicts[index] = verdict
    return verdicts


def _query_if_in_doubt(text: str, gold: Gold, careful_verdict: Verdict) -> JudgeQuery | None:
    """Return what to ask the judge about an answer, or None if the string rule's verdict stands."""
    if gold.kind != "short" or careful_verdict.correct is None:
        return None
    if not gold.match_suffices:
        # The judge reads every answer. It is shown the gold that the answer contains, if any.
        shown_gold = phrases.careful_match(text, gold.answers) or gold.answers[0]
        return JudgeQuery(gold.question, text, golds={shown_gold: 1.0}, matched=True)
    if careful_verdict.correct:
        matched_gold = phrases.careful_match(text, gold.answers, gold.question)
        if matched_gold:
            return _query_for_accepted(text, matched_gold, gold.question)
    return _query_for_rejected(text, gold)


def _query_for_accepted(text: str, matched_gold: str, question: str) -> JudgeQuery | None:
    """Return a query if an answer that contains a gold may deny it, or may only list it."""
    sentence = _first_sentence_with(matched_gold, text)
    # A gold such as "Never Say Never" has denying words of its own, which do not count.
    may_deny = len(_DENIAL.findall(sentence)) > len(_DENIAL.findall(matched_gold))
    is_bare_choice = len(text.split()) <= _MOST_WORDS_IN_BARE_CHOICE
    may_only_list = phrases.is_offered(matched_gold, question) and not is_bare_choice
    if may_deny or may_only_list:
        return JudgeQuery(question, text, golds={matched_gold: 1.0}, matched=True)
    return None


def _first_sentence_with(gold: str, text: str) -> str:
    """Return the first sentence that contains the gold, or the whole text if none does."""
    for sentence in _SENTENCE_BREAK.split(text):
        if phrases.careful_match(sentence, [gold]):
            return sentence
    return text


def _query_for_rejected(text: str, gold: Gold) -> JudgeQuery | None:
    """Return a query if an answer that contains no gold may be a paraphrase of one.

    The query shows the judge the first usable gold, and the one nearest to the answer.
    """
    usable_golds = []
    for alias in gold.answers:
        # No answer would entail all of "Mercury (planet)", so the gloss is dropped.
        bare_alias = _BRACKETED_GLOSS.sub("", alias).strip()
        if phrases.has_words(bare_alias) and not _is_given_away(bare_alias, gold.question):
            usable_golds.append(bare_alias)
    if not usable_golds or not overlap.new_words(text, gold.question):
        return None

    share_by_gold = overlap.shares(text, usable_golds, gold.question)
    nearest_gold = max(share_by_gold, key=lambda alias: share_by_gold[alias])
    shown_golds = {alias: share_by_gold[alias] for alias in (usable_golds[0], nearest_gold)}
    return JudgeQuery(gold.question, text, golds=shown_golds)


def _is_given_away(alias: str, question: str) -> bool:
    """Return whether the question contains the alias, other than as an option to choose from.

    With such an alias, any answer that repeats the question would seem to agree.
    """
    if phrases.is_offered(alias, question):
        return False
    return bool(phrases.careful_match(question, [alias]))


def _ask(judge: Judge, queries: list[JudgeQuery]) -> list[tuple[bool | None, str]]:
    """Return the judge's `(correct, reason)` for each query.

    If a batch fails, its queries are asked one by one, so that a failure costs only the answer
    that caused it. A `UspaceError`, as for a model that cannot load, is passed on.
    """
    try:
        return judge(queries)
    except UspaceError:
        raise
    except Exception as error:
        if len(queries) > 1:
            return [_ask(judge, [query])[0] for query in queries]
        logger.warning("The judge failed on an answer, which gets no verdict: %s", error)
        return [(None, f"the judge failed: {error}")]
