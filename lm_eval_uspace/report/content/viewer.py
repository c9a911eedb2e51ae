"""Choose the traces that the page can show token by token, and pack them for its script."""

import base64

import numpy as np

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.scored import ScoredCell
from lm_eval_uspace.analysis.stats.arrays import Ints
from lm_eval_uspace.report.glossary import title
from lm_eval_uspace.store.trace import Trace, category_shares, cone_norm
from lm_eval_uspace.utils.files import Json

MOST_PICKS = 24
MOST_TOKENS = 20_000
"""Of one trace."""
ALL_UP_TO = 250_000
"""With no more tokens than this in all, every answer has its trace on the page."""
_MOST_PER_KIND = 5
_OPENING_TOKENS = 4000
_KINDS = ("Most doubtful answers", "Most confident errors")
_RANKED_BY = ("ulens", "mean_nll")
Key = tuple[ScoredCell, int]


def shown_traces(scopes: list[Scope]) -> tuple[dict[str, list[Key]], dict[Key, Json]]:
    """The answers worth a first look, under their headings, and all traces that the page holds.

    The same number is picked from each model and task, and `MOST_PICKS` at most.
    """
    recorded = [(scope, name) for scope in scopes if (name := _ranked_by(scope))]
    first = recorded[: MOST_PICKS // len(_KINDS)]
    each = min(_MOST_PER_KIND, MOST_PICKS // (len(_KINDS) * max(len(first), 1)))
    picks = {}
    for scope, name in first:
        items = [(c, int(i)) for c in scope.cells if c.facts for i in c.covers(name).nonzero()[0]]
        items.sort(key=lambda item: item[0].scores[name][item[1]])
        errors = [(cell, i) for cell, i in items if cell.wrong[i]]
        for kind, ranked in zip(_KINDS, (items[::-1], errors), strict=True):
            heading = f"{kind} by {title(name)}" + f": {scope.name}" * (len(recorded) > 1)
            picks[heading] = _distinct(ranked, each)
    keys = [key for own in picks.values() for key in own]
    cells = [cell for scope, _ in recorded for cell in scope.cells if cell.facts]
    if sum(cell.length.sum() for cell in cells) <= ALL_UP_TO:
        keys = [(cell, int(i)) for cell in cells for i in cell.length.nonzero()[0]]
    picks = {heading: own for heading, own in picks.items() if own}
    return picks, {(cell, row): _packed(cell.answers[row].trace()) for cell, row in keys}


def _ranked_by(scope: Scope) -> str | None:
    """None where the tokens have no numbers to show."""
    recorded = [cell for cell in scope.cells if cell.facts]
    return next((name for name in _RANKED_BY if any(name in c.scores for c in recorded)), None)


def _distinct(ranked: list[Key], most: int) -> list[Key]:
    """Each question once, or greedy seeds would fill the list with copies."""
    first: dict[str, Key] = {}
    for cell, i in ranked:
        first.setdefault(cell.ids[i], (cell, i))
    return list(first.values())[:most]


def _packed(trace: Trace) -> Json:
    pieces, stretches = trace.pieces(), _stretches(trace)
    tokens = np.concatenate([np.arange(start, end) for start, end in stretches])
    remarks, has_lens = [], "coordinates" not in trace.lacks
    if trace.forced:
        remarks.append(f"Its thinking was ended for it after {trace.forced.start:,} tokens.")
    if has_lens and np.isnan(trace.coordinates).any():
        remarks.append("Only the read-out has an A-cone: run with reread=True for the others.")
    return {
        "pieces": [pieces[t] for t in tokens],
        "total": len(pieces),
        "stretches": stretches,
        "readout": trace.readout if has_lens else None,
        "signals": _signals(trace, tokens),
        "remarks": " ".join(remarks),
    }


def _stretches(trace: Trace) -> list[tuple[int, int]]:
    """All of a trace or, if it is too long, its opening and the stretch around the read-out."""
    total, rest = len(trace.token_ids), MOST_TOKENS - _OPENING_TOKENS
    end = min(total, trace.readout + _OPENING_TOKENS)
    if end <= MOST_TOKENS:
        return [(0, min(total, MOST_TOKENS))]
    return [(0, _OPENING_TOKENS), (end - rest, end)]


def _signals(trace: Trace, tokens: Ints) -> str:
    """Base64 of seven bytes a token, as viewer.js unpacks them. 255 stands for none."""
    coordinates = trace.coordinates[tokens]
    # The model did not choose a forced token, so its numbers say nothing of doubt.
    entropy, surprise = (
        np.where(trace.chosen, own, np.nan)[tokens] for own in (trace.entropy, -trace.logprob)
    )
    columns = [100 * category_shares(coordinates), 90 * cone_norm(coordinates)]
    values = np.column_stack([*columns, 20 * entropy, 20 * surprise]).round().clip(0, 254)
    return base64.b64encode(np.nan_to_num(values, nan=255).astype(np.uint8).tobytes()).decode()
