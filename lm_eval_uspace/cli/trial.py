"""`uspace check --run`: a few real items along a run's own path, and what they say of the rest."""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch

from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.grading.grader import Grader, open_cell
from lm_eval_uspace.model.engine.decode import most_rows
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.self_test import choose_mode
from lm_eval_uspace.model.kernels import missing_kernels
from lm_eval_uspace.model.memory import rows_that_fit
from lm_eval_uspace.scores.baselines.method import baselines
from lm_eval_uspace.scores.baselines.samples import USUAL_SAMPLES
from lm_eval_uspace.scores.registry import absence_sentences, absent_scores
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import DEFAULT_SEED, Source
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.formatting import join_with_and
from lm_eval_uspace.utils.grouping import group_by

# At 20 steps a second this takes under two minutes, where the paper's budget would take an hour.
TRIAL_BUDGET = 2048


def trial_facts(
    source: Source, setup: Setup, tasks: Sequence[TaskItems], limit: int, *, whole_budget: bool
) -> dict[str, str]:
    """Answer `limit` items of each task in a temporary folder, and say what that shows."""
    tried, recorder = setup if whole_budget else _shortened(setup), source.recorder
    is_local = source.engine.name == "hf"
    with tempfile.TemporaryDirectory(prefix="uspace-check-") as folder:
        run = open_run(Path(folder), source, source.settings(tried))
        if recorder and is_local:
            choose_mode(recorder.runner)  # Loading and the self-test are no part of the speed.
        # The trial's statuses need no judge.
        wanted = {
            open_cell(run, replace(t, grading=None), DEFAULT_SEED): t.items[:limit] for t in tasks
        }
        started = time.perf_counter()
        fill(source, tried, run, wanted)
        seconds = time.perf_counter() - started
        answers = [(cell, trace) for cell in wanted for trace in cell.traces()]
        store, traces = VerdictStore([run]), [trace for _, trace in answers]
        statuses = Counter(Grader([c], store).verdict(c, trace).status for c, trace in answers)
    tokens = max(1, sum(len(trace.token_ids) for trace in traces))
    cut = sum(len(t.token_ids) < _budget(setup, t) for t in traces if t.finish == "length")
    facts = {"statuses": ", ".join(f"{n} {status}" for status, n in statuses.most_common())}
    if cut:
        facts["statuses"] += (
            f". {cut} only reached this trial's budget; --gen_kwargs max_gen_toks=N sets another"
        )
    facts["speed"] = f"{tokens / seconds:,.1f} tokens a second, on {len(traces)} answers at once"
    if source.engine.name == "vllm":
        facts["speed"] += ", with vLLM's start and the replay"
    if absent := {name: why for trace in traces for name, why in absent_scores(trace).items()}:
        facts["scores"] = " ".join(absence_sentences(absent))
    rows = len(traces)
    if recorder:
        facts["peak memory"] = _peak_memory(recorder.device)
        facts["missing kernels"] = ", ".join(missing_kernels(recorder.spec.config)) or "none"
    if recorder and source.engine.name != "api":
        facts["rows that fit"], rows = _rows(recorder, setup, traces, is_local=is_local)
    sizes = {task.name: len(task.items) for task in tasks}
    reading = _reading_seconds(recorder, tried, traces) if recorder else 0.0
    # Elsewhere than in our own loop, the trial's time includes its replay.
    writing = max(seconds - reading * (not is_local), seconds / 10)
    return facts | _estimates(setup, traces, sizes, writing, reading, len(traces) / rows, is_local)


def _reading_seconds(recorder: Recorder, setup: Setup, traces: list[Trace]) -> float:
    """The time of one replay of these answers."""
    whole = [trace for trace in traces if not trace.is_void and len(trace.token_ids)]
    jobs = [
        recorder.finished_job(setup, t.prompt_ids.tolist(), t.token_ids.tolist()) for t in whole
    ]
    runner, started = recorder.reader, time.perf_counter()
    list(replay(runner, jobs))
    return time.perf_counter() - started


