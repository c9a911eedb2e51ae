"""Checks that a completion's text, its listed tokens and its token counts agree.

A server describes its answer three times: as text, as the *listed* tokens that carry the
log-probabilities, and as the number *counted* in `usage`. Some servers leave tokens out of the list
or the count, which would silently make a score or a length wrong. `check_token_count` detects that.

A server's *window* is its context length in tokens. `why_context_dropped` detects that a server has
cut the prompt to fit the window.
"""

import re
from typing import NamedTuple

from lm_eval_uspace.model.leaks import SPECIAL_TOKEN
from lm_eval_uspace.sources.chat.dialects import FINISH_BY_REASON, FRAMING_TOKENS, RawCompletion
from lm_eval_uspace.sources.chat.ending import is_stop_token

OLLAMA_FINGERPRINT = "fp_ollama"
"""The `system_fingerprint` by which Ollama identifies itself."""

# The plain words that chat formats write around the thinking, such as the channel names "analysis"
# and "final". They are matched after special tokens and spaces are removed, so they run together.
_FORMAT_WORDS = re.compile("(analysis|assistant|final|thought)*")
# The ways in which servers spell a token of raw bytes: `bytes:\xe2`, `\xe2` or `<0xE2>`. The prefix
# `bytes:` and each byte are matched separately.
_BYTE_TOKEN = re.compile(r"bytes:|\\x[0-9a-f]{2}|<0x[0-9A-F]{2}>")
# Any character other than visible ASCII.
_NOT_VISIBLE_ASCII = re.compile("[^!-~]")

# A generous limit on a text's words for each token, with some slack for very short texts.
_MAX_WORDS_PER_TOKEN = 2
_SLACK_WORDS = 8
# A character has up to four bytes in UTF-8, so an unfinished one has up to three.
_MAX_PARTIAL_CHARACTER_BYTES = 3
# We assume that no server has a smaller window than this.
_SMALLEST_WINDOW = 256
# A *usual window* is one that some server may have by default: a power of two, from this one up.
_SMALLEST_USUAL_WINDOW = 2048
# Ordinary text has fewer characters for each token than this.
_MAX_CHARACTERS_PER_TOKEN = 4.5
# Newer Ollama cuts a prompt that does not fit to half the window, plus this many tokens: 2, or 3 if
# the model has a start token. So a window of 4096 leaves 2050 or 2051.
_TOKENS_OVER_HALF = (2, 3)

# Ollama reads its context length from the environment variable OLLAMA_CONTEXT_LENGTH.
_WHY_CONTEXT_DROPPED = (
    "the server dropped part of the context. Give it a longer one, as Ollama takes from "
    "OLLAMA_CONTEXT_LENGTH"
)


class TokenCount(NamedTuple):
    """The result of `check_token_count`."""

    length: int
    """The number of generated tokens, or 0 if that is unknown."""
    why_unusable: str | None
    """Why the listed tokens cannot give a score, or None if they can."""


