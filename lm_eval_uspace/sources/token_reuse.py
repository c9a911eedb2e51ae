"""Start a job from the tokens of an earlier run that had another budget, block or basis.

Under the same seed and sampling, the job would generate the same tokens as the earlier run, up to
the point where a budget makes the two differ. So `TokenReuse` gives the job those tokens, and also
their signals if they are still valid. The earlier run's files are never changed.

Tokens come from a finished trace, or from a *stash*. A stash is a file of tokens that were
generated but not yet replayed, and so have no signals.

`job.finish` says why an answer ended, such as "stop" or "length". It is None until then.
"""

from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.engine.job import Job, stash_key
from lm_eval_uspace.sources.fill import lacks_coordinates
from lm_eval_uspace.sources.jobs import encode_prompt, new_job
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest, ReusePlan, ReusePolicy
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Floats32, Trace


class TokenReuse(ReusePolicy):
    """The reuse policy for local weights, which can replay or continue stored tokens."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether a trace that this run already holds can serve as the request's answer."""
        # The option `reread=True` asks for every token's coordinates, even at the cost of a replay.
        if self.recorder.spec.options.reread and lacks_coordinates(trace):
            return False
        return trace.prompt_ids.tolist() == encode_prompt(self.recorder, setup, request)

    def plan(self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]) -> ReusePlan | None:
        """Return a plan to start from the best cell that holds tokens for the request, if any."""
        assert request.cell  # Reuse is planned only for requests whose answers are stored.
        # This job is never run. It only shows how much of the answer the stored tokens supply.
        # `give_tokens` leaves the job unchanged when it returns False, so the loop can reuse it.
        job = new_job(self.recorder, setup, request)
        for cell in _rank_cells(cells, request.cell.run, request.item):
            if not self.give_tokens(job, request, cell):
                continue
            if job.has_all_signals:  # This also implies that the answer has ended.
                return ReusePlan(cell, "copy", self.recorder.trace(job, request))
            return ReusePlan(cell, "replay" if job.finish else "continue")
        return None

    def give_tokens(self, job: Job, request: AnswerRequest, cell: Cell) -> bool:
        """Give the job the cell's trace or stash for the request. Return whether one was usable."""
        assert request.cell  # The cell in which the new answer will be stored.
        reread = self.recorder.spec.options.reread
        return _reuse_tokens(job, request.item, cell, request.cell.run, reread=reread)


def _rank_cells(cells: Sequence[Cell], run: RunFolder, item: Item) -> list[Cell]:
    """Sort cells by how much `run` can reuse from them for this item, best first.

    The run's own cells come first. They may hold a stash from an interrupted command, or a trace
    that needs a replay. Next come cells with the same budgets, whose answers need no cutting or
    continuing. The rest are sorted by how many tokens their budgets let this run use. Ties go to a
    cell with the same block, and then to one with the same basis.

    The ranking looks only at settings, and never at whether a stored answer is finished. In half
    precision, two runs can generate different answers from the same seed. Preferring the finished
    answer would then bias the new run towards short answers.
    """
    wanted = run.settings
    wanted_budget = wanted.budget(item.kind)

    def priority(cell: Cell) -> tuple[int, ...]:
        stored = cell.run.settings
        stored_budget = stored.budget(item.kind)
        same_think_budget = stored.think_budget == wanted.think_budget
        if stored.think_budget is None or same_think_budget:
            usable_tokens = stored_budget
        else:  # The earlier run forced the marker at a position where this run would not.
            usable_tokens = stored.think_budget
        return (
            cell.run is run,
            same_think_budget and stored_budget == wanted_budget,
            min(usable_tokens, wanted_budget),
            stored.block == wanted.block,
            stored.basis == wanted.basis,
        )

    return sorted(cells, key=priority, reverse=True)


def _reuse_tokens(job: Job, item: Item, cell: Cell, run: RunFolder, *, reread: bool) -> bool:
    """Give the job the cell's tokens that it would have generated itself, and their signals.

    Args:
        job: A job with no tokens yet.
        item: The item that the job answers.
        cell: The earlier cell.
        run: The run that the job is for.
        reread: Whether to require coordinates for every token, and not only for the read-out.

    Returns:
        Whether the cell has a trace or a stash that the job can start from.
    """
    trace = cell.find(item.id)
    # An equal prompt is not enough, because the item's kind decides the budget and stop strings.
    if trace and trace.item.kind == item.kind and trace.prompt_ids.tolist() == job.prompt_ids:
        _push_tokens(job, trace.token_ids.tolist(), trace)
        # If the blocks differ, the job needs a replay anyway, which recomputes all signals.
        if cell.run.block == run.block:
            _copy_signals(job, trace, basis=run.basis, trace_basis=cell.run.basis, reread=reread)
        return True

    # A stash does not record which tokens were forced. It is therefore usable only if its run
    # forces nothing, or has this run's `forced_closing`: the same text at the same `think_budget`.
    stored = cell.run.settings
    may_hold_forced_tokens = stored.think_budget is not None
    if may_hold_forced_tokens and stored.forced_closing != run.settings.forced_closing:
        return False
    key = stash_key(job.prompt_ids, job.sampling_seed, stored.budget(item.kind))
    # A stash is stored as the artifact "generated". It is read only if it was saved with this key.
    stash = cell.artifact("generated", item.id, key).read()
    if not stash:
        return False
    _push_tokens(job, stash["tokens"], trace=None)
    return True


