"""Choose the traces that the page shows, and pack their tokens for its script."""

import base64
from dataclasses import dataclass

import numpy as np

from lm_eval_uspace.report.numbers.scopes import Scope
from lm_eval_uspace.report.read.scored import ScoredCell
from lm_eval_uspace.report.words import shortened
from lm_eval_uspace.scores.cone import category_shares, cone_norm
from lm_eval_uspace.stats.arrays import Ints
from lm_eval_uspace.traces.trace import Trace

MOST_TRACES = 24
MOST_TOKENS = 20_000
_MOST_PER_KIND = 5
_OPENING_TOKENS = 4000
_MOST_CHARACTERS = 4000
_KINDS = ("Most doubtful answers", "Most confident errors")


@dataclass(frozen=True)
class Shown:
    """One trace as viewer.js reads it."""

    group: str
    label: str
    facts: str
    right: bool
    question: str
    gold: str
    answer: str
    pieces: list[str]
    total: int
    positions: list[tuple[int, int]]
    """The shown stretches of the trace, as start and end."""
    readout: int
    signals: str
    """Base64 of six bytes a token: four shares in percent, a_cone times 90, entropy times 20."""


def shown_traces(scopes: list[Scope]) -> list[Shown]:
    """The same number from each model and task, by `ulens`, and `MOST_TRACES` at most."""
    recorded = [scope for scope in scopes if any(c.facts and c.n_scored for c in scope.cells)]
    recorded = recorded[: MOST_TRACES // len(_KINDS)]
    each = min(_MOST_PER_KIND, MOST_TRACES // (len(_KINDS) * max(len(recorded), 1)))
    shown = []
    for scope in recorded:
        items = [
            (c, int(i)) for c in scope.cells if c.facts for i in c.covers("ulens").nonzero()[0]
        ]
        items.sort(key=lambda item: item[0].scores["ulens"][item[1]])
        errors = [(cell, i) for cell, i in items if cell.wrong[i]]
        for kind, ranked in zip(_KINDS, (items[::-1], errors), strict=True):
            group = f"{kind}: {scope.name}" if len(recorded) > 1 else kind
            shown += [_shown(group, cell, i) for cell, i in _distinct(ranked, each)]
    return shown


def _distinct(ranked: list[tuple[ScoredCell, int]], most: int) -> list[tuple[ScoredCell, int]]:
    """Each question once, or greedy seeds would fill the list with copies."""
    first: dict[str, tuple[ScoredCell, int]] = {}
    for cell, i in ranked:
        first.setdefault(cell.ids[i], (cell, i))
    return list(first.values())[:most]


def _shown(group: str, cell: ScoredCell, i: int) -> Shown:
    assert cell.facts
    trace = cell.facts.cell.read(cell.ids[i])
    item, pieces, stretches = trace.item, trace.pieces(), _stretches(trace)
    tokens = np.concatenate([np.arange(start, end) for start, end in stretches])
    names = ("ulens", "a_cone", "think_entropy")
    scores = ", ".join(f"{name} {cell.scores[name][i]:.3g}" for name in names)
    remarks = ""
    if trace.forced:
        remarks += f". Its thinking was ended for it after {trace.forced.start:,} tokens"
    if np.isnan(trace.coordinates).any():
        remarks += ". Only the read-out has a colour: run with reread=True for the other tokens"
    return Shown(
        group=group,
        label=shortened(item.question, 90),
        facts=f"{cell.name}, item {item.id}: {len(pieces):,} tokens, {scores}{remarks}",
        right=not cell.wrong[i],
        question=shortened(item.with_options, _MOST_CHARACTERS),
        gold=shortened(item.gold or "; ".join(item.aliases), 300),
        answer=shortened(trace.answer, _MOST_CHARACTERS),
        pieces=[pieces[t] for t in tokens],
        total=len(pieces),
        positions=stretches,
        readout=trace.readout,
        signals=_signals(trace, tokens),
    )


def _stretches(trace: Trace) -> list[tuple[int, int]]:
    """All of a trace or, if it is too long, its opening and the stretch around the read-out."""
    total, rest = len(trace.token_ids), MOST_TOKENS - _OPENING_TOKENS
    end = min(total, trace.readout + _OPENING_TOKENS)
    if end <= MOST_TOKENS:
        return [(0, min(total, MOST_TOKENS))]
    return [(0, _OPENING_TOKENS), (end - rest, end)]


def _signals(trace: Trace, tokens: Ints) -> str:
    coordinates = trace.coordinates[tokens]
    columns = [100 * category_shares(coordinates), 90 * cone_norm(coordinates)]
    values = np.column_stack([*columns, 20 * trace.entropy[tokens]])
    packed = np.nan_to_num(values).round().clip(0, 255).astype(np.uint8)
    return base64.b64encode(packed.tobytes()).decode()
