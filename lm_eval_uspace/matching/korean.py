"""Recognise a Korean noun when an ending is attached to it.

An *ending* can consist of a suffix such as the plural, particles (which work like English
prepositions), the copula (the verb "to be"), or a verb such as "do".

Korean attaches an ending to its noun without a space: 서울입니다 is 서울 (Seoul) and 입니다 (is).
When we search an answer for a gold, the gold's last word may therefore have an ending attached, but
nothing else. So 인도 (India) is found in 인도에서는 (in India), but not in 인도네시아 (Indonesia).

The patterns below are lists of common endings. Square brackets list alternatives of one syllable.
"""

import re

SYLLABLE_RANGE = "가-힣"
"""The range of all syllables of Hangul, the Korean script, for use within a pattern's []."""

# Suffixes that come before any particle, such as the plural, a title, "and so on" or "about".
_SUFFIX = "(?:들|님|씨|등|쯤|경|째|뿐|가량|정도|이상|이하|동안|때문|때)"
# Particles such as "from" or "only", which further particles may follow.
_INNER_PARTICLE = (
    "(?:[에와과만께]"  # at, and (two forms), only, to
    "|에서|에게서?|한테서?|께서"  # in, to or from a person (two forms), honorific subject
    "|으?로[서써]?"  # toward, as, by means of
    "|부터|까지|보다|처럼|같이|만큼|마다"  # from, until, than, like (two forms), as much as, every
    "|마저|조차|밖에|대로|하고)"  # even (two forms), nothing but, according to, with
)
# Particles that always come last.
_LAST_PARTICLE = (
    "(?:[이가은는을를의도]"  # subject, topic and object (two forms each), of, also
    "|이?(?:나|랑|든지?|야말로|라도))"  # or, with, either, precisely, even
)
# The forms of "to be". After a vowel, their first syllable 이 may be left out.
_COPULA = (
    "(?:입니[다까]\\w*|이에요|예요|에요"  # The formal and the polite "is".
    "|[인일임]"  # "that is", "that will be", "being"
    "|인[데지가]요?|일[까지]요?|일것\\w*"  # "is, but", "whether it is", "would be"
    # The plain "is", and forms that lead into another clause, such as 이지만 ("is, but").
    "|이?(?:다|다가|며|고|자|지|지만|죠|야|니|니까|므로|면|기도|기에|거나|던|란|랍니다)"
    "|이?(?:고|지|네|군|구|거든|래)?요"  # Conversational forms with the polite 요.
    "|이?라(?:고|고도|고는|고요|는|면|며|서)?"  # Mostly quoting forms, such as 이라는 ("called").
    "|(?:이었|였|이겠|이십|이셨|이시)\\w+"  # Any form with a past, future or honorific stem.
    "|이어서|여서)"  # "because it is"
)
# The forms of verbs such as 하다 (do) and 되다 (become), which turn a noun into a verb.
# For example, 발견 (discovery) becomes 발견했습니다 (discovered).
_VERB = (
    "(?:[한할함해된될됨돼]"  # The forms of one syllable.
    "|(?:합|됩)니다|[한된]다\\w*"  # The formal and the plain present tense.
    "|(?:했|됐|하였|되었|시켰|당했|받았)\\w+"  # Any form with a past stem.
    # A stem, an inflection such as 고 ("and"), and an optional particle.
    "|(?:하|되|시키|당하)(?:다|고|는|며|여|어|게|기|지|자|던|면서?)(?:[가도로를에서])?)"
)
# An optional suffix, and then either a verb, or up to two inner particles with an optional last
# particle or copula.
_ENDING = re.compile(
    f"{_SUFFIX}?(?:{_INNER_PARTICLE}{{0,2}}(?:{_LAST_PARTICLE}|{_COPULA})?|{_VERB})"
)

# Several particles have one form after a consonant and another after a vowel. For example, "and" is
# 과 after a consonant. 사 ends in a vowel, so 사과 (apple) cannot be the noun 사 followed by "and".
# The two patterns below are matched against the start of an ending.
#
# 이 alone is the subject particle, which must follow a consonant. A longer ending that starts with
# 이 may be the copula, which can follow any noun.
_ONLY_AFTER_CONSONANT = re.compile("[은을과으]|이$")
# These syllables start a particle's form after a vowel, or a copula whose 이 is left out or merged
# into the next syllable. The particle 가 is such a form, but the suffix 가량 ("about") is not.
_ONLY_AFTER_VOWEL = re.compile("[는를와랑나야며고자지죠니면던란라다요예였여]|가(?!량)")
# Unicode lists the syllables, starting with 가, in runs of 28 that differ only in their final
# consonant. The first syllable of each run has no final consonant, and so ends in a vowel.
_SYLLABLES_PER_RUN = 28
_SYLLABLE = re.compile(f"[{SYLLABLE_RANGE}]")


def is_syllable(character: str) -> bool:
    """Return whether a character is a Hangul syllable."""
    return bool(_SYLLABLE.fullmatch(character))


def is_ending(text: str) -> bool:
    """Return whether a whole text could be a noun's ending. The empty text counts as one."""
    return bool(_ENDING.fullmatch(text))


def is_form_of(word: str, noun: str) -> bool:
    """Return whether `word` is `noun`, with or without an ending. `noun` must end in Hangul."""
    if not word.startswith(noun):
        return False
    ending = word.removeprefix(noun)
    noun_ends_in_vowel = (ord(noun[-1]) - ord("가")) % _SYLLABLES_PER_RUN == 0
    forbidden_start = _ONLY_AFTER_CONSONANT if noun_ends_in_vowel else _ONLY_AFTER_VOWEL
    return is_ending(ending) and not forbidden_start.match(ending)
