"""Translate the Chinese, Japanese and Korean (CJK) phrases that choose an option's letter.

`letters.py` reads English cues, such as "the answer is (B)" and "not (A)". `with_english_cues`
rewrites the CJK phrases around a letter into those cues, and leaves the rest of the text as it is.
So `letters.py` needs no rules of its own for these languages.

The caller passes one line at a time, and has already turned full-width letters and punctuation into
ASCII with Unicode's NFKC normalisation. In the comments, "->" means "becomes". Chinese words often
appear twice, in simplified and in traditional characters, as 选项 and 選項 do.
"""

import re

# The word for "option" in Chinese, Japanese or Korean, and any space after it.
_OPTION_WORD = r"(?:选项|選項|選択肢|선택지|보기) ?"
# An option's letter with its surroundings, as in 选项C or (B)번. Only the letter is captured.
_LETTER = (
    rf"(?:{_OPTION_WORD})?"
    r"(?<![A-Za-z0-9])[(「]?([A-Z])[)」]?(?![A-Za-z0-9])"  # A lone capital, perhaps in brackets.
    r"(?: ?(?:번|选项|選項|项))?"  # An optional word for "number" or "option".
)
# The words that join two letters. They mean "or" or "and", and 、 is the comma of a list.
_OR = (
    r"(?:또는|혹은|아니면|이?나|[와과]"  # Korean.
    r"|或者?|[和与、かと]|または)"  # Chinese and Japanese.
)
# The phrases after a letter that reject the letter. Verbs are matched only by their beginning.
_IS_WRONG = (
    r"(?:[이가은는]? ?(?:정?답이 )?"  # Korean: an optional subject particle and "the answer",
    r"(?:아[니닙닌]|틀[렸린립]|오답|[옳맞]지 않)"  # then "is not", "is wrong" or "is not right".
    r"|是?(?:错|錯|不对|不正确|不是)"  # Chinese: "is wrong", "is not right" or "is not".
    r"|ではな|ではあり|じゃな"  # Japanese: "is not".
    r"|は(?:誤|間違|不正解|正しくな))"  # Japanese: "is wrong" or "is not right".
)
# The phrases after a letter that choose the letter.
_IS_CORRECT = (
    r"(?:[이가] ?(?:정답|답|맞|옳)"  # Korean: "is the answer" or "is right".
    r"|[是为]?(?:对的|對的|正确|正確)"  # Chinese: "is right".
    r"|[がは](?:正解|正しい|答え))"  # Japanese: "is right" or "is the answer".
)
# The words for "answer" and "correct option". The lookbehinds exclude the words for "wrong answer":
# 오답, 错误答案 and 不正解.
_ANSWER = r"(?:(?<!오)답|(?<!错误)答案|答え|(?<!不)正解|解答|正确的?选项)"
# A lookahead for a capital, as in "B" or " (B".
_BEFORE_CAPITAL = r"(?= ?\(?[A-Z])"
# What may come directly before the Chinese verb "choose" when it states the answer.
_BEFORE_CHOOSE = (
    r"(?:^|[,。]"  # The start of a clause.
    r"|[故以此]"  # "So": 故, or the end of 所以 or 因此.
    r"|[应應]"  # "Should".
    r"|我"  # "I".
    r"|案)"  # "Answer": the end of 答案.
)
# The phrases that introduce the chosen letter.
_THE_ANSWER_IS = (
    # "Answer" and an optional "should", followed by "is", a colon or the letter itself.
    rf"{_ANSWER}(?:应该?|應該?)?(?:[是为為は은:]|{_BEFORE_CAPITAL})"
    # "The correct one is" in Chinese, Japanese and Korean.
    r"|(?:正确|对)的是|正しいのは|(?:옳은|맞는) 것은"
    # 选 or 选择 ("choose") before a capital, as in 故选B ("so choose B").
    rf"|{_BEFORE_CHOOSE}[选選][择擇]?{_BEFORE_CAPITAL}"
)
# The Korean and Japanese words for "is", which end a sentence.
_FINAL_IS = "입니다|이다|です"

# Patterns and their replacements, which are applied in order.
_TRANSLATIONS = [
    # A 또는 B, A或B, AかB ("A or B") -> (A) or (B)
    (rf"{_LETTER} ?{_OR} ?{_LETTER}", r"(\1) or (\2) "),
    # A가 아니라 B, AではなくB ("not A but B") -> B
    (rf"{_LETTER} ?(?:[이가] 아니[라고]|ではなく|じゃなく)[ ,、]*(?={_LETTER})", ""),
    # 不是A,而是B ("it is not A, but B") -> 是B ("it is B")
    (rf"不是 ?{_LETTER}[ ,]*而?(?=是 ?{_LETTER})", ""),
    # 不是A, 不选A, 排除A ("is not A", "do not choose A", "rule out A") -> not (A)
    (rf"(?:不是|不选|不選|排除) ?{_LETTER}", r" not (\1), "),
    # A是错的 ("A is wrong"), or A가 아니라 and Aではなく ("not A") with no B after them -> not (A)
    (rf"{_LETTER} ?{_IS_WRONG}", r" not (\1), "),
    # B가 정답, 选项B是对的, Bが正解 -> (B) is correct.
    (rf"{_LETTER} ?{_IS_CORRECT}", r" (\1) is correct. "),
    # 답은, 答案是, 正解は, 故选 -> The answer is
    (_THE_ANSWER_IS, " The answer is "),
    # Put the stated letter in brackets if `_FINAL_IS` or the line's end follows it. Otherwise
    # `letters.py` would read "B 입니다" as a two-word term, like "B cells".
    # The answer is 、选项B 입니다 -> The answer is (B) 입니다
    (rf"The answer is [ :、,]*{_LETTER}(?= ?(?:{_FINAL_IS}|$))", r"The answer is (\1) "),
    # A line that is only B입니다 or Bです ("it is B") -> (B).
    (rf"^{_LETTER} ?(?:{_FINAL_IS})\W*$", r"(\1)."),
    # 选项B -> option B
    (rf"{_OPTION_WORD}(?=\(?[A-Z])", " option "),
]
_COMPILED_TRANSLATIONS = [(re.compile(phrase), english) for phrase, english in _TRANSLATIONS]


def with_english_cues(text: str) -> str:
    """Rewrite each CJK phrase that chooses or rejects a letter as its English cue."""
    if text.isascii():
        return text
    for phrase, english in _COMPILED_TRANSLATIONS:
        text = phrase.sub(english, text)
    return text
