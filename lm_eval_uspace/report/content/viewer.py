"""Choose the traces that the HTML report shows token by token, and pack them for viewer.js.

A small report has all its traces on the page. A larger one has only the *picks*: the most doubtful
answers (highest score) and the most confident errors (wrong, with the lowest score). Picks are
listed by scope, which here is one model on one task, for as many scopes as `MOST_PICKS` allows.

Only cells from run folders have traces. A scope that has none of the scores in `_RANKED_BY` is left
out, even in a small report.
"""

import base64

import numpy as np

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.stats.arrays import Ints
from lm_eval_uspace.report.glossary import score_title
from lm_eval_uspace.store.trace import Trace, cone_norm, doubt_shares
from lm_eval_uspace.utils.files import Json

# The most picks on a page, and in one list of picks.
MOST_PICKS = 24
_MOST_PER_LIST = 5
# Each scope has two lists: its most doubtful answers, and its most confident errors.
_LISTS_PER_SCOPE = 2
# If all answers together have at most this many tokens, every trace is on the page.
ALL_UP_TO = 250_000
# The most tokens that are shown of one trace.
MOST_TOKENS = 20_000
# Even if a trace is too long to show in full, the page shows this many tokens at its start, and
# this many from its read-out onwards.
_TOKENS_AT_START = 4000
_TOKENS_FROM_READOUT = 4000
# Picks are ranked by the first of these scores that a scope has.
_RANKED_BY = ("ulens", "mean_nll")

# Each signal of a token is multiplied by its scale and stored in one byte. viewer.js divides the
# byte by the same scale.
_SHARE_SCALE = 100  # The four categories of doubt have shares that sum to 1.
_CONE_SCALE = 90  # A-cone is always below 2.7 (see `cone_norm`), so it fits in a byte.
_NATS_SCALE = 20  # For entropy and surprise. The largest byte, 254, stands for 12.7 nats or more.
# The byte that stands for NaN. Real values are clipped to stay below it.
_NO_VALUE = 255

AnswerKey = tuple[ScoredCell, int]
"""An answer, as its cell and its row in that cell."""


def shown_traces(scopes: list[Scope]) -> tuple[dict[str, list[AnswerKey]], dict[AnswerKey, Json]]:
    """Choose and pack the page's traces, given a scope for each model and task.

    Returns:
        Two dicts. The first maps each heading to its list of picks. The second maps each answer on
        the page to its packed trace.
    """
    ranking_scores = {}
    cells = []
    for scope in scopes:
        name = _ranking_score(scope)
        if name:
            ranking_scores[scope] = name
            cells += _cells_with_traces(scope)
    picks = _picks(ranking_scores)
    keys: list[AnswerKey] = []
    if sum(cell.length.sum() for cell in cells) <= ALL_UP_TO:
        for cell in cells:
            # An answer of length 0 has no token to show.
            keys += [(cell, int(row)) for row in np.flatnonzero(cell.length)]
    else:
        for picked in picks.values():
            keys += picked
    packed = {(cell, row): _pack_trace(cell.answers[row].trace()) for cell, row in keys}
    return picks, packed


def _cells_with_traces(scope: Scope) -> list[ScoredCell]:
    """Return the cells that come from run folders. In any other cell, `answers` is empty."""
    return [cell for cell in scope.cells if cell.answers]


def _ranking_score(scope: Scope) -> str | None:
    """Return the score that ranks a scope's picks, or None if it has none of `_RANKED_BY`."""
    for name in _RANKED_BY:
        if any(name in cell.scores for cell in _cells_with_traces(scope)):
            return name
    return None