def _estimates(
    setup: Setup,
    traces: list[Trace],
    sizes: dict[str, int],
    writing: float,
    reading: float,
    batch_share: float,
    is_local: bool,
) -> dict[str, str]:
    """The times of a whole run, from the trial's `writing` and `reading` seconds.

    At the low end, an answer that the trial cut off was about to end, and a full batch is as fast
    as the trial's. At the high end, it runs to the real budget, and batching gains nothing.
    """
    growth = np.zeros(2)
    for task, own in group_by(traces, lambda trace: trace.task).items():
        seen = np.array([len(trace.token_ids) for trace in own])
        most = [_budget(setup, t) if t.finish == "length" else len(t.token_ids) for t in own]
        # A few answers give the mean length only within about two standard errors.
        margin = 2 * seen.std() / np.sqrt(len(own))
        longest = max(_budget(setup, trace) for trace in own)
        growth += sizes[task] * np.clip([seen.mean() - margin, np.mean(most) + margin], 1, longest)
    growth /= max(1, sum(len(trace.token_ids) for trace in traces))
    generating, one_pass = writing * growth * [min(1, batch_share), 1], reading * growth
    whole = generating + one_pass * (not is_local)
    facts = {"whole run": f"{_span(whole)} for {sum(sizes.values()):,} items and one seed"}
    if batch_share < 1:
        facts["whole run"] += ". A GPU is nearer the first, as further rows cost it little"
    if reading:
        facts["replay"] = (
            f"none is needed; one would take {_span(one_pass)}"
            if is_local
            else f"{_span(one_pass)} of that"
        )
    costs = {
        name: USUAL_SAMPLES * whole if method.sampled else method.passes * one_pass
        for name, method in baselines().items()
        if method.sampled or reading
    }
    sampled = [name for name, method in baselines().items() if method.sampled]
    each = [f"{name} {_span(cost)}" for name, cost in costs.items() if name not in sampled]
    each.append(f"{_span(costs[sampled[0]])} for the samples that {join_with_and(sampled)} share")
    return facts | {"baselines": "; ".join(each) + ", without their helper models"}


def _span(seconds: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(map(_duration, seconds)))


def _shortened(setup: Setup) -> Setup:
    generation = setup.generation
    most = TRIAL_BUDGET + (generation.think_budget or 0)
    budgets = {kind: min(budget, most) for kind, budget in generation.budgets.items()}
    return setup.with_generation(budgets=budgets)


def _budget(setup: Setup, trace: Trace) -> int:
    return setup.generation.budgets[trace.item.kind]


def _mean_length(traces: list[Trace]) -> float:
    return sum(len(trace.token_ids) for trace in traces) / len(traces)


def _rows(
    recorder: Recorder, setup: Setup, traces: list[Trace], *, is_local: bool
) -> tuple[str, int]:
    """In words, and how many a run would have at the length seen here."""
    runner = recorder.runner
    if runner.mode not in (None, "batched"):
        return "1, as batched decoding does not work for this model", 1
    fitting, most = rows_that_fit(runner.row_bytes), most_rows(runner)
    prompt = max(len(trace.prompt_ids) for trace in traces)
    usual = prompt + round(_mean_length(traces))
    longest = prompt + max(_budget(setup, trace) for trace in traces)
    text = f"{fitting(usual):,} of {usual:,} tokens, or {fitting(longest):,} of {longest:,}"
    if not is_local:
        return f"{text}, by transformers' cache; vLLM's own count is in its log", fitting(usual)
    return f"{text}; a batch takes at most {most}", min(most, fitting(usual))


def _peak_memory(device: str) -> str:
    if sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    else:
        import resource

        whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        unit = 1 if sys.platform == "darwin" else 1024
        peak = unit * max(resource.getrusage(one).ru_maxrss for one in whose)
    text = f"{peak / 1e9:.2f} GB on the host"
    for index in range(torch.cuda.device_count()) if device.startswith("cuda") else ():
        if used := torch.cuda.max_memory_allocated(index):
            text += f", {used / 1e9:.2f} GB on cuda:{index} in this process"
    return text


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
