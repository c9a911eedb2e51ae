"""`Reply`, the object that `Model.ask` and `Model.read` return, and how a notebook displays it."""

import html
from dataclasses import dataclass, field

import numpy as np

from lm_eval_uspace.scores.compute import Scores
from lm_eval_uspace.store.trace import DOUBT_KINDS, Trace, doubt_shares

DARKEST_ENTROPY = 4.0
"""The entropy, in nats, that gets the darkest colour: a uniform choice among about 55 tokens."""
DARKEST_OPACITY = 0.7
"""Even the darkest colour is see-through, so that the text stays readable on a dark theme."""
SHOWN_SCORES = ("length", "mean_nll", "max_entropy", "ulens")
"""The scores that a notebook shows below the text."""


@dataclass(frozen=True)
class Reply:
    """One answer, with its uncertainty scores. A higher score means more likely wrong."""

    answer: str
    """The text after the thinking.

    A truncated answer has the text up to the cut. The text is empty if the thinking never ended.
    """
    status: str
    """`scored` for a finished answer. Otherwise what went wrong, such as `truncated`."""
    scores: dict[str, float]
    """The single-pass scores, by name."""
    trace: Trace = field(repr=False)
    """The whole generation, with its tokens and their signals."""

    @classmethod
    def from_scores(cls, trace: Trace, scores: Scores) -> "Reply":
        """Build a reply. `Scores` is a dict subclass that also carries the answer's `status`."""
        return cls(answer=trace.answer, status=scores.status, scores=scores, trace=trace)

    def _repr_html_(self) -> str:
        """Return HTML for Jupyter: the whole text, with each token shaded by its entropy."""
        # An entropy that was not recorded is NaN, and is shown as 0.
        entropies = np.nan_to_num(self.trace.entropy).tolist()
        # [tokens, 4] How strongly each token's hidden state points towards each of `DOUBT_KINDS`,
        # such as "ambiguity". A row sums to 1, or is NaN if there was no basis to measure along.
        shares = doubt_shares(self.trace.coordinates)
        strongest_doubts = [
            None if np.isnan(row).any() else DOUBT_KINDS[row.argmax()] for row in shares
        ]
        token_texts = self.trace.pieces()
        tokens_html = "".join(map(_token_html, token_texts, entropies, strongest_doubts))
        scores_text = ", ".join(
            f"{name} {self.scores[name]:.5g}" for name in SHOWN_SCORES if name in self.scores
        )
        return (
            # These classes keep Jupyter's maths renderer away from dollar signs in the text.
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<div style="white-space:pre-wrap;max-height:30em;overflow:auto">{tokens_html}</div>'
            f"<small>{self.status}; {scores_text}. The darker a token, the less sure the model was "
            "of what to write there (entropy). Point at one for its value.</small></div>"
        )


def _token_html(text: str, entropy: float, doubt_category: str | None) -> str:
    """Return one token's text on an orange background, with its values in a tooltip."""
    opacity = DARKEST_OPACITY * min(1, entropy / DARKEST_ENTROPY)
    tooltip = f"entropy {entropy:.2f}"
    if doubt_category:
        tooltip += f"; leans to {doubt_category.replace('_', ' ')}"
    style = f"background:rgba(213,94,0,{opacity:.2f})"
    return f'<span title="{tooltip}" style="{style}">{html.escape(text)}</span>'
