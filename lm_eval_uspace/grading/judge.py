"""The `judge` grading rule: use the `careful` string rule, and ask a model where that is in doubt.

Only short answers can be in doubt: those that `careful` leaves undecided, and those in which it
finds no gold, since they may paraphrase one. `judge_all` builds a `JudgeQuery` for each such
answer, and normally replaces the string rule's verdict with the model's. A query's `golds` maps
each gold to its *overlap*, the share of its words that the answer has. The default judge has an
*overlap test*, which makes it stricter if that share is low.

A built-in task's answer is graded here only after the task's own metric has rejected it. Such an
answer is in doubt even if `careful` accepts it, since a long derivation may contain the gold by
chance.

The default model is an entailment model: it says whether the answer implies "The answer is GOLD".
It has two limits:

- It reads only English, so it is not asked about a text in a non-Latin script. Such an answer keeps
  the verdict of `careful`, or in a built-in task the verdict of the task's metric.
- It tends to accept hedges such as "Canberra or Sydney". See `_may_fool_default_judge`.
"""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from lm_eval_uspace.grading.judge_protocol import Judge, JudgeQuery
from lm_eval_uspace.grading.short_answers import COPIED_PASSAGE_REASON, ECHO_REASON, NO_GOLD_REASON
from lm_eval_uspace.grading.string_rules import careful
from lm_eval_uspace.grading.verdict import Gold, Verdict
from lm_eval_uspace.matching import alternatives, overlap, passages, phrases
from lm_eval_uspace.matching.passages import SplitQuestion
from lm_eval_uspace.matching.stance import Stance
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

DEFAULT_JUDGE = "facebook/bart-large-mnli"
JUDGE_FAILED = "judge"
"""The `Verdict.problem` of an answer on which the judge raised an error or gave no verdict."""

# An explanation in brackets after a name: " (planet)" in "Mercury (planet)".
_BRACKETED_GLOSS = re.compile(r"(?<=\S) \([^()]*\)")
# The default judge is not given a text with a larger share of non-Latin letters than this. The
# limit is above zero because an English text may quote a foreign name.
_MAX_NON_LATIN_SHARE = 0.2


def open_judge(name: str | None = None) -> Judge:
    """Return the judge that `--judge` names: a model, a server, or with None the default model.

    A server is named as "base_url=URL,model=NAME". The same name gives the same object, and a local
    model's weights load when they are first needed.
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
    is_default_judge = name in (None, DEFAULT_JUDGE)
    query_by_index = {}
    for index, (text, gold) in enumerate(answers):
        query = _query_if_in_doubt(text, gold, verdicts[index])
        if query is None:
            continue
        if is_default_judge and not _is_in_latin_script(query):
            verdicts[index] = _verdict_without_judge(verdicts[index], gold)
        else:
            query_by_index[index] = query
    if not query_by_index:
        return verdicts

    decisions = _ask(open_judge(name), list(query_by_index.values()))
    for index, (correct, reason) in zip(query_by_index, decisions, strict=True):
        careful_verdict = verdicts[index]
        _, gold = answers[index]
        if is_default_judge and correct and _may_fool_default_judge(careful_verdict, gold):
            # Ignore the judge's yes, and keep the verdict of `careful`, which is undecided.
            reason = f"{careful_verdict.reason}, which the default judge cannot settle"
            verdicts[index] = replace(careful_verdict, reason=reason)
        else:
            problem = JUDGE_FAILED if correct is None else None
            verdicts[index] = Verdict(careful_verdict.prediction, correct, problem, reason=reason)
    return verdicts


def _is_builtin_task(gold: Gold) -> bool:
    """Return whether the gold is from a built-in task."""
    # Only `Gold.from_builtin_task` sets this field to False.
    return not gold.accepts_match_without_judge


def _may_fool_default_judge(careful_verdict: Verdict, gold: Gold) -> bool:
    """Return whether the default judge often accepts such an answer, even when it is wrong.

    That judge finds "The answer is Canberra" entailed by the hedge "Canberra or Sydney", and by a
    copied passage that contains the gold. In our own tasks, such an answer is left undecided. The
    result is always False for a built-in task, where we have chosen to let the judge decide.
    """
    reason_prefixes = (
        COPIED_PASSAGE_REASON,
        Stance.HEDGES.value,  # The reason given for an answer such as "Canberra or Sydney".
        Stance.DISTANCES.value,  # The reason given for an answer such as "Some say Canberra".
    )
    return not _is_builtin_task(gold) and careful_verdict.reason.startswith(reason_prefixes)


def _is_in_latin_script(query: JudgeQuery) -> bool:
    """Return whether the question, the answer and the golds are each mostly in Latin letters."""
    for text in (query.question, query.answer, *query.golds):
        # A letter's Unicode name includes its script, as in "LATIN SMALL LETTER A".
        letter_names = [unicodedata.name(letter, "") for letter in text if letter.isalpha()]
        n_non_latin = sum("LATIN" not in letter_name for letter_name in letter_names)
        if n_non_latin > _MAX_NON_LATIN_SHARE * len(letter_names):
            return False
    return True


def _verdict_without_judge(careful_verdict: Verdict, gold: Gold) -> Verdict:
    """Return the verdict on a doubtful answer whose script the judge cannot read."""
    note = "the default judge cannot read this script"
    if _is_builtin_task(gold):  # The task's own metric has already rejected the answer.
        return replace(
            careful_verdict, correct=False, reason=f"{note}, so the task's verdict stands"
        )
    return replace(careful_verdict, reason=f"{careful_verdict.reason}, and {note}")


def _query_if_in_doubt(text: str, gold: Gold, careful_verdict: Verdict) -> JudgeQuery | None:
    """Return what to ask the judge about an answer, or None if the string rule's verdict stands."""
    # A short answer without a prediction has no word at all, so there is nothing to judge.
    if gold.kind != "short" or careful_verdict.prediction is None:
        return None
    # `question.asking_text` is the question itself. `question.passage` is any text that was pasted
    # into the question, plus `gold.background`, such as earlier turns of a conversation.
    question = passages.split_question(gold.question, gold.answers[0], gold.background)
    if careful_verdict.is_undecided or _is_builtin_task(gold):
        return _query_for_assertion(text, gold.answers, question)
    # `ECHO_REASON` means that the answer contains a gold only because it repeats the question.
    if careful_verdict.reason in (NO_GOLD_REASON, ECHO_REASON):
        return _query_for_rejected(text, gold.answers, question)
    return None