def _picks(ranking_scores: dict[Scope, str]) -> dict[str, list[AnswerKey]]:
    """Return each list of picks under its heading, with at most `MOST_PICKS` picks in all."""
    # Limit the number of scopes, so that each list has room for at least one pick.
    most_scopes = MOST_PICKS // _LISTS_PER_SCOPE
    scopes = list(ranking_scores)[:most_scopes]
    if not scopes:
        return {}
    list_length = min(_MOST_PER_LIST, MOST_PICKS // (_LISTS_PER_SCOPE * len(scopes)))
    picks = {}
    for scope in scopes:
        name = ranking_scores[scope]
        ascending = _sorted_by_score(scope, name)
        rankings = {
            "Most doubtful answers": list(reversed(ascending)),
            "Most confident errors": [(cell, row) for cell, row in ascending if cell.wrong[row]],
        }
        for title, ranked in rankings.items():
            heading = f"{title} by {score_title(name)}"
            if len(ranking_scores) > 1:
                heading += f": {scope.name}"
            if ranked:
                picks[heading] = _one_per_question(ranked)[:list_length]
    return picks


def _sorted_by_score(scope: Scope, name: str) -> list[AnswerKey]:
    """Return the scored answers that have the named score, from its lowest value to its highest."""
    values = {}
    for cell in _cells_with_traces(scope):
        for row in np.flatnonzero(cell.scored_rows_with(name)):
            values[cell, int(row)] = cell.scores[name][row]
    return sorted(values, key=lambda key: values[key])


def _one_per_question(ranked: list[AnswerKey]) -> list[AnswerKey]:
    """Keep only the first answer to each question, as identified by the item's id.

    Greedy decoding gives the same answer under every seed, which would fill a list with copies.
    """
    first_answers: dict[str, AnswerKey] = {}
    for cell, row in ranked:
        first_answers.setdefault(cell.ids[row], (cell, row))
    return list(first_answers.values())


def _pack_trace(trace: Trace) -> Json:
    """Return the text and the signals of a trace's shown tokens, as viewer.js expects them."""
    pieces = trace.pieces()  # The text of each token.
    stretches = _shown_stretches(trace)
    positions = np.concatenate([np.arange(start, end) for start, end in stretches])
    # `trace.lacks` names the signals that were not recorded.
    has_coordinates = "coordinates" not in trace.lacks
    remarks = []
    if trace.forced:  # A `range` of token positions, which is empty if no token was forced.
        remarks.append(
            f"Its thinking was cut off by think_budget after {trace.forced.start:,} tokens."
        )
    # A trace that was reused from a run with another basis has coordinates only at the read-out,
    # and NaN elsewhere. The option `reread=True` replays such a trace to compute the rest.
    if has_coordinates and np.isnan(trace.coordinates).any():
        remarks.append("Only the read-out has an A-cone: run with reread=True for the others.")
    return {
        "pieces": [pieces[position] for position in positions],
        "total": len(pieces),
        "stretches": stretches,
        # The page marks this token as the one that A-cone is read from. A trace without coordinates
        # has no A-cone, so None tells the page to mark no token.
        "readout": trace.readout if has_coordinates else None,
        "signals": _pack_signals(trace, positions),
        "remarks": " ".join(remarks),
    }


def _shown_stretches(trace: Trace) -> list[tuple[int, int]]:
    """Return the (start, end) of the stretches of tokens to show, `MOST_TOKENS` in all at most.

    One stretch is enough if the read-out comes early. Otherwise the first stretch is the trace's
    start, and the second ends `_TOKENS_FROM_READOUT` tokens after the read-out, or where the trace
    ends. For 50,000 tokens and a read-out at 40,000, the result is [(0, 4000), (28000, 44000)].
    """
    total = len(trace.token_ids)
    required_end = min(total, trace.readout + _TOKENS_FROM_READOUT)
    if required_end <= MOST_TOKENS:
        return [(0, min(total, MOST_TOKENS))]
    second_length = MOST_TOKENS - _TOKENS_AT_START
    return [(0, _TOKENS_AT_START), (required_end - second_length, required_end)]


def _pack_signals(trace: Trace, positions: Ints) -> str:
    """Encode the signals of the tokens at `positions` as base64, with seven bytes for each token.

    The first four bytes are the shares of the four categories of doubt. The other three are A-cone,
    the entropy, and the surprise, which is minus the log-probability.
    """
    coordinates = trace.coordinates[positions]  # [tokens, 4], along the basis's directions.
    # `trace.chosen` is False at forced tokens. The model did not choose those, so the page shows no
    # entropy or surprise for them.
    entropy = np.where(trace.chosen, trace.entropy, np.nan)[positions]
    surprise = np.where(trace.chosen, -trace.logprob, np.nan)[positions]
    columns = [
        _SHARE_SCALE * doubt_shares(coordinates),
        _CONE_SCALE * cone_norm(coordinates),
        _NATS_SCALE * entropy,
        _NATS_SCALE * surprise,
    ]
    values = np.column_stack(columns).round().clip(0, _NO_VALUE - 1)
    packed = np.nan_to_num(values, nan=_NO_VALUE).astype(np.uint8)
    return base64.b64encode(packed.tobytes()).decode()