def _push_tokens(job: Job, tokens: list[int], trace: Trace | None) -> None:
    """Append stored tokens to the job until it ends, or would have written something else.

    `trace` is the trace that the tokens are from, or None if they are from a stash.
    """
    forced_in_trace = trace.forced if trace else range(0)
    for index, token in enumerate(tokens):
        if job.finish:
            break
        # `job.tokens_to_force` holds the tokens that the job's own `think_budget` forces next.
        if job.tokens_to_force and token != job.tokens_to_force[0]:
            break  # This run forces the marker here, and the earlier one went on thinking.
        if not job.tokens_to_force and index in forced_in_trace:
            break  # The earlier run forced this token, and this one lets the model choose.
        job.push(token)
    if len(job.tokens) != len(tokens):
        return

    # The job took all the tokens. Set the two endings that `job.push` cannot see in a token.
    if trace and trace.finish == "non_finite":  # The logits became NaN or infinite.
        job.finish = "non_finite"
    elif not tokens:  # vLLM can return an answer with no tokens, which counts as a normal stop.
        job.finish = "stop"
    if trace and job.finish:
        job.known_token_texts = trace.pieces()  # This saves decoding each token again.


def _copy_signals(
    job: Job, trace: Trace, *, basis: Floats32 | None, trace_basis: Floats32 | None, reread: bool
) -> None:
    """Give the job the trace's signals for its tokens, unless the job needs a replay anyway.

    `basis` is that of the job's run, and `trace_basis` that of the trace's run. Each has the shape
    [hidden size, 4], or is None if its run has no basis.
    """
    n_tokens = len(job.tokens)
    # The four signals of each token, in the order in which `set_signals` takes them.
    columns = (trace.logprob, trace.entropy, trace.mean_logprob, trace.top_logprob)
    signals = np.stack(columns, axis=1)[:n_tokens]  # [tokens, 4 signals]
    coordinates = trace.coordinates[:n_tokens].copy()  # [tokens, 4 directions of the basis]
    # The trace stores the hidden state of only one token, at the index `trace.readout`. That state
    # is of no use if the job reads out elsewhere, or has not yet reached its read-out token.
    state = trace.state if job.readout == trace.readout else None

    if basis is None:
        # This run stores no coordinates. We fill in 0, because NaN could trigger a needless replay.
        coordinates[:] = 0
    elif trace_basis is None or not np.array_equal(basis, trace_basis):
        # The stored coordinates do not belong to this run's basis. Only the read-out's can be
        # recomputed, from its hidden state.
        coordinates[:] = np.nan
        is_empty_answer = n_tokens == 0  # Its `readout` is 0, but `coordinates` has no row 0.
        if state is not None and not is_empty_answer:
            coordinates[trace.readout] = state @ basis

    if _needs_replay(job, signals, coordinates, state, reread=reread):
        return
    if not job.finish:
        # The engine records a token's signals when it samples the token, but its coordinates only
        # when it feeds the token back to the model. It continues by feeding the last token, so the
        # job must not have that token's coordinates yet.
        coordinates = coordinates[:-1]
    job.set_signals(signals, coordinates, state)


def _needs_replay(
    job: Job, signals: Floats32, coordinates: Floats32, state: Floats32 | None, *, reread: bool
) -> bool:
    """Return whether the stored numbers lack something that a replay of the job would supply."""
    if job.finish == "non_finite":  # A replay cannot fix logits that are NaN or infinite.
        return False
    if not np.isfinite(signals).all():
        return True
    # A trace is usable without all its coordinates, so missing ones do not always cause a replay.
    if np.isnan(coordinates).any():
        if reread:  # The user asked for every token's coordinates.
            return True
        if not job.finish:  # A replay costs little, since continuing reads all the tokens anyway.
            return True
    if state is None:
        # The job needs the state only if it has reached its read-out token.
        return job.readout is not None
    return bool(np.isnan(state).any())