def check_token_count(raw: RawCompletion, pieces: list[str] | None) -> TokenCount:
    """Find a completion's length, and check that its listed tokens cover all that was generated.

    Args:
        raw: What the server sent.
        pieces: The listed tokens' texts, or None if the server gave only their ids.
    """
    if raw.is_usage_shared:  # The request asked for several answers, which the API calls choices.
        return TokenCount(0, "the server counts the tokens of all choices together")
    listed = len(raw.entries)  # There is one entry for each token with a log-probability.
    # Some servers also send the generated tokens' ids, which gives a second count. Either count may
    # be missing or incomplete, so the larger one is used.
    counted = max(raw.usage_tokens, len(raw.token_ids or ()))
    word_count = len(f"{raw.reasoning or ''} {raw.content}".split())
    # A count far below the number of words has left out part of the text, such as the thinking.
    is_plausible = word_count <= _MAX_WORDS_PER_TOKEN * counted + _SLACK_WORDS
    length = counted if is_plausible else 0

    if not listed:
        return TokenCount(length, "the server gave no log-probabilities")
    if pieces is None:  # Without the tokens' texts, only the two numbers can be compared.
        return TokenCount(length, None if listed == counted else _count_mismatch(listed, counted))

    listed_text = _normalise("".join(pieces))
    thinking = _normalise(raw.reasoning or "")
    answer = _normalise(raw.content)
    if answer not in listed_text:
        return TokenCount(length, "the tokens with log-probabilities do not spell the reply's text")

    has_unlisted_tokens = listed < counted
    if raw.reasoning:  # The server shows the thinking.
        # The thinking "Paris" would be found in a list that spells only the answer "It is Paris".
        # So the list must also be long enough for both texts.
        has_room_for_both = len(listed_text) >= len(thinking) + len(answer)
        omits_thinking = thinking not in listed_text or not has_room_for_both
    elif raw.usage_thinking_tokens:  # The server counts tokens of thinking, but hides their text.
        seems_to_list_only_answer = listed_text == answer
        # The list may still hold thinking that `_normalise` has erased, such as Chinese text. So
        # the count must confirm that tokens are missing.
        omits_thinking = seems_to_list_only_answer and has_unlisted_tokens
    else:
        omits_thinking = False
    if omits_thinking:
        # A count that is no larger than the list omits the thinking too, so the length is unknown.
        known_length = length if has_unlisted_tokens else 0
        return TokenCount(known_length, "the server's log-probabilities leave out the thinking")

    # A server may list more tokens than it counts, provided that they spell only the thinking, the
    # answer and `_FORMAT_WORDS`.
    other_text = _without_thinking_and_answer(listed_text, thinking, answer)
    if listed > counted and not _FORMAT_WORDS.fullmatch(other_text):
        return TokenCount(length, _count_mismatch(listed, counted))
    if counted - listed > _max_unlisted_tokens(raw, pieces):
        return TokenCount(length, _count_mismatch(listed, counted))
    return TokenCount(max(listed, counted), None)


def _normalise(text: str) -> str:
    """Reduce a text to its visible ASCII characters, without special tokens or byte tokens.

    What remains is equal in a text and in its tokens, however a server writes spaces and bytes.
    """
    without_bytes = _BYTE_TOKEN.sub("", text)
    without_special_tokens = SPECIAL_TOKEN.sub("", without_bytes)
    return _NOT_VISIBLE_ASCII.sub("", without_special_tokens)


def _without_thinking_and_answer(text: str, thinking: str, answer: str) -> str:
    """Return the text without the first occurrence of the thinking and the last of the answer."""
    text = text.replace(thinking, "", 1)
    if not answer:
        return text
    before, _, after = text.rpartition(answer)
    return before + after


def _count_mismatch(listed: int, counted: int) -> str:
    """Return the reason to give when the listed and counted tokens disagree."""
    comparison = "fewer" if listed < counted else "more"
    return f"the server lists log-probabilities for {comparison} tokens than its usage counts"


def _max_unlisted_tokens(raw: RawCompletion, pieces: list[str]) -> int:
    """Return how many counted tokens may be missing from the list without making it unusable.

    These servers are known to count tokens that they do not list:

    - Ollama omits the stop token.
    - llama.cpp omits each token that ends in the middle of a multi-byte character.
    - DeepSeek omits the two delimiters around the thinking, `<think>` and `</think>`.
    - OpenAI's reasoning models omit up to `FRAMING_TOKENS` tokens that open and close the message.
    """
    listed_text = "".join(pieces)
    if _count_non_ascii(listed_text) < _count_non_ascii(raw.content + (raw.reasoning or "")):
        return 0  # Whole characters are missing from the list. No case above explains that.

    if FINISH_BY_REASON.get(raw.finish_reason) == "stop":
        lists_stop_token = is_stop_token(pieces[-1], raw.content)
        unlisted_at_end = 0 if lists_stop_token else 1
    else:
        # The budget can run out in the middle of a character. Each byte that was generated for that
        # character may be a token that is counted, but not listed.
        unlisted_at_end = _MAX_PARTIAL_CHARACTER_BYTES

    # The last piece is skipped, because a special token there would be the stop token.
    lists_delimiters = SPECIAL_TOKEN.search("".join(pieces[:-1]))
    unlisted_delimiters = 2 if raw.reasoning and not lists_delimiters else 0
    # A character of n bytes can have up to n - 1 unlisted tokens. Over the whole text, that is the
    # number of bytes minus the number of characters.
    unlisted_in_characters = len(listed_text.encode(errors="replace")) - len(listed_text)
    # If `usage` reports 0 tokens of thinking, the unlisted tokens cannot be hidden thinking. We
    # then assume that they open and close the message, as with OpenAI's reasoning models.
    if raw.reports_no_thinking and not raw.reasoning:
        return FRAMING_TOKENS + unlisted_in_characters  # `FRAMING_TOKENS` includes the stop token.
    return unlisted_at_end + unlisted_delimiters + unlisted_in_characters


