"""From a reply to a trace, without weights: its thinking, its answer, and where that stops."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.leaks import HARMONY, OF_THINKING, OPENERS, SPECIAL_TOKEN, thinking_marker
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.store.trace import Floats32, Signal, Trace

NO_WEIGHTS = "that takes a replay on the model's weights"
UNKNOWN_LENGTH = (
    "neither its usage nor its log-probabilities count all its tokens, so its length is unknown. "
    "Name the weights, whose tokenizer can count them"
)
_BARE_HARMONY = re.compile(r"\s*analysis(?=[A-Z]|.*assistantfinal)", re.DOTALL)


@dataclass(frozen=True)
class CompletionReader:
    """Splits a reply into its thinking and its answer, and makes a trace of it without weights.

    `thinking` and `marker` are what the user has said. With None, each reply shows it.
    """

    thinking: bool | None = None
    marker: str | None = None
    verbatim: bool = False
    """Whether white space around an answer stays, as a stock task's filters expect."""

    @classmethod
    def of(cls, thinking: bool | None, think_end_token: object) -> "CompletionReader":
        """From the model arguments. A token's id means nothing without the weights."""
        return cls(thinking, think_end_token if isinstance(think_end_token, str) else None)

    def written(self, completion: Completion) -> str:
        """The content, with the markers of its thinking put back where a server stripped them."""
        content, pieces = completion.content, completion.pieces or []
        if self.thinking is False or completion.reasoning or self._marker_in(content):
            return content
        kept = content + OF_THINKING + (self.marker or "")
        whole = "".join(p for p in pieces if p in kept or not SPECIAL_TOKEN.fullmatch(p))
        if self._marker_in(whole):
            return whole
        if opened := _BARE_HARMONY.match(content):
            return OPENERS[HARMONY] + content[opened.end() :].replace("assistantfinal", HARMONY)
        return content

    def _marker_in(self, text: str) -> str | None:
        return self.marker if self.marker and self.marker in text else thinking_marker(text)

    def split(self, completion: Completion) -> tuple[bool, int, str]:
        """Whether it thinks, how often it ends that, and the text after the first end."""
        content, apart = self.written(completion), completion.reasoning
        marker = None if self.thinking is False else self.marker or thinking_marker(content)
        inline = content.count(marker) if marker else 0
        if apart is not None and (apart.strip() or not (inline or thinking_marker(content))):
            return True, 1 + inline if content.strip() else 0, content.lstrip()
        if marker and inline:
            return True, inline, content.partition(marker)[2].lstrip()
        if marker or self.thinking:
            return True, 0, ""
        return False, 0, content

    def trace(
        self, completion: Completion, task: str, seed: int, item: Item, stops: Sequence[str] = ()
    ) -> Trace:
        has_text = bool(completion.content or completion.reasoning)
        if has_text and not (completion.length or completion.is_void):
            completion = replace(completion, problem=UNKNOWN_LENGTH)
        if completion.is_void:
            completion = replace(completion, length=max(1, completion.length), pieces=None)
        thinks, markers, whole = self.split(completion)
        listed = completion.pieces or self._one_piece(completion)
        pieces, finish = listed + [""] * (completion.length - len(listed)), completion.finish
        text, ends = "".join(pieces), np.cumsum([len(piece) for piece in pieces], dtype=np.int32)
        start, count, answer = text.rfind(whole), len(pieces), whole
        hits = [(whole.index(stop) + len(stop), stop) for stop in stops if stop in whole]
        if hits and not completion.is_void:
            # The server went on past the stop string, and those tokens are no part of the answer.
            end, stop = min(hits)
            answer, finish = whole[: end - len(stop)], "stop"
            if completion.pieces and start >= 0:
                count = int(np.searchsorted(ends, start + end)) + 1
        # The marker's last token. The white space after it belongs to the answer.
        thinking_end = len(text[: max(0, start)].rstrip())
        readout = int(np.searchsorted(ends, thinking_end)) if markers else count - 2
        lacks: dict[Signal, str] = {"distribution": NO_WEIGHTS, "coordinates": NO_WEIGHTS}
        lacks |= completion.lacks
        if completion.is_void:
            lacks = dict.fromkeys(get_args(Signal), completion.problem or "it was refused")
        elif markers and (not completion.pieces or start < 0):
            lacks["answer_start"] = "the server's tokens do not show where the answer starts"
        top_entropy = completion.top_entropy
        return Trace(
            task=task,
            seed=seed,
            item=item,
            prompt_ids=np.zeros(0, np.int32),
            token_ids=np.array(completion.token_ids or [-1] * count, np.int32)[:count],
            finish=finish,
            thinking=thinks,
            markers=markers,
            readout=max(0, min(readout, count - 1)),
            text=text[: ends[count - 1]] if count else "",
            text_ends=ends[:count],
            answer=answer if self.verbatim else answer.strip(),
            logprob=_signal(completion.logprob, count),
            entropy=_signal(None, count),
            mean_logprob=_signal(None, count),
            top_logprob=_signal(completion.top_logprob, count),
            coordinates=np.full((count, 4), np.nan, np.float32),
            state=np.zeros(0, np.float32),
            vocab_size=0,
            lacks=lacks,
            top_entropy=np.array(top_entropy[:count], np.float32) if top_entropy else None,
            unlisted=max(0, count - len(completion.logprob or pieces)),
            problem=completion.problem,
            origin=completion.origin,
        )

    def _one_piece(self, completion: Completion) -> list[str]:
        """Where it is not known how the text divides into tokens, the last one holds it all."""
        text = "\n".join(filter(None, [completion.reasoning, self.written(completion)]))
        return [""] * (completion.length - 1) + [text] if completion.length else []


def _signal(values: list[float] | None, count: int) -> Floats32:
    signal, given = np.full(count, np.nan, np.float32), (values or [])[:count]
    signal[: len(given)] = given
    return signal
