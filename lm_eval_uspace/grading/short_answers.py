"""The `careful` rule for short answers, which says right, wrong, or that it cannot tell.

The answer to a yes-or-no question is graded by whether it says yes or no. Any other answer is right
if it contains a gold and asserts it, and wrong if it contains no gold or denies it. An answer that
only repeats a gold from the question is normally wrong too.

If an answer contains a gold but does not clearly assert or deny it, the verdict is *undecided*.
Guessing would misgrade long answers more often, because they mention more things. That would create
a false link between length and correctness, and this link is what the project measures.

A *stance* is how an answer mentions a gold: it may assert it, deny it, hedge and so on. A
`SplitQuestion` holds a question in two parts: `asking_text`, which is the question itself, and
`passage`, which is empty if the question has none.
"""

from lm_eval_uspace.grading.verdict import Gold, Verdict
from lm_eval_uspace.matching import alternatives, passages, phrases, polar, stance
from lm_eval_uspace.matching.passages import SplitQuestion
from lm_eval_uspace.matching.stance import Stance

NO_GOLD_REASON = "contains no gold"
"""The reason given for a short answer in which no gold was found."""
ECHO_REASON = "only repeats an alias from the question"
"""The reason given for a short answer that contains a gold only because the question does.

Despite its wording, this reason is given for the main gold as well as for an alias.
"""
COPIED_PASSAGE_REASON = "copies most of the passage"
"""The reason given for a short answer that contains a gold only because the passage does."""

_CORRECT_BY_STANCE = {Stance.ASSERTS: True, Stance.DENIES: False}
"""The stances that make an answer right or wrong. Any other stance leaves it undecided."""

_Decision = tuple[bool | None, str]
"""Whether an answer is right, or None if that is undecided, and the reason."""


def grade_short_answer(text: str, gold: Gold) -> Verdict:
    """Return the `careful` rule's verdict on a short answer."""
    if not phrases.has_words(text):
        # Without a prediction, the answer gets the status `no_answer`, and is not undecided.
        return Verdict(prediction=None, correct=None, reason="has no word")
    # A `Gold` holds the item's golds as strings, together with its question and passage.
    main_gold = gold.answers[0]
    question = passages.split_question(gold.question, main_gold, gold.context)
    # True if the right answer is yes, False if it is no, and None for any other question.
    expects_yes = polar.expects_yes_or_no(main_gold, question.asking_text)
    if expects_yes is None:
        correct, reason = _decide_phrase(text, gold.answers, question)
    else:
        correct, reason = _decide_yes_or_no(text, expects_yes=expects_yes)
    return Verdict(prediction=text.strip(), correct=correct, reason=reason)


def _decide_yes_or_no(text: str, *, expects_yes: bool) -> _Decision:
    stated = polar.stated_yes_or_no(text)  # A set, with True for "yes" and False for "no".
    if len(stated) != 1:
        return None, "says both yes and no" if stated else "says neither yes nor no"
    says_yes = stated.pop()
    return says_yes == expects_yes, "says yes" if says_yes else "says no"


def _decide_phrase(text: str, golds: list[str], question: SplitQuestion) -> _Decision:
    """Decide an answer by the golds that it contains."""
    contained = phrases.golds_in(text, golds)
    if not contained:
        return False, NO_GOLD_REASON

    has_main_gold = golds[0] in contained
    contained = [
        gold for gold in contained if not _is_echo(text, gold, golds, question.asking_text)
    ]
    if not contained:
        # An answer that only repeats the question is normally wrong. But a long question may hold
        # a passage that we did not detect, and a right answer may quote the main gold from there.
        if has_main_gold and passages.is_as_long_as_passage(question.asking_text):
            return None, "repeats the gold from a question that may hold its passage"
        return False, ECHO_REASON

    # If the answer copies most of the passage, only the text outside the copy is graded. The copy
    # would contain the gold whether or not the model knew the answer.
    text = passages.without_copied_passage(text, question.passage)
    contained = phrases.golds_in(text, contained)
    if not contained:
        return None, COPIED_PASSAGE_REASON

    answer_stance = _stance(text, contained, question)
    # `COMPARES` means that the gold follows "than", as in "Venus is larger than Mars".
    asserts_or_compares = answer_stance in (Stance.ASSERTS, Stance.COMPARES)
    question_names_gold = bool(phrases.golds_in(question.asking_text, contained))
    if question_names_gold and asserts_or_compares:
        # In the question "Mars or Venus?" with the gold "Mars", we call "Venus" a *rival*. An
        # answer that names both may have chosen either.
        rivals = alternatives.rival_names(golds, question.asking_text)
        named_rivals = phrases.golds_in(text, rivals)  # `golds_in` can search for any phrases.
        if named_rivals:
            return _decide_against_rivals(text, contained, named_rivals, question)
    # A stance's value is a verb, which gives a reason such as 'denies "Canberra"'.
    return _CORRECT_BY_STANCE.get(answer_stance), f"{answer_stance.value} {_quoted(contained[0])}"


def _is_echo(text: str, gold: str, golds: list[str], asking_text: str) -> bool:
    """Return whether an answer contains a gold only because it repeats the question.

    A gold that the question offers, as in "Mars or Venus?", is exempt: a right answer must name it.
    """
    is_copied = phrases.is_echo(text, gold, asking_text, is_main_gold=gold == golds[0])
    return is_copied and not alternatives.is_listed_in_question(gold, asking_text)


def _stance(text: str, contained: list[str], question: SplitQuestion) -> Stance:
    """Return an answer's stance on the golds that it contains.

    An answer that restates the passage can look like a hedge or a denial. For example, the gold is
    "cats", and both the passage and the answer say "no cats are allowed". So the result is
    `ASSERTS` if a sentence of the passage takes the same stance on the golds as the answer does.
    """
    answer_stance = stance.stance_on(contained, text, question.asking_text)
    if answer_stance is Stance.ASSERTS:
        return answer_stance
    for sentence in passages.split_sentences(question.passage):
        if not phrases.golds_in(sentence, contained):
            continue
        if stance.stance_on(contained, sentence, question.asking_text) is answer_stance:
            return Stance.ASSERTS
    return answer_stance


def _decide_against_rivals(
    text: str, contained: list[str], rival_names: list[str], question: SplitQuestion
) -> _Decision:
    """Decide an answer to "A or B?" that names both the gold and a rival."""
    quoted_gold = _quoted(contained[0])
    denies_all_rivals = all(stance.stance_on([name], text) is Stance.DENIES for name in rival_names)
    if denies_all_rivals:  # As in "Mars, not Venus".
        return True, f"contains {quoted_gold}, and denies the alternative"

    undecided = (None, f"names both {quoted_gold} and {_quoted(rival_names[0])}")
    # "Mars is larger than Venus" chooses Mars, but a "not" anywhere in the text could reverse that.
    may_reverse_comparison = stance.has_denial(text)
    if may_reverse_comparison:
        return undecided
    gold_wins = alternatives.wins_comparison(text, contained, rival_names, question.asking_text)
    if gold_wins is None:  # The answer does not rank the two by the question's word, like "larger".
        return undecided
    return gold_wins, f"ranks {quoted_gold} {'first' if gold_wins else 'second'}"


def _quoted(phrase: str) -> str:
    """Return a phrase in quotation marks for a verdict's reason, cut to 80 characters."""
    return f'"{phrase[:80]}"'