def _count_non_ascii(text: str) -> int:
    return sum(not character.isascii() for character in text)


def why_context_dropped(
    prompt: str, prompt_length: int | None, length: int, fingerprint: str, window: int | None = None
) -> str | None:
    """Return an explanation if the server dropped part of the context, or else None.

    If a request exceeds the context length, a server may silently drop the start of the prompt.
    This can be detected only from the token counts.

    Args:
        prompt: The text of all that was sent.
        prompt_length: The prompt's tokens by the server's count, if it gave one.
        length: The number of generated tokens.
        fingerprint: The completion's field `system_fingerprint`, which names the server's software.
        window: The server's context length, or None if that has not been measured.
    """
    prompt_tokens = prompt_length or 0
    # A prompt has at least as many tokens as words, so a smaller count shows that it was cut. But
    # no cut leaves fewer than `_SMALLEST_WINDOW` tokens. A server that reports so few has only
    # estimated the count, or has left out a cached part.
    has_too_few_tokens = _SMALLEST_WINDOW <= prompt_tokens < len(prompt.split())
    # A count such as 4096 or 2050 suggests that the prompt was cut to a window or to half of one.
    # That can be chance, so we need a second sign: the server is Ollama, which is known to cut
    # prompts, or the text is too long for that many tokens.
    is_suspect = _fills_a_usual_window(prompt_tokens) or _is_half_a_window(prompt_tokens, window)
    is_ollama = fingerprint == OLLAMA_FINGERPRINT
    has_too_much_text = len(prompt) > _MAX_CHARACTERS_PER_TOKEN * prompt_tokens
    was_cut_to_window = is_suspect and (is_ollama or has_too_much_text)
    # If the prompt and the answer do not fit together, tokens were dropped during the generation.
    exceeds_window = window and prompt_tokens + length > window
    if has_too_few_tokens or was_cut_to_window or exceeds_window:
        return _WHY_CONTEXT_DROPPED
    return None


def _fills_a_usual_window(tokens: int) -> bool:
    """Return whether `tokens` is a usual window or one token less, such as 4096 or 4095."""
    return _is_usual_window(tokens) or _is_usual_window(tokens + 1)


def _is_half_a_window(tokens: int, window: int | None) -> bool:
    """Return whether newer Ollama cuts a prompt to `tokens`, given the window if that is known."""
    halves = [tokens - extra for extra in _TOKENS_OVER_HALF]
    if window:
        return window // 2 in halves
    # Assume one of Ollama's default windows, such as 4096. Its half, 2048, is also a usual window.
    return any(map(_is_usual_window, halves))


def _is_usual_window(tokens: int) -> bool:
    """Return whether `tokens` could be some server's default window: 2048, 4096, and so on."""
    is_power_of_two = tokens.bit_count() == 1
    return is_power_of_two and tokens >= _SMALLEST_USUAL_WINDOW


def window_from_half(tokens: int) -> int:
    """Return the window of a newer Ollama that has cut a prompt to `tokens`."""
    # Half the window is `tokens` minus 2 or 3. We assume that it is the even one of the two.
    larger_candidate = tokens - min(_TOKENS_OVER_HALF)
    half = larger_candidate - larger_candidate % 2
    return 2 * half
