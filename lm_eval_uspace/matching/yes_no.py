"""Read a yes or a no from the response of a chat model that acts as the judge.

The model is asked "Does the candidate give the reference answer?", where the *candidate* is the
answer to grade and the *reference* is the gold. It is told to say yes or no, but may still explain
first, hedge, or change its mind. `final_verdict` returns None for any response that is not clear,
since a missing verdict does less harm than a wrong one.

The response is put in lower case, and `_MARKUP` removes its apostrophes. So the other patterns see
"doesn't" as "doesnt".
"""

import re
import unicodedata
from typing import NamedTuple

# Markup to remove: LaTeX's \text, XML tags, Markdown's marks, straight and curly (\u2018-\u201d)
# quotation marks, braces, square brackets and carriage returns.
_MARKUP = re.compile(r"\\text\w*|</?\w+>|[*_`#$\"'\u2018-\u201d{}\[\]\r]")
# The Unicode categories of symbols such as a tick or a cross, and of the marks that modify them.
_SYMBOL_CATEGORIES = ("So", "Mn")

# A yes or no that stands by itself. The "no" of "no name is shared" does not.
_YES_OR_NO = re.compile(
    r"\b(?:yes|no)"
    # It is followed by the end of the text, by punctuation (\u2013 and \u2014 are dashes),
    r"(?=$|[\n.,;:!)\u2013\u2014]| [-(\u2013\u2014]"
    # or by a new clause, as in "yes it does".
    r"| (?:it|the|they|because|since|as)\b)"
    # "No. 10" and "yes, or no" are not verdicts.
    r"(?!\. ?\d|,? (?:and|or) (?:yes|no)\b)"
)
# Matches the text before a yes or no if that text ends in words that introduce a conclusion.
_BEFORE_CONCLUSION = re.compile(
    # "my answer is " or "reply: ". The lookbehinds exclude "candidate's answer: yes", "correct
    # answer: no" and the like, which only quote one of the two answers that are being compared.
    r"(?:(?<!candidate )(?<!candidates )(?<!reference )(?<!correct )\b(?:answer|reply|response)"
    # "verdict: " or "the result is ".
    r"|\b(?:verdict|conclusion|judge?ment|decision|result))(?: is)?[\s:=-]+$"
    # "so, ", "i would say " or "id say " (from "I'd say").
    r"|\b(?:so|thus|therefore|hence|overall|actually|wait|i(?: would|d)? say)[ ,:]+$"
)
# How many characters before a yes or no are searched for `_BEFORE_CONCLUSION`. The number only has
# to exceed the length of the phrases above.
_CONCLUSION_REACH = 40

# The next patterns find a verdict without "yes" or "no", as in "verdict: incorrect".
_HEADING = r"\b(?:verdict|judge?ment|decision|conclusion)\s*[:=]\s*"
# The verdict must end its clause, so "verdict: correct spelling aside" is not read as a yes.
_END_OF_VERDICT = r"(?=$|[\n.,;!]| [-(])"
_NO_IN_OTHER_WORDS = re.compile(
    rf"{_HEADING}(?:false|incorrect|wrong|(?:mis|no |not a )match|not correct){_END_OF_VERDICT}"
)
_YES_IN_OTHER_WORDS = re.compile(rf"{_HEADING}(?:true|correct|right|(?:a )?match){_END_OF_VERDICT}")
# A heading such as "verdict:", whatever follows it. One of these after the last yes or no makes the
# response unclear. Unlike `_HEADING`, this omits "conclusion", so "yes. conclusion: both name
# paris" is still a yes.
_ANY_VERDICT_HEADING = re.compile(r"\b(?:verdict|judge?ment|decision)\s*[:=]")

# Matches the text before a yes or no if that text ends with the model repeating our question.
_OUR_QUESTION = re.compile(r"candidate give the reference answer[^.?]*\?\s*$")
# Matches a text after which a new sentence or list entry starts: "", "they match. " or "\n- ".
_SENTENCE_START = re.compile(r"(?:^|[.!\n])[\s-]*$")
_HEDGE = re.compile(
    r"\b(?:if|whether|unless|maybe|perhaps|might|unclear|unsure|not sure|(?:cannot|cant|not) say)\b"
)
_CONTRAST = re.compile(
    r"\b(?:but|however|yet|(?:al)?though|wait|actually|except|on second thought)\b"
)
# A claim that the candidate is wrong. "Different wording" is not one.
_SAYS_WRONG = re.compile(
    r"\b(?:wrong|incorrect|differs?\b|different(?! (?:word|spell|form|way|phras))"
    r"|(?:not|doesnt|dont|isnt|arent) (?:match|give|the same|correct|right|equivalent))"
)
# A claim that the candidate is right. "Not the same" is not one.
_SAYS_RIGHT = re.compile(
    r"(?<!not )(?<!isnt )(?<!arent )(?<!wasnt )(?<!werent )"
    r"\b(?:the same|equivalent|synonym|matches|(?:is|are) (?:correct|right))"
)


