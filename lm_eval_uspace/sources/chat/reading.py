"""From a reply to a trace, without weights: its thinking, its answer, and where that stops."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.leaks import thinking_marker
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.store.trace import Floats, Signal, Trace

NO_WEIGHTS = "that takes a replay on the model's weights"


@dataclass(frozen=True)
class ReplyReader:
    """Splits a reply into its thinking and its answer, and makes a trace of it without weights.

    `thinking` and `marker` are what the user has said. With None, each reply shows it.
    """

    thinking: bool | None = None
    marker: str | None = None
    verbatim: bool = False
    """Whether white space around an answer stays, as a stock task's filters expect."""

    def split(self, completion: Completion) -> tuple[bool, int, str]:
        """Whether it thinks, how often it ends that, and the text after the first end."""
        content, apart = completion.content, completion.reasoning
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
        thinks, markers, whole = self.split(completion)
        pieces, finish = completion.pieces or _one_piece(completion), completion.finish
        text, ends = "".join(pieces), np.cumsum([len(piece) for piece in pieces], dtype=np.int32)
        start, count, answer = text.rfind(whole), len(pieces), whole
        if hits := [(whole.index(stop) + len(stop), stop) for stop in stops if stop in whole]:
            # The server went on past the stop string, and those tokens are no part of the answer.
            end, stop = min(hits)
            answer, finish = whole[: end - len(stop)], "stop"
            if completion.pieces and start >= 0:
                count = int(np.searchsorted(ends, start + end)) + 1
        readout = int(np.searchsorted(ends, start, "right")) - 1 if markers else count - 2
        lacks: dict[Signal, str] = {"distribution": NO_WEIGHTS, "coordinates": NO_WEIGHTS}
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
            lacks=lacks | completion.lacks,
            top_entropy=_signal(top_entropy, count) if top_entropy else None,
        )


def _one_piece(completion: Completion) -> list[str]:
    """Where it is not known how the text divides into tokens, the last one holds it all."""
    text = "\n".join(filter(None, [completion.reasoning, completion.content]))
    return [""] * (completion.length - 1) + [text] if completion.length else []


def _signal(values: list[float] | None, count: int) -> Floats:
    return np.array(values[:count] if values else [np.nan] * count, np.float32)
