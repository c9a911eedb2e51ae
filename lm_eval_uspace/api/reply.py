"""What `ask` gives back."""

import html
from dataclasses import dataclass, field

import numpy as np

from lm_eval_uspace.scores.registry import score
from lm_eval_uspace.store.trace import CATEGORIES, Trace, category_shares

# The entropy that gets the full colour: about that of an even choice among 55 tokens.
DARKEST_ENTROPY = 4.0
SHOWN_SCORES = ("length", "mean_nll", "max_entropy", "ulens")


@dataclass(frozen=True)
class Reply:
    """One answer, with its uncertainty scores. A higher score means more likely wrong."""

    answer: str
    """The text without its thinking."""
    status: str
    """`scored` for a finished answer. Otherwise why there is none, such as `truncated`."""
    scores: dict[str, float]
    trace: Trace = field(repr=False)

    @classmethod
    def of(cls, trace: Trace) -> "Reply":
        scores = score(trace)
        return cls(trace.answer, scores.status, scores, trace)

    def _repr_html_(self) -> str:
        """For Jupyter. The classes keep its maths renderer away from dollar signs in the text."""
        trace = self.trace
        kinds = np.nan_to_num(category_shares(trace.coordinates)).argmax(-1).tolist()
        tokens = "".join(map(_span, trace.pieces(), np.nan_to_num(trace.entropy).tolist(), kinds))
        scores = ", ".join(
            f"{name} {self.scores[name]:.5g}" for name in SHOWN_SCORES if name in self.scores
        )
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<div style="white-space:pre-wrap;max-height:30em;overflow:auto">{tokens}</div>'
            f"<small>{self.status}; {scores}. The darker a token, the less sure the model was of "
            "what to write there (entropy). Point at one for its value.</small></div>"
        )


def _span(piece: str, entropy: float, kind: int) -> str:
    # See-through, so that the text stays readable on a dark theme too.
    shade = 0.7 * min(1, entropy / DARKEST_ENTROPY)
    title = f"entropy {entropy:.2f}; leans to {CATEGORIES[kind].replace('_', ' ')}"
    style = f"background:rgba(213,94,0,{shade:.2f})"
    return f'<span title="{title}" style="{style}">{html.escape(piece)}</span>'