class _Statement(NamedTuple):
    """A yes or no that opens a sentence or is introduced as a conclusion."""

    is_yes: bool
    is_conclusion: bool
    """Whether words such as "so" or "verdict:" introduce it."""
    start: int
    end: int


def final_verdict(response: str) -> bool | None:
    """Return True if a judge's response comes to yes, False for no, and None if it is unclear.

    A response is unclear if it says neither, says both with no final conclusion, hedges, takes
    its verdict back, or has not finished thinking.
    """
    # If the response has no "</think>", this gives the whole response.
    _, _, after_thinking = response.lower().rpartition("</think>")
    if "<think>" in after_thinking:  # The thinking was opened, but never closed.
        return None
    text = _normalise(after_thinking)
    statements = _find_statements(text)
    if not statements:
        return None

    last = statements[-1]
    says_both = any(statement.is_yes != last.is_yes for statement in statements)
    if says_both and not last.is_conclusion:
        return None
    # Look for a hedge earlier in the same sentence, as in "if so, yes".
    sentence_before_verdict = re.split(r"[.!?\n]", text[: last.start])[-1]
    if _HEDGE.search(sentence_before_verdict):
        return None
    text_after = text[last.end :]
    is_taken_back = _takes_back_yes(text_after) if last.is_yes else _takes_back_no(text_after)
    return None if is_taken_back else last.is_yes


def _normalise(text: str) -> str:
    """Remove markup and symbols, and turn "decision: correct" and the like into "verdict: yes"."""
    # LaTeX's \boxed{yes} marks a final answer, so it is read as "verdict: yes".
    text = text.replace("\\boxed", "verdict: ")
    text = _MARKUP.sub("", text)
    text = "".join(
        character for character in text if unicodedata.category(character) not in _SYMBOL_CATEGORIES
    )
    text = "\n".join(line.strip() for line in text.split("\n")).strip()
    text = _NO_IN_OTHER_WORDS.sub("verdict: no", text)
    return _YES_IN_OTHER_WORDS.sub("verdict: yes", text)


def _find_statements(text: str) -> list[_Statement]:
    statements = []
    for match in _YES_OR_NO.finditer(text):
        text_before = text[: match.start()]
        is_conclusion = bool(_BEFORE_CONCLUSION.search(text_before[-_CONCLUSION_REACH:]))
        if is_conclusion or _opens_sentence(text_before):
            is_yes = match[0] == "yes"
            statements.append(_Statement(is_yes, is_conclusion, match.start(), match.end()))
    return statements


def _opens_sentence(text_before: str) -> bool:
    """Return whether a yes or no opens a sentence, given the text before it.

    After a question, the result is True only if that question is ours.
    """
    if text_before.rstrip().endswith("?"):
        # The yes after "Do they differ?" would mean the opposite of a yes to our question.
        return bool(_OUR_QUESTION.search(text_before))
    return bool(_SENTENCE_START.search(text_before))


def _takes_back_yes(text_after: str) -> bool:
    """Return whether the text after a yes contradicts it, or casts doubt on it with a "but"."""
    # Only a "no" that stands by itself is a contradiction, unlike the "no" of "no difference".
    if "no" in _YES_OR_NO.findall(text_after) or _SAYS_WRONG.search(text_after):
        return True
    if _ANY_VERDICT_HEADING.search(text_after):  # Another verdict follows, but is not a yes or no.
        return True
    after_contrast = _after_last_contrast(text_after)
    if after_contrast is None:
        return False
    # "Yes, the wording varies, but the meaning is the same" supports the yes.
    return not _SAYS_RIGHT.search(after_contrast)


def _takes_back_no(text_after: str) -> bool:
    """Return whether the text after a no contradicts it, or casts doubt on it with a "but"."""
    # Any "yes" is a contradiction. Unlike "no", it does not occur in phrases like "no difference".
    if re.search(r"\byes\b", text_after) or _SAYS_RIGHT.search(text_after):
        return True
    if _ANY_VERDICT_HEADING.search(text_after):  # Another verdict follows, but is not a yes or no.
        return True
    after_contrast = _after_last_contrast(text_after)
    if after_contrast is None:
        return False
    # "No, it says Lyon, but the reference is Paris" supports the no.
    cites_reference = after_contrast.startswith((" the reference", " the correct"))
    return not (cites_reference or _SAYS_WRONG.search(after_contrast))


def _after_last_contrast(text: str) -> str | None:
    """Return what follows the last "but", "however" or the like, or None if there is none."""
    parts = _CONTRAST.split(text)
    return parts[-1] if len(parts) > 1 else None
