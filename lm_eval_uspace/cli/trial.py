"""`uspace check --run`: a few real items along a run's own path, and what they say of the rest."""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import psutil
import torch

from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.grading.grader import Grader, open_cell
from lm_eval_uspace.model.engine.decode import most_rows
from lm_eval_uspace.model.engine.self_test import choose_mode
from lm_eval_uspace.model.kernels import missing_kernels
from lm_eval_uspace.model.memory import rows_that_fit
from lm_eval_uspace.scores.registry import absence_sentences, absent_scores
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import DEFAULT_SEED, Source
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.verdicts import VerdictStore

# At 20 steps a second this takes under two minutes, where the paper's budget would take an hour.
TRIAL_BUDGET = 2048
Tasks = Mapping[str, tuple[list[Item], ItemSet]]


def trial_facts(
    source: Source, setup: Setup, tasks: Tasks, limit: int, *, whole_budget: bool
) -> dict[str, str]:
    """Answer `limit` items of each task in a temporary folder, and say what that shows."""
    tried, recorder = setup if whole_budget else _shortened(setup), source.recorder
    is_local = source.engine.name == "hf"
    with tempfile.TemporaryDirectory(prefix="uspace-check-") as folder:
        run = open_run(Path(folder), source, source.settings(tried))
        if recorder and is_local:
            choose_mode(recorder.network)  # Loading and the self-test are no part of the speed.
        wanted = {
            open_cell(run, task, DEFAULT_SEED, item_set, None): items[:limit]
            for task, (items, item_set) in tasks.items()
        }
        started = time.perf_counter()
        fill(source, tried, run, wanted)
        seconds = time.perf_counter() - started
        answers = [(cell, trace) for cell in wanted for trace in cell.traces()]
        store, traces = VerdictStore([run]), [trace for _, trace in answers]
        statuses = Counter(Grader([c], store).outcome(c, trace).status for c, trace in answers)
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
    means = {task: _mean_length([t for t in traces if t.task == task]) for task in tasks}
    at_this_speed = sum(len(tasks[task][0]) * means[task] for task in tasks) * seconds / tokens
    at_best = at_this_speed * min(1, len(traces) / rows)
    span = " to ".join(dict.fromkeys(map(_duration, (at_best, at_this_speed))))
    facts["whole run"] = (
        f"{'more than ' if cut else 'roughly '}{span} for "
        f"{sum(len(items) for items, _ in tasks.values()):,} items and one seed"
    )
    if rows > len(traces):
        facts["whole run"] += ". A GPU is nearer the first, as further rows cost it little"
    return facts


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
    network = recorder.network
    if network.mode not in (None, "batched"):
        return "1, as batched decoding does not work for this model", 1
    fitting, most = rows_that_fit(network.row_bytes), most_rows(network)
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
