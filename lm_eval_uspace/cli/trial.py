"""The trial of `uspace check --run`: answer a few real items, and estimate the whole run from them.

The items go through the same code as in a real run, into a temporary folder. The result is a set
of facts to print: the answers' statuses, the speed, the memory, and how long the run would take.

Our own decode loop computes the signals while it generates. With vLLM or a server, the signals
come from a replay afterwards, if there are local weights. A *row* is one answer in a batch.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.grading.grader import Grader, open_cell
from lm_eval_uspace.model.engine.decode import max_batch_rows
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.self_test import choose_decoding_mode
from lm_eval_uspace.model.kernels import missing_kernels
from lm_eval_uspace.model.memory import rows_that_fit
from lm_eval_uspace.scores.baselines.method import baselines
from lm_eval_uspace.scores.baselines.samples import DEFAULT_SAMPLES
from lm_eval_uspace.scores.compute import absence_sentences, absent_score_reasons
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import DEFAULT_SEED, Source
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.formatting import join_with_and
from lm_eval_uspace.utils.grouping import group_by

TRIAL_BUDGET = 2048
"""The budget of a trial, in tokens.

At 20 tokens a second, this many take under two minutes. The paper's 65,536 would take an hour.
"""


class TrialResult(NamedTuple):
    """The answers of a trial."""

    traces: list[Trace]
    statuses: Counter[str]
    seconds: float
    """The time that answering took, with any replay."""


class BatchCapacity(NamedTuple):
    """How many answers a real run would generate at once."""

    rows: int
    description: str


def trial_facts(
    source: Source, setup: Setup, tasks: Sequence[TaskItems], limit: int, *, whole_budget: bool
) -> dict[str, str]:
    """Answer `limit` items of each task, and return the facts to print, as {label: text}.

    Args:
        source: What gives the answers.
        setup: The setup of the real run.
        tasks: The tasks of the real run, with all their items.
        limit: How many items of each task to answer.
        whole_budget: Whether to use the real run's budget, and not `TRIAL_BUDGET`. The caller
            passes True if the user has set a budget, as with `max_gen_toks=N`.
    """
    trial_setup = setup if whole_budget else _with_trial_budget(setup)
    source_name = source.engine.name  # "hf" for our decode loop, "vllm", or "api" for a server.
    uses_our_loop = source_name == "hf"
    result = _run_trial(source, trial_setup, tasks, limit, uses_our_loop=uses_our_loop)
    traces = result.traces

    facts = {"statuses": _describe_statuses(result, setup)}
    speed = _count_tokens(traces) / result.seconds
    facts["speed"] = f"{speed:,.1f} tokens a second, on {len(traces)} answers at once"
    if source_name == "vllm":
        facts["speed"] += ", with vLLM's start and the replay"
    absence_reasons: dict[str, str] = {}
    for trace in traces:
        absence_reasons.update(absent_score_reasons(trace))
    if absence_reasons:
        facts["scores"] = " ".join(absence_sentences(absence_reasons))

    # By default, assume that the real run has the same batch size as the trial.
    rows_in_real_run = len(traces)
    replay_seconds = 0.0
    if isinstance(source, WeightsSource):  # The source has local weights, to generate or to replay.
        recorder = source.recorder
        facts["peak memory"] = _describe_peak_memory(recorder.device)
        facts["missing kernels"] = ", ".join(missing_kernels(recorder.spec.config)) or "none"
        if source_name != "api":  # A server's batch size does not depend on this machine's memory.
            capacity = _batch_capacity(recorder, setup, traces, uses_our_loop=uses_our_loop)
            facts["rows that fit"] = capacity.description
            rows_in_real_run = capacity.rows
        # Time a replay even if the run needs none, because the baselines' estimates build on it.
        replay_seconds = _time_replay(recorder, trial_setup, traces)

    generation_seconds = result.seconds
    if not uses_our_loop:
        # Subtract the time of the trial's replay, if it had one. Both timings are noisy and the
        # difference could be negative, so at least a tenth of the time counts as generation.
        generation_seconds = max(result.seconds - replay_seconds, result.seconds / 10)
    return facts | _estimates(
        setup,
        traces,
        task_sizes={task.name: len(task.items) for task in tasks},
        generation_seconds=generation_seconds,
        replay_seconds=replay_seconds,
        batch_share=len(traces) / rows_in_real_run,
        uses_our_loop=uses_our_loop,
    )


def _with_trial_budget(setup: Setup) -> Setup:
    """Return the setup with each budget capped at `TRIAL_BUDGET` plus any `think_budget`."""
    generation = setup.generation
    # The budget covers the thinking too, so leave room for an answer after `think_budget` tokens.
    cap = TRIAL_BUDGET + (generation.think_budget or 0)
    budgets = {kind: min(budget, cap) for kind, budget in generation.budgets.items()}
    return setup.with_generation(budgets=budgets)


def _run_trial(
    source: Source, setup: Setup, tasks: Sequence[TaskItems], limit: int, *, uses_our_loop: bool
) -> TrialResult:
    """Answer and grade the first `limit` items of each task in a temporary run folder."""
    with tempfile.TemporaryDirectory(prefix="uspace-check-") as folder:
        run = open_run(Path(folder), source, source.settings(setup))
        if uses_our_loop and isinstance(source, WeightsSource):  # `isinstance` is only for mypy.
            # Load the weights and run the engine's self-test now, so that they are not timed.
            choose_decoding_mode(source.recorder.runner)
        items_by_cell = {}
        for task in tasks:
            # `grading=None` selects the default rule. The trial only counts statuses, so it does
            # not need a judge, even if the real run uses one.
            cell = open_cell(run, replace(task, grading=None), DEFAULT_SEED)
            items_by_cell[cell] = task.items[:limit]

        started = time.perf_counter()
        fill(source, setup, run, items_by_cell)
        seconds = time.perf_counter() - started

        store = VerdictStore([run])
        traces = []
        statuses: Counter[str] = Counter()
        for cell in items_by_cell:
            for trace in cell.traces():
                traces.append(trace)
                statuses[Grader([cell], store).verdict(cell, trace).status] += 1
    return TrialResult(traces, statuses, seconds)


def _describe_statuses(result: TrialResult, setup: Setup) -> str:
    """Describe how many answers have each status, and how many hit only the trial's lower budget.

    `setup` is the setup of the real run.
    """
    text = ", ".join(f"{count} {status}" for status, count in result.statuses.most_common())
    # The `finish` "length" means that the answer reached its budget.
    truncated = [trace for trace in result.traces if trace.finish == "length"]
    n_cut_by_trial = sum(len(trace.token_ids) < _budget(setup, trace) for trace in truncated)
    if n_cut_by_trial:
        text += (
            f". {n_cut_by_trial} were cut off by this trial's shorter budget. To change it, "
            "pass --gen_kwargs max_gen_toks=N"
        )
    return text


def _time_replay(recorder: Recorder, setup: Setup, traces: list[Trace]) -> float:
    """Replay the answers once, and return the seconds that it took."""
    jobs = []
    for trace in traces:
        if not trace.is_void and len(trace.token_ids) > 0:
            prompt_ids = trace.prompt_ids.tolist()
            jobs.append(recorder.job_for_replay(setup, prompt_ids, trace.token_ids.tolist()))
    # Getting the runner for teacher-forced passes may load the weights, which must not be timed.
    runner = recorder.forced_runner
    started = time.perf_counter()
    list(replay(runner, jobs))
    return time.perf_counter() - started


def _batch_capacity(
    recorder: Recorder, setup: Setup, traces: list[Trace], *, uses_our_loop: bool
) -> BatchCapacity:
    """Work out how many rows fit in memory if the answers have the trial's mean length.

    The description also says how many fit if every answer uses its full budget.
    """
    runner = recorder.runner
    # The engine's self-test sets `mode` to "batched" if batches give the right numbers for this
    # model. It is None if that test has not run, as with vLLM. Batching is then assumed to work.
    if runner.mode not in (None, "batched"):
        return BatchCapacity(1, "1, as batched decoding does not work for this model")
    # `rows_at_length(n)` is the number of rows of n tokens each that fit in memory.
    rows_at_length = rows_that_fit(runner.row_bytes)
    max_rows = max_batch_rows(runner)
    longest_prompt = max(len(trace.prompt_ids) for trace in traces)
    mean_answer_length = sum(len(trace.token_ids) for trace in traces) / len(traces)
    typical_length = longest_prompt + round(mean_answer_length)
    longest = longest_prompt + max(_budget(setup, trace) for trace in traces)

    rows = rows_at_length(typical_length)
    text = (
        f"{rows:,} rows of {typical_length:,} tokens, "
        f"or {rows_at_length(longest):,} rows of {longest:,} tokens"
    )
    if uses_our_loop:
        return BatchCapacity(min(max_rows, rows), f"{text}; a batch takes at most {max_rows}")
    return BatchCapacity(rows, f"{text} (estimated for transformers; vLLM logs its actual number)")


def _describe_peak_memory(device: str) -> str:
    """Describe the most memory that was used so far, on the host and on each GPU."""
    if sys.platform == "win32":
        peak_bytes = psutil.Process().memory_info().peak_wset
    else:
        import resource  # Windows does not have this module.

        bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # Linux reports kibibytes.
        own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        child_peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss  # Such as vLLM's.
        peak_bytes = bytes_per_unit * max(own_peak, child_peak)
    text = f"{peak_bytes / 1e9:.2f} GB on the host"
    if device.startswith("cuda"):
        for index in range(torch.cuda.device_count()):
            gpu_bytes = torch.cuda.max_memory_allocated(index)
            if gpu_bytes:
                text += f", {gpu_bytes / 1e9:.2f} GB on cuda:{index} in this process"
    return text


def _estimates(
    setup: Setup,
    traces: list[Trace],
    task_sizes: dict[str, int],
    generation_seconds: float,
    replay_seconds: float,
    batch_share: float,
    uses_our_loop: bool,
) -> dict[str, str]:
    """Estimate the time of the whole run, of a replay and of each baseline, from the trial's times.

    Each estimate is an array of [low, high] seconds, under two sets of assumptions:

    - Low: each truncated answer was about to end, and a full batch takes no longer than the trial's
      small batch.
    - High: each truncated answer would reach the real run's budget, and a larger batch generates no
      more tokens a second.

    The range also allows for the sampling error in the answers' mean length.

    Args:
        setup: The setup of the real run.
        traces: The trial's answers.
        task_sizes: The number of items in the real run, by task.
        generation_seconds: The time that the trial spent generating.
        replay_seconds: The time of one replay of the trial's answers, or 0 without local weights.
        batch_share: The trial's batch size, divided by the real run's batch size.
        uses_our_loop: Whether our decode loop generates, so that the run needs no replay.
    """
    # How many times more tokens the real run generates than the trial, as [low, high].
    token_ratio = _tokens_in_real_run(setup, traces, task_sizes) / _count_tokens(traces)
    # A batch ten times the trial's needs a tenth of the time per token at best: [0.1, 1].
    batching_factor = np.array([min(1, batch_share), 1])
    generation_time = generation_seconds * token_ratio * batching_factor
    replay_time = replay_seconds * token_ratio
    run_time = generation_time if uses_our_loop else generation_time + replay_time

    n_items = sum(task_sizes.values())
    facts = {"whole run": f"{_format_range(run_time)} for {n_items:,} items and one seed"}
    if batch_share < 1:
        facts["whole run"] += (
            ". On a GPU, expect the shorter time, since a larger batch is hardly slower"
        )
    can_replay = replay_seconds > 0
    if can_replay and uses_our_loop:
        facts["replay"] = f"none is needed; one would take {_format_range(replay_time)}"
    elif can_replay:
        facts["replay"] = f"{_format_range(replay_time)}, included in the time of the whole run"

    # A baseline either samples further answers, or makes some passes over the stored ones.
    sampling_names = []
    costs = []
    for name, method in baselines().items():
        if method.needs_samples:
            sampling_names.append(name)
        elif can_replay:
            # `passes` is the number of forward passes per item. A pass takes as long as a replay.
            costs.append(f"{name} {_format_range(method.passes * replay_time)}")
    sampling_time = _format_range(DEFAULT_SAMPLES * run_time)  # One more run per sampled answer.
    costs.append(f"{sampling_time} for the samples that {join_with_and(sampling_names)} share")
    costs.append("these times exclude any second model that a baseline uses to compare answers")
    facts["baselines"] = "; ".join(costs)
    return facts


def _tokens_in_real_run(
    setup: Setup, traces: list[Trace], task_sizes: dict[str, int]
) -> np.ndarray:
    """Estimate how many tokens the real run would generate, as [low, high]."""
    total = np.zeros(2)
    for task, task_traces in group_by(traces, lambda trace: trace.task).items():
        lengths = np.array([len(trace.token_ids) for trace in task_traces])
        budgets = np.array([_budget(setup, trace) for trace in task_traces])
        is_truncated = [trace.finish == "length" for trace in task_traces]
        longest_possible = np.where(is_truncated, budgets, lengths)
        # The mean of a few answers is noisy, so widen the range by two standard errors each way.
        margin = 2 * lengths.std() / np.sqrt(len(task_traces))
        mean_length_range = [lengths.mean() - margin, longest_possible.mean() + margin]
        total += task_sizes[task] * np.clip(mean_length_range, 1, budgets.max())
    return total


def _count_tokens(traces: list[Trace]) -> int:
    """Return the number of generated tokens, but at least 1, so that one can divide by it."""
    return max(1, sum(len(trace.token_ids) for trace in traces))


def _budget(setup: Setup, trace: Trace) -> int:
    """Return the setup's budget for a trace's item. It depends on the kind of question."""
    return setup.generation.budgets[trace.item.kind]


def _format_range(seconds: np.ndarray) -> str:
    """Format [low, high] seconds, as in "5 minutes to 3 hours". Equal ends are given once."""
    low = _format_duration(seconds[0])
    high = _format_duration(seconds[1])
    return low if low == high else f"{low} to {high}"


def _format_duration(seconds: float) -> str:
    """Format a time in the largest unit that gives at least 2: "90 minutes", but "3 hours"."""
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
