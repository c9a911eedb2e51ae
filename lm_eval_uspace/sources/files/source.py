"""The source behind `uspace import`, which gives a run the answers that were read from files.

With the model's weights the answers are replayed, which gives every score. Without them, a trace
has only the signals that its file held.

An imported answer cannot be generated again, so it must never be overwritten. For each trace the
cell therefore keeps an *import record*: an artifact whose key is a hash of the saved answer. That
tells a repeated import of the same answer from an import of a different one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from lm_eval_uspace.model.options import NO_STEERING, ModelOptions
from lm_eval_uspace.model.sampling import stop_strings
from lm_eval_uspace.sources.chat.reading import UNKNOWN_LENGTH, CompletionReader
from lm_eval_uspace.sources.chat.source import CompletionSource, ItemCompletion
from lm_eval_uspace.sources.files.requests import note_requests
from lm_eval_uspace.sources.files.saved import IMPORTED, SavedAnswers, answer_key
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, Answers
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.backends import ImportSettings
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import (
    NO_BASIS,
    SAMPLES,
    TEXT_ONLY,
    TEXTS,
    TRACES,
    GenerationSettings,
    ReadingSettings,
    RunSettings,
    Setup,
)
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json, digest

# The modules that load torch are imported only where weights are used, here and in the methods.
if TYPE_CHECKING:
    from lm_eval_uspace.sources.recorder import Recorder

_THINKING_ARGS = ("thinking", "think_end_token")


class FileSource(CompletionSource):
    """A source of one model's saved answers to one task.

    Args:
        saved: The answers, as read from their files.
        model_args: The user's `--model_args`. `pretrained` names the weights for a replay.
        recorders: A cache that one command's sources share, so that a model is loaded only once.
    """

    def __init__(
        self, saved: SavedAnswers, model_args: Json, recorders: dict[str, "Recorder"]
    ) -> None:
        self.saved = saved
        self.model = saved.model
        self._stops = stop_strings(None)
        # The answers whose requests are yet to be recorded in the manifest.
        self._unnoted = [spooled for spooled in saved.answers if spooled.has_request]
        self.answers = {spooled.item_id: spooled for spooled in saved.answers}

        model_args = dict(model_args)
        trust_template = model_args.pop("trust_template", False)
        self.engine = ImportSettings.from_json(
            {"of": saved.kind, "model": saved.model, "trust_template": trust_template}
        )
        if "think_budget" in model_args:
            raise UspaceError("Finished answers cannot be forced to end. Drop think_budget.")
        thinking_args = {name: model_args[name] for name in _THINKING_ARGS if name in model_args}
        options = ModelOptions(**thinking_args)
        self.reader = CompletionReader.from_options(options.thinking, options.think_end_token)
        if "steer" in model_args:
            raise UspaceError(NO_STEERING)
        if "replay" in model_args:
            raise UspaceError("replay= is for a server. Name the weights with pretrained=.")

        # The authors' trace files hold only token ids, and name their weights themselves.
        if "pretrained" in model_args or saved.kind == TRACES:
            self.recorder = _shared_recorder(saved, model_args, recorders)
            self.model = self.recorder.spec.name
        else:
            refuse_unknown_keys(
                model_args, (*_THINKING_ARGS, "pretrained", "run_dir"), "--model_args"
            )

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return how the answers were prompted and stopped, as far as the files and user say.

        The stop strings in `gen_kwargs` are also kept, to be attached to each answer.
        """
        if "think_budget" in gen_kwargs:
            raise UspaceError("Finished answers cannot be forced to end. Drop think_budget.")
        stops = stop_strings(gen_kwargs.get("until"))
        self._stops = stops
        if self.recorder:
            from lm_eval_uspace.sources.files.with_weights import replay_setup

            return replay_setup(self.saved, self.recorder.spec, gen_kwargs, system)
        refuse_unknown_keys(gen_kwargs, ["until"], "--gen_kwargs, without weights")
        # Only the stop strings are known. The other values are placeholders, and are not stored.
        generation = GenerationSettings(
            temperature=0, top_p=1, top_k=0, budgets={}, stop_strings=stops, stop_tokens=[]
        )
        return Setup(generation, form="task" if self.saved.kind == SAMPLES else "user")

    def settings(self, setup: Setup) -> RunSettings:
        """Return the run's settings. Without weights, they say only how the text is split."""
        if self.recorder:
            return super().settings(setup)
        thinking = [self.reader.thinking, self.reader.marker]
        reading = ReadingSettings(thinking=thinking, stop_strings=setup.generation.stop_strings)
        return RunSettings(engine=self.engine, basis=NO_BASIS, reading=reading)

    def resume(self, run: Run, setup: Setup) -> None:
        """Prepare to add to this run, and record the answers' requests in its manifest."""
        super().resume(run, setup)
        answers = (self.saved.read(spooled) for spooled in self._unnoted)
        note_requests(run, (answer.request for answer in answers if answer.request))
        self._unnoted = []

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        """Raise an error for any answer that cannot become a trace, before any is imported."""
        # These are generators, since the answers may not all fit in memory.
        all_answers = (self._answer(setup, request) for request in requests)
        answers = (answer for answer in all_answers if not answer.completion.is_void)
        if self.recorder:
            from lm_eval_uspace.sources.chat.replay import Replayer

            replayer = Replayer(self.recorder, setup, self.reader)
            for answer in answers:
                replayer.job(answer)  # Building the job validates the answer.
        elif self.saved.kind not in TEXT_ONLY:  # A length in characters can be 0.
            for answer in answers:
                if not answer.completion.length and not answer.completion.is_blank:
                    raise UspaceError(
                        f"{answer.where}: {UNKNOWN_LENGTH}, with --model_args pretrained=WEIGHTS. "
                        "Nothing was imported."
                    )

    def refuse_conflicts(self, setup: Setup, cell: Cell) -> None:
        """Raise an error if importing into this cell would replace an answer. Write nothing."""
        for item_id, spooled in self.answers.items():
            trace = cell.find(item_id)
            if trace:
                request = AnswerRequest(self.saved.read(spooled).item, cell.task, cell.seed, cell)
                self.accepts(setup, request, cell, trace)

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether a stored trace can stand for the saved answer to this request.

        If it can, and it lies in another cell, the request's own cell gets the import record.

        Raises:
            UspaceError: If importing the answer would replace a different one.
        """
        has_same_prompt = super().accepts(setup, request, cell, trace)
        # The request failed or was refused in these files, but another import has answered it.
        if request.item.id not in self.answers:
            return has_same_prompt
        answer = self._answer(setup, request)
        if answer.completion.is_void and not trace.is_void:
            return has_same_prompt

        record = _import_record(cell, answer)
        is_target_cell = request.cell is not None and cell.path == request.cell.path
        is_same_answer = bool(record.read())  # A record of another answer has another key.
        if is_same_answer and has_same_prompt:
            if request.cell and not is_target_cell:  # The trace is about to be copied.
                _import_record(request.cell, answer).write(self._record_fields(answer.item.id))
            return True
        if is_target_cell and record.path.exists() and not trace.is_void:
            raise UspaceError(
                f"{answer.where}: {cell.path} has another answer to item {answer.item.id}, "
                "which is kept. Import this one with another --seed, or another run_dir in "
                "--model_args."
            )
        return False

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> Answers:
        """Yield a trace for each request that has a saved answer, and store its import record."""
        answers = (
            (request, self._answer(setup, request))
            for request in requests
            if request.item.id in self.answers
        )
        for request, trace in self.traces(setup, answers):
            assert request.cell
            logged = self.saved.logged.get(trace.item_id)
            if logged and logged.verdicts:
                request.cell.save_task_verdicts(
                    trace.item_id, trace.answer, logged.verdicts, logged.predictions
                )
            record = _import_record(request.cell, self._answer(setup, request))
            record.write(self._record_fields(trace.item_id))
            yield request, trace

    def _record_fields(self, item_id: str) -> Json:
        """Return the contents of an item's import record.

        For a log they include the question, so that a report can find repeated questions. The
        item's prompt would not show a repeat, since it also holds the few-shot examples.
        """
        fields: Json = {"id": item_id}
        logged = self.saved.logged.get(item_id)
        if logged:
            fields["question"] = logged.question
        return fields

    def _answer(self, setup: Setup, request: AnswerRequest) -> ItemCompletion:
        """Return the saved answer to a request, prepared for the replay if there is one."""
        spooled = self.answers[request.item.id]
        answer = self.saved.read(spooled)
        answer = replace(answer, stops=self._stops[answer.item.kind])
        if self.saved.kind == TEXTS and not self.recorder:
            completion = replace(answer.completion, length=len(answer.completion.content))
            return replace(answer, completion=completion)
        if not self.recorder:
            return answer
        from lm_eval_uspace.sources.files.with_weights import replayable, with_raw_prompt

        if spooled.has_raw_prompt:
            answer = with_raw_prompt(answer, self.recorder.spec)
        return replayable(answer, self.saved, self.recorder.spec, setup)


def _shared_recorder(
    saved: SavedAnswers, model_args: Json, recorders: dict[str, "Recorder"]
) -> "Recorder":
    """Return the recorder for the files' model arguments, overridden by the user's."""
    from lm_eval_uspace.sources.recorder import Recorder

    file_args = {name: value for name, value in saved.model_args.items() if value is not None}
    if model_args.get("pretrained", saved.model) != saved.model:
        file_args.pop("revision", None)  # It is a commit of the repository that the file names.
    args = file_args | model_args
    key = digest(args)
    if key not in recorders:
        recorders[key] = Recorder(**args)
    return recorders[key]


def _import_record(cell: Cell, answer: ItemCompletion) -> Artifact:
    """Return the artifact which says that the cell's trace was made from this saved answer."""
    return cell.artifact(IMPORTED, answer.item.id, answer_key(answer))
