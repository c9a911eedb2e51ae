"""Answers that were found in files, into run folders."""

import logging
from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from lm_eval_uspace.analysis.read.from_logs import log_files
from lm_eval_uspace.data.tasks import Tasks
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.grading.task_verdicts import FIRST, verdict_slot
from lm_eval_uspace.model.options import Options, refuse_unknown
from lm_eval_uspace.model.sampling import stop_strings
from lm_eval_uspace.scores.single_pass import absence_sentences, absent_scores
from lm_eval_uspace.sources.chat.answers import Answer, Tracer, WithoutWeights
from lm_eval_uspace.sources.chat.reading import Reading
from lm_eval_uspace.sources.files.from_completions import TASK, read_completions
from lm_eval_uspace.sources.files.from_samples import read_samples
from lm_eval_uspace.sources.files.from_traces import read_traces
from lm_eval_uspace.sources.files.saved import (
    COMPLETIONS,
    SAMPLES,
    TRACES,
    Found,
    json_files,
    records,
)
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.slot import Slot

if TYPE_CHECKING:
    from lm_eval_uspace.sources.recorder import Recorder

logger = logging.getLogger(__name__)

SHELF = "imported"
_WITHOUT_WEIGHTS = ("thinking", "think_end_token")


def find_answers(paths: Sequence[Path], tasks: Tasks, seed: int) -> list[Found]:
    """Each model, task and seed once, with each of its answers once."""
    found: list[Found] = []
    for path in paths:
        if not path.exists():
            raise UspaceError(f"There is no {path}. Name a file of generations, or their folder.")
        if logs := log_files(path):
            found += [one for one in read_samples(logs, seed) if tasks.only in (None, one.task)]
            continue
        for file in json_files(path):
            lines = records(file)
            if not (first := next(lines, None)):
                continue
            if "gen_ids" in first[1]:
                found.append(read_traces(file, chain([first], lines), tasks))
            else:
                found += read_completions(file, chain([first], lines), tasks, seed)
    merged: dict[str, Found] = {}
    for one in found:
        key = digest(
            [
                one.kind,
                one.model,
                one.task,
                one.seed,
                astuple(one.item_set),
                one.gen_kwargs,
                one.model_args,
            ]
        )
        merged.setdefault(key, replace(one, answers=[])).answers += one.answers
    if not any(one.answers for one in merged.values()):
        raise UspaceError(
            f"There is no answer to import in {', '.join(map(str, paths))}. Name the authors' "
            "trace files, saved chat completions, or logged samples of a generative task."
        )
    return [replace(one, answers=_once_each(one.answers)) for one in merged.values()]


