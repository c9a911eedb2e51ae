"""Translate the Chinese, Japanese and Korean (CJK) phrases that choose an option's letter.

`letters.py` reads English cues, such as "the answer is (B)" and "not (A)". `with_english_cues`
rewrites the CJK phrases around a letter into those cues, and leaves the rest of the text as it is.
So `letters.py` needs no rules of its own for these languages.
"""

import re

# The word for "option" in Chinese, Japanese or Korean. It may be absent.
_OPTION = r"(?:(?:选项|選項|選択肢|선택지|보기) ?)?"
# A capital that is no part of a Latin word, with any brackets, and any word for "option" or
# "number" beside it: 选项C, (B)번. The group is the capital.
_LETTER = rf"{_OPTION}(?<![A-Za-z0-9])[(「]?([A-Z])[)」]?(?![A-Za-z0-9])(?: ?(?:번|选项|選項|项))?"

# Patterns and their replacements, which are applied in order. "->" means "becomes".
_TRANSLATIONS = [
    # A 또는 B, A或B, AかB ("A or B") -> (A) or (B)
    (
        rf"{_LETTER} ?(?:또는|혹은|아니면|이?나|[와과]|或者?"
        rf"|[和与、かと]|または) ?{_LETTER}",
        r"(\1) or (\2) ",
    ),
    # A가 아니라 B, AではなくB ("not A but B") -> B
    (rf"{_LETTER} ?(?:[이가] 아니[라고]|ではなく|じゃなく)[ ,、]*(?={_LETTER})", ""),
    # 不是A,而是B ("it is not A, but B") -> 是B ("it is B")
    (rf"不是 ?{_LETTER}[ ,]*而?(?=是 ?{_LETTER})", ""),
    # 不是A, 排除A ("is not A", "rule out A") -> not (A)
    (rf"(?:不是|不选|不選|排除) ?{_LETTER}", r" not (\1), "),
    # A가 아니라, A是错的, Aではなく ("not A", "A is wrong") -> not (A)
    (
        # The first line is Korean, and the second is Chinese and then Japanese.
        rf"{_LETTER} ?(?:[이가은는]? ?(?:정?답이 )?(?:아[니닙닌]|틀[렸린립]|오답|[옳맞]지 않)"
        r"|是?(?:错|錯|不对|不正确|不是)|ではな|ではあり|じゃな|は(?:誤|間違|不正解|正しくな))",
        r" not (\1), ",
    ),
    # B가 정답, 选项B是对的, Bが正解 -> (B) is correct.
    (
        rf"{_LETTER} ?(?:[이가] ?(?:정답|답|맞|옳)|[是为]?(?:对的|對的|正确|正確)"
        r"|[がは](?:正解|正しい|答え))",
        r" (\1) is correct. ",
    ),
    # 답은, 答案是, 正解は, 故选 -> The answer is
    # The lookbehinds exclude the words for "wrong answer": 오답, 错误答案 and 不正解.
    (
        r"(?:(?<!오)답|(?<!错误)答案|答え|(?<!不)正解|解答|正确的?选项)"
        r"(?:应该?|應該?)?(?:[是为為は은:]|(?= ?\(?[A-Z]))"
        r"|(?:正确|对)的是|正しいのは|(?:옳은|맞는) 것은"
        # 选 ("choose") counts only at a clause's start, or after a word such as 故 ("so")
        # or 我 ("I").
        r"|(?:^|[故应應以此我案,。])[选選][择擇]?(?= ?\(?[A-Z])",
        " The answer is ",
    ),
    # This tidies what the step above has produced. 입니다, 이다 and です all mean "is".
    # The answer is 、选项B 입니다 -> The answer is (B)
    (rf"The answer is [ :、,]*{_LETTER}(?= ?(?:입니다|이다|です|$))", r"The answer is (\1) "),
    # A line that is only B입니다 or Bです -> (B).
    (rf"^{_LETTER} ?(?:입니다|이다|です)\W*$", r"(\1)."),
    # 选项B -> option B
    (r"(?:选项|選項|選択肢|선택지|보기) ?(?=\(?[A-Z])", " option "),
]
_COMPILED_TRANSLATIONS = [(re.compile(phrase), english) for phrase, english in _TRANSLATIONS]


def with_english_cues(text: str) -> str:
    """Rewrite each CJK phrase that chooses or rejects a letter as its English cue."""
    if text.isascii():
        return text
    for phrase, english in _COMPILED_TRANSLATIONS:
        text = phrase.sub(english, text)
    return text
