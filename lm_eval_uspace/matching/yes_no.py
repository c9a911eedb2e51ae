"""The yes or no that a chat judge's reply comes to, wherever in the reply it stands."""

import re
import unicodedata

# "No name is shared", "No. 10" and "yes or no" hold no verdict.
_YES_OR_NO = re.compile(
    r"\b(?:yes|no)(?=$|[\n.,;:!)\u2013\u2014]| [-(\u2013\u2014]"
    r"| (?:it|the|they|because|since|as)\b)(?!\. ?\d|,? (?:and|or) (?:yes|no)\b)"
)
# The candidate's answer and the reference answer may themselves be yes or no.
_CONCLUSION = re.compile(
    r"(?:(?<!candidate )(?<!candidates )(?<!reference )(?<!correct )\b(?:answer|reply|response)"
    r"|\b(?:verdict|conclusion|judge?ment|decision|result))(?: is)?[\s:=-]+$"
    r"|\b(?:so|thus|therefore|hence|overall|actually|wait|i(?: would|d)? say)[ ,:]+$"
)
_LABELLED = r"\b(?:verdict|judge?ment|decision|conclusion)\s*[:=]\s*(?:%s)(?=$|[\n.,;!]| [-(])"
_IN_OTHER_WORDS = {
    "no": re.compile(_LABELLED % "false|incorrect|wrong|(?:mis|no |not a )match|not correct"),
    "yes": re.compile(_LABELLED % "true|correct|right|(?:a )?match"),
}
_UNREAD = re.compile(r"\b(?:verdict|judge?ment|decision)\s*[:=]")
_HEDGE = re.compile(
    r"\b(?:if|whether|unless|maybe|perhaps|might|unclear|unsure|not sure|(?:cannot|cant|not) say)\b"
)
_TURN = re.compile(r"\b(?:but|however|yet|(?:al)?though|wait|actually|except|on second thought)\b")
_FAULT = re.compile(
    r"\b(?:wrong|incorrect|differs?\b|different(?! (?:word|spell|form|way|phras))"
    r"|(?:not|doesnt|dont|isnt|arent) (?:match|give|the same|correct|right|equivalent))"
)
_SAMENESS = re.compile(
    r"(?<!not )(?<!nt )\b(?:the same|equivalent|synonym|matches|(?:is|are) (?:correct|right))"
)


def final_verdict(reply: str) -> bool | None:
    """None for a reply that states none, states both and concludes neither, or takes it back."""
    text = reply.lower().rpartition("</think>")[2]
    if "<think>" in text:
        return None
    text = text.replace("\\boxed", "verdict: ")
    text = re.sub(r"\\text\w*|</?\w+>|[*_`#$\"'\u2018-\u201d{}\[\]\r]", "", text).strip()
    text = "\n".join(map(str.strip, "".join(map(_without_symbol, text)).split("\n"))).strip()
    for word, pattern in _IN_OTHER_WORDS.items():
        text = pattern.sub(f"verdict: {word}", text)
    stated = [
        (found, is_concluded)
        for found in _YES_OR_NO.finditer(text)
        if (is_concluded := bool(_CONCLUSION.search(text[: found.start()][-40:])))
        or _opens_sentence(text[: found.start()])
    ]
    if not stated:
        return None
    last, is_concluded = stated[-1]
    if not is_concluded and len({found[0] for found, _ in stated}) > 1:
        return None
    is_yes, rest = last[0] == "yes", text[last.end() :]
    lead = re.split(r"[.!?\n]", text[: last.start()])[-1]
    return None if _HEDGE.search(lead) or _takes_back(rest, is_yes=is_yes) else is_yes


def _without_symbol(sign: str) -> str:
    """A tick or a cross beside a verdict adds nothing to it."""
    return "" if unicodedata.category(sign) in ("So", "Mn") else sign


def _opens_sentence(before: str) -> bool:
    """The yes after "Do they differ?" answers another question than ours."""
    if before.rstrip().endswith("?"):
        return bool(re.search(r"candidate give the reference answer[^.?]*\?\s*$", before))
    return bool(re.search(r"(?:^|[.!\n])[\s-]*$", before))


def _takes_back(rest: str, *, is_yes: bool) -> bool:
    """A "but" is taken for a change of mind, unless what follows it bears the verdict out."""
    against = _FAULT if is_yes else _SAMENESS
    says_the_opposite = "no" in _YES_OR_NO.findall(rest) if is_yes else re.search(r"\byes\b", rest)
    if says_the_opposite or against.search(rest) or _UNREAD.search(rest):
        return True
    _, *turns = _TURN.split(rest)
    if not turns:
        return False
    if is_yes:
        return not _SAMENESS.search(turns[-1])
    return not (_FAULT.search(turns[-1]) or re.match(r" the (?:reference|correct)", turns[-1]))