class Importer:
    """`model_args` are the user's. With `pretrained`, here or in a file, there is a replay."""

    def __init__(
        self, root: Path, tasks: Tasks, model_args: Json, gen_kwargs: Json, system: str | None
    ) -> None:
        self.root, self.tasks, self.gen_kwargs, self.system = root, tasks, gen_kwargs, system
        self.model_args = dict(model_args)
        if "replay" in self.model_args:  # As `uspace-api` names the weights.
            self.model_args["pretrained"] = self.model_args.pop("replay")
        if "think_budget" in model_args or "think_budget" in gen_kwargs:
            raise UspaceError("Finished answers cannot be forced to end. Drop think_budget.")
        self._recorders: dict[str, Recorder] = {}

    def prepare(self, found: Found) -> tuple[Found, Tracer]:
        """Raises what can be known without the weights, before anything is written."""
        engine = {"name": "import", "of": found.kind, "model": found.model}
        options = Options(**{k: v for k, v in self.model_args.items() if k in _WITHOUT_WEIGHTS})
        marker = options.think_end_token if isinstance(options.think_end_token, str) else None
        reading = Reading(options.thinking, marker, verbatim=found.kind == SAMPLES)
        stops = stop_strings(self.gen_kwargs.get("until"))
        found = replace(
            found, answers=[replace(a, stops=stops[a.item.kind]) for a in found.answers]
        )
        if "pretrained" in self.model_args or found.kind == TRACES:
            return self._with_weights(found, engine, reading)
        refuse_unknown(
            self.model_args, (*_WITHOUT_WEIGHTS, "pretrained", "run_dir"), "--model_args"
        )
        refuse_unknown(self.gen_kwargs, ["until"], "--gen_kwargs, without weights")
        settings = {"engine": engine, "thinking": [options.thinking, marker], "stop_strings": stops}
        return found, WithoutWeights(found.model, settings, reading)

    def _with_weights(self, found: Found, engine: Json, reading: Reading) -> tuple[Found, Tracer]:
        # Imported here, since without weights no torch is needed.
        from lm_eval_uspace.sources.chat.replay import Replaying
        from lm_eval_uspace.sources.files.setups import import_setup, replayable
        from lm_eval_uspace.sources.recorder import Recorder

        own = {k: v for k, v in found.model_args.items() if v is not None}
        if self.model_args.get("pretrained", found.model) != found.model:
            own.pop("revision", None)  # It is a commit of the repository that the file names.
        args = own | self.model_args
        if (key := digest([engine, args])) not in self._recorders:
            self._recorders[key] = Recorder("import", engine=engine, **args)
        recorder = self._recorders[key]
        setup = import_setup(found, recorder.spec, self.gen_kwargs, self.system)
        tracer = Replaying(recorder, setup, reading)
        found = replace(found, answers=[replayable(one, found, setup) for one in found.answers])
        for answer in found.answers:
            tracer.job(answer)
        return found, tracer

    def save(self, found: Found, tracer: Tracer) -> tuple[Run, str]:
        """Returns the run, and what happened in words."""
        for recorder in self._recorders.values():
            if recorder is not getattr(tracer, "recorder", None):
                recorder.unload()
        run = tracer.open_run(self.root)
        cell = self._cell(run, found)
        new = {one.item.id: one for one in found.answers if _is_new(one, cell)}
        if new or not (cell.path / "cell.json").exists():
            cell.plan(one.item.id for one in found.answers)
        absent: dict[str, str] = {}
        retokenised = done = 0
        for trace in tracer.traces(run, cell, new.values()):
            if verdicts := found.verdicts.get(trace.item_id):
                slot = verdict_slot(cell, trace.item_id, trace.answer)
                slot.write({"id": trace.item_id, "verdicts": verdicts})
            _slot(cell, new[trace.item_id]).write({"id": trace.item_id})
            cell.write(trace)
            absent |= absent_scores(trace)
            retokenised, done = retokenised + trace.retokenised, done + 1
        if done < len(new):
            raise UspaceError(
                f"{len(new) - done:,} answers did not fit in memory. The rest are saved: free "
                "some, or add parallelize=True, and run the same command again."
            )
        said = [
            f"{found.task}, seed {found.seed}: {done:,} imported, "
            f"{len(found.answers) - done:,} already there."
        ]
        if retokenised:
            said.append(
                f"{retokenised:,} came as text and were tokenised again, and are marked so."
            )
        return run, " ".join([*said, *absence_sentences(absent)])

    def _cell(self, run: Run, found: Found) -> Cell:
        if found.kind == SAMPLES:
            return run.cell(
                found.task,
                found.seed,
                found.item_set,
                self.tasks.grading if "," in self.tasks.grading else FIRST,
            )
        cell = run.cell(
            found.task, found.seed, found.item_set, self.tasks.grading, self.tasks.chosen_by
        )
        if found.kind == COMPLETIONS and found.task == TASK:
            size = len(cell.planned() | {one.item.id for one in found.answers})
            return replace(cell, items=replace(cell.items, size=size))
        return cell


def _key(answer: Answer) -> str:
    own = answer.completion
    return digest([own.content, own.reasoning, own.finish, list(own.token_ids or ()), own.logprob])


def _slot(cell: Cell, answer: Answer) -> Slot:
    return cell.slot(SHELF, answer.item.id, _key(answer))


def _once_each(answers: list[Answer]) -> list[Answer]:
    first: dict[str, Answer] = {}
    for answer in answers:
        other = first.setdefault(answer.item.id, answer)
        if other is not answer and _key(other) != _key(answer):
            raise UspaceError(
                f"{answer.where}: item {answer.item.id} has another answer at {other.where}. "
                "Import them apart, each with its own --seed. Nothing was imported."
            )
    return list(first.values())


def _is_new(answer: Answer, cell: Cell) -> bool:
    slot = _slot(cell, answer)
    if slot.read():
        return cell.recover(answer.item, None) is None
    if cell.trace_path(answer.item.id).exists() and slot.path.exists():
        raise UspaceError(
            f"{answer.where}: {cell.path} has another answer to item {answer.item.id}, which is "
            "kept. Import this one with another --seed, or another run_dir in --model_args."
        )
    return True
