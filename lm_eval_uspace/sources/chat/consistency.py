"""Whether a reply adds up: its text, its listed tokens and its counts must tell one story."""

import re

from lm_eval_uspace.model.leaks import SPECIAL_TOKEN
from lm_eval_uspace.sources.chat.dialects import FINISHES, RawCompletion

# The plain words that chat formats write around the thinking.
_FORMAT_WORDS = re.compile("(analysis|assistant|final|thought)*")
_BYTE_TOKEN = re.compile(r"bytes:|\\x[0-9a-f]{2}|<0x[0-9A-F]{2}>")
# Below this, a small count of the prompt is more likely an estimate, or leaves out a cached part.
_SMALLEST_WINDOW = 256
_MOST_CHARACTERS_A_TOKEN = 4.5
OLLAMA = "fp_ollama"


def tally(reply: RawCompletion, pieces: list[str] | None) -> tuple[int, str | None]:
    """The reply's length in tokens, or 0 if that is unknown, and why its tokens give no score."""
    listed, counted = len(reply.entries), max(reply.counted, len(reply.token_ids or ()))
    text = f"{reply.reasoning or ''} {reply.content}"
    # A count far below that of the words cannot include the thinking.
    length = counted if len(text.split()) <= 2 * counted + 8 else 0
    if not listed:
        return length, "the server gave no log-probabilities"
    if pieces is None:
        return length, None if listed == counted else _other_count(listed, counted)
    spelt = _letters("".join(pieces))
    thinking, answer = _letters(reply.reasoning or ""), _letters(reply.content)
    if answer not in spelt:
        return length, "the tokens with log-probabilities do not spell the reply's text"
    surplus = len(spelt) - len(thinking) - len(answer)
    hides_thinking = reply.counted_thinking and not reply.reasoning and surplus <= 0
    if thinking not in spelt or surplus < 0 or (hides_thinking and listed < counted):
        why = "the server's log-probabilities leave out the thinking"
        return length if counted > listed else 0, why
    # More entries than counted are sound only if they hold nothing but the reply's text.
    rest = "".join(spelt.replace(thinking, "", 1).rsplit(answer or " ", 1))
    if listed > counted and not _FORMAT_WORDS.fullmatch(rest):
        return length, _other_count(listed, counted)
    if counted - listed > _may_be_unlisted(reply, pieces):
        return length, _other_count(listed, counted)
    return max(listed, counted), None


def _letters(text: str) -> str:
    """What is the same in a text and in its tokens, however a server writes spaces and bytes."""
    return re.sub("[^!-~]", "", SPECIAL_TOKEN.sub("", _BYTE_TOKEN.sub("", text)))


def _other_count(listed: int, counted: int) -> str:
    return (
        f"the server lists log-probabilities for {'fewer' if listed < counted else 'more'} tokens "
        "than its usage counts"
    )


def _may_be_unlisted(reply: RawCompletion, pieces: list[str]) -> int:
    """How many counted tokens can lack an entry, though the entries spell the whole text.

    Ollama lists no stop token, llama.cpp no token that ends within a character, and DeepSeek no
    markers around the thinking.
    """
    text, has_stopped = "".join(pieces), FINISHES.get(reply.finish_reason) == "stop"
    beyond_ascii = [sign for sign in reply.content + (reply.reasoning or "") if not sign.isascii()]
    if sum(not sign.isascii() for sign in text) < len(beyond_ascii):
        return 0
    last = pieces[-1]
    lists_stop = not last or (SPECIAL_TOKEN.fullmatch(last) and not reply.content.endswith(last))
    # The budget can end a reply within a character, whose first bytes are then in no text.
    at_the_end = int(not lists_stop) if has_stopped else 3
    markers = 2 if reply.reasoning and not SPECIAL_TOKEN.search("".join(pieces[:-1])) else 0
    return at_the_end + markers + len(text.encode(errors="replace")) - len(text)


def why_context_dropped(
    prompt: str, prompt_length: int | None, length: int, fingerprint: str, window: int | None = None
) -> str | None:
    """A server that runs out of context may drop its start, and only the counts show that.

    Args:
        prompt: The text of all that was sent.
        prompt_length: Its tokens by the server's count.
        length: The generated tokens.
        window: The server's context, where that has been measured.
    """
    read = prompt_length or 0
    fills_a_window = read >= 2047 and 1 in (read.bit_count(), (read + 1).bit_count())
    is_likely = fingerprint == OLLAMA or len(prompt) > _MOST_CHARACTERS_A_TOKEN * read
    is_cut = _SMALLEST_WINDOW <= read < len(prompt.split()) or (fills_a_window and is_likely)
    if is_cut or (window and read + length > window):
        return (
            "the server dropped part of the context. Give it a longer one, as Ollama takes from "
            "OLLAMA_CONTEXT_LENGTH"
        )
    return None