def _query_for_assertion(text: str, golds: list[str], question: SplitQuestion) -> JudgeQuery:
    """Return a query that asks whether the answer asserts a gold, without the overlap test."""
    contained_golds = phrases.golds_in(text, golds)
    main_gold = golds[0]
    gold_for_judge = contained_golds[0] if contained_golds else main_gold
    return JudgeQuery(
        question.asking_text,
        text,
        golds={gold_for_judge: 1.0},  # The 1.0 is a dummy, as the overlap test is skipped.
        skip_overlap_test=True,
        context=question.passage,
    )


def _query_for_rejected(text: str, golds: list[str], question: SplitQuestion) -> JudgeQuery | None:
    """Return a query if an answer that `careful` rejected may paraphrase a gold, or else None.

    A gold is *usable* if it has words and the question does not give it away. The query shows the
    judge up to two usable golds: the first, which is normally the main gold, and the one with the
    largest overlap with the answer.
    """
    usable_golds = []
    for gold in golds:
        # Shorten "Mercury (planet)" to "Mercury", since a right answer need not say "planet".
        bare_gold = _BRACKETED_GLOSS.sub("", gold).strip()
        if phrases.has_words(bare_gold) and not _is_given_away(bare_gold, question.asking_text):
            usable_golds.append(bare_gold)
    # An answer that adds no word to the question cannot be a paraphrase of a gold.
    if not usable_golds or not overlap.words_beyond_question(text, question.asking_text):
        return None

    overlap_by_gold = overlap.gold_word_shares(text, usable_golds, question.asking_text)
    nearest_gold = max(overlap_by_gold, key=lambda gold: overlap_by_gold[gold])
    golds_for_judge = {gold: overlap_by_gold[gold] for gold in (usable_golds[0], nearest_gold)}
    return JudgeQuery(question.asking_text, text, golds=golds_for_judge, context=question.passage)


def _is_given_away(gold: str, question: str) -> bool:
    """Return whether the question contains the gold, other than as an option ("Mars or Venus?").

    Any answer that repeats the question would seem to agree with such a gold.
    """
    is_in_question = phrases.contains_gold(question, gold)
    return is_in_question and not alternatives.is_listed_in_question(gold, question)


def _ask(judge: Judge, queries: list[JudgeQuery]) -> list[tuple[bool | None, str]]:
    """Return the judge's `(correct, reason)` for each query. `correct` is None on a failure.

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
