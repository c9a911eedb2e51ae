"""`uspace import`: saved answers as a source, with or without a replay."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lm_eval_uspace.model.options import NO_STEERING, ModelOptions
from lm_eval_uspace.model.sampling import stop_strings
from lm_eval_uspace.sources.chat.reading import UNKNOWN_LENGTH, CompletionReader
from lm_eval_uspace.sources.chat.source import CompletionSource, ItemCompletion
from lm_eval_uspace.sources.files.requests import note_requests
from lm_eval_uspace.sources.files.saved import IMPORTED, SavedAnswers
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, Answers
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import (
    NO_BASIS,
    SAMPLES,
    TRACES,
    BackendInfo,
    GenerationSettings,
    RunSettings,
    Setup,
)
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown
from lm_eval_uspace.utils.files import Json, digest

if TYPE_CHECKING:
    from lm_eval_uspace.sources.recorder import Recorder

_OF_THINKING = ("thinking", "think_end_token")


class FileSource(CompletionSource):
    """One model's saved answers to one task. They are replayed if the weights are named."""

    def __init__(
        self, saved: SavedAnswers, model_args: Json, recorders: dict[str, "Recorder"]
    ) -> None:
        """`recorders` is shared by one command's sources, so that a model is loaded only once."""
        self.saved, self.model = saved, saved.model
        self.answers = {answer.item.id: answer for answer in saved.answers}
        self.engine = BackendInfo("import", {"of": saved.kind, "model": saved.model})
        model_args = dict(model_args)
        self.pop_trust_template(model_args)
        if "think_budget" in model_args:
            raise UspaceError("Finished answers cannot be forced to end. Drop think_budget.")
        options = ModelOptions(**{k: v for k, v in model_args.items() if k in _OF_THINKING})
        self.reader = CompletionReader.of(options.thinking, options.think_end_token)
        if "steer" in model_args:
            raise UspaceError(NO_STEERING)
        if "replay" in model_args:
            raise UspaceError("replay= is for a server. Name the weights with pretrained=.")
        if "pretrained" not in model_args and saved.kind != TRACES:
            refuse_unknown(model_args, (*_OF_THINKING, "pretrained", "run_dir"), "--model_args")
            return
        from lm_eval_uspace.sources.recorder import Recorder  # Only now is torch needed.

        own = {k: v for k, v in saved.model_args.items() if v is not None}
        if model_args.get("pretrained", saved.model) != saved.model:
            own.pop("revision", None)  # It is a commit of the repository that the file names.
        if (key := digest(own | model_args)) not in recorders:
            recorders[key] = Recorder(**own | model_args)
        self.recorder = recorders[key]
        self.model = self.recorder.spec.name

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """How the answers were prompted and stopped, as far as their files and the user say."""
        if "think_budget" in gen_kwargs:
            raise UspaceError("Finished answers cannot be forced to end. Drop think_budget.")
        stops = stop_strings(gen_kwargs.get("until"))
        self.answers = {k: replace(a, stops=stops[a.item.kind]) for k, a in self.answers.items()}
        if self.recorder:
            from lm_eval_uspace.sources.files.with_weights import replay_setup

            return replay_setup(self.saved, self.recorder.spec, gen_kwargs, system)
        refuse_unknown(gen_kwargs, ["until"], "--gen_kwargs, without weights")
        unknown = GenerationSettings(0, 1, 0, budgets={}, stop_strings=stops, stop_tokens=[])
        return Setup(unknown, form="task" if self.saved.kind == SAMPLES else "user")

    def settings(self, setup: Setup) -> RunSettings:
        if self.recorder:
            return super().settings(setup)
        thinking = [self.reader.thinking, self.reader.marker]
        reading = {"thinking": thinking, "stop_strings": setup.generation.stop_strings}
        return RunSettings(self.engine, basis=NO_BASIS, reading=reading)

    def resume(self, run: Run, setup: Setup) -> None:
        super().resume(run, setup)
        note_requests(run, [answer.request for answer in self.saved.answers])

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        answers = [self._answer(setup, request) for request in requests]
        answers = [answer for answer in answers if not answer.completion.is_void]
        if self.recorder:
            from lm_eval_uspace.sources.chat.replay import Replayer

            replayer = Replayer(self.recorder, setup, self.reader)
            for answer in answers:
                replayer.job(answer)
        elif uncounted := [
            one for one in answers if not one.completion.length and self.saved.kind != SAMPLES
        ]:
            raise UspaceError(
                f"{uncounted[0].where}: {UNKNOWN_LENGTH}, with --model_args pretrained=WEIGHTS. "
                "Nothing was imported."
            )

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Nothing could generate an imported answer again, so it is never replaced by another."""
        if request.item.id not in self.answers:  # It failed here, but was imported before.
            return super().accepts(setup, request, cell, trace)
        answer = self._answer(setup, request)
        artifact, own = _slot(cell, answer), request.cell and _slot(request.cell, answer)
        if answer.completion.is_void and not trace.is_void:  # It was sent again since.
            return super().accepts(setup, request, cell, trace)
        if not (artifact.read() and super().accepts(setup, request, cell, trace)):
            if artifact == own and artifact.path.exists() and not trace.is_void:
                raise UspaceError(
                    f"{answer.where}: {cell.path} has another answer to item {answer.item.id}, "
                    "which is kept. Import this one with another --seed, or another run_dir in "
                    "--model_args."
                )
            return False
        if own and own != artifact:  # The trace is about to be copied.
            own.write(self._record(answer.item.id))
        return True

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> Answers:
        known = (request for request in requests if request.item.id in self.answers)
        answers = ((request, self._answer(setup, request)) for request in known)
        for request, trace in self.traces(setup, answers):
            assert request.cell
            if (logged := self.saved.logged.get(trace.item_id)) and logged.verdicts:
                judged = logged.verdicts, logged.predictions
                request.cell.save_task_verdicts(trace.item_id, trace.answer, *judged)
            _slot(request.cell, self._answer(setup, request)).write(self._record(trace.item_id))
            yield request, trace

    def _record(self, item_id: str) -> Json:
        """A log's prompt holds its examples too, so the item alone would not show a repeat."""
        logged = self.saved.logged.get(item_id)
        return {"id": item_id, **({"question": logged.question} if logged else {})}

    def _answer(self, setup: Setup, request: AnswerRequest) -> ItemCompletion:
        answer = self.answers[request.item.id]
        if not self.recorder:
            return answer
        from lm_eval_uspace.sources.files.with_weights import replayable

        return replayable(answer, self.saved, self.recorder.spec, setup)


def answer_key(answer: ItemCompletion) -> str:
    """A hash that tells two answers to one item apart."""
    own = answer.completion
    parts = [own.content, own.reasoning, own.finish, list(own.token_ids or ()), own.logprob]
    return digest(parts + [own.problem] * bool(own.problem))


def _slot(cell: Cell, answer: ItemCompletion) -> Artifact:
    """Where a cell notes which saved answer an item's trace was made from."""
    return cell.artifact(IMPORTED, answer.item.id, answer_key(answer))
