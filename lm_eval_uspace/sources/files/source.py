"""The source behind `uspace import`, which gives a run the answers that were read from files.

The traces from this source have only the signals that the files contain. If the model's weights are
available, `ReplayedFiles` wraps this source and replays each answer to compute all signals.

A *request* is an `AnswerRequest`, by which the run asks this source for one item's answer. A
*server request* is what was sent to a server to get a saved answer. Some files include it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lm_eval_uspace.model.options import ModelOptions
from lm_eval_uspace.model.sampling import stop_strings
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.source import CompletionSource, ItemCompletion, TraceMaker
from lm_eval_uspace.sources.files.import_records import ImportRecords
from lm_eval_uspace.sources.files.requests import record_requests_in_manifest
from lm_eval_uspace.sources.files.saved import SavedAnswers
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, RequestTraces
from lm_eval_uspace.store.backends import ImportSettings
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import (
    IMPORTS_WITHOUT_TOKENS,
    LM_EVAL_LOG_IMPORT,
    NO_BASIS,
    TEXT_IMPORT,
    GenerationSettings,
    RunSettings,
    Setup,
    TextSplitSettings,
)
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json

CANNOT_FORCE = "Finished answers cannot be forced to end. Drop think_budget."


class FileSource(CompletionSource):
    """A source of one model's saved answers to one task.

    Args:
        saved: The answers, as read from their files.
        options: The model's options. Only `thinking` and `think_end_token` are read.
        trust_template: Whether the user vouches that a replay's chat template is the original one.

    Attributes:
        prepare_answer: The function that `read_answer` applies to each answer after loading it.
            The default fills in the length of an answer that has no token count. `ReplayedFiles`
            sets its own function, which prepares the answer for the replay.
    """

    is_import = True

    def __init__(self, saved: SavedAnswers, options: ModelOptions, *, trust_template: bool) -> None:
        self.saved = saved
        self.model = saved.model
        # The stop strings for each kind of item. There are none until `set_stop_strings` is called.
        self._stops = stop_strings(None)
        # Each entry of `saved.answers` is a small reference. `saved.read` loads the whole answer.
        self.answers = {ref.item_id: ref for ref in saved.answers}
        # The answers that come with a server request. `resume` records those in the manifest.
        self._refs_with_request = [ref for ref in saved.answers if ref.has_request]

        # A run's settings describe their source in the field `engine`, whatever that source is.
        # The key `of` holds `saved.kind`, which is the format of the files that were read.
        self.engine = ImportSettings.from_json(
            {"of": saved.kind, "model": saved.model, "trust_template": trust_template}
        )
        self.reader = CompletionReader.from_options(options.thinking, options.think_end_token)
        self.prepare_answer: Callable[[Setup, ItemCompletion], ItemCompletion] = (
            self._count_characters
        )
        self._records = ImportRecords(saved, self.read_answer)

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return how the answers were prompted and stopped, as far as the files and user say."""
        # This call comes first, because it has a more helpful error for `think_budget`.
        stops = self.set_stop_strings(gen_kwargs)
        refuse_unknown_keys(gen_kwargs, ["until"], "--gen_kwargs, without weights")
        # Only the stop strings (`until`) are known. The other values are placeholders, which
        # `settings` leaves out of the run's stored settings.
        generation = GenerationSettings(
            temperature=0, top_p=1, top_k=0, budgets={}, stop_strings=stops, stop_tokens=[]
        )
        # In lm-eval's logs (`LM_EVAL_LOG_IMPORT`), the task wrote the whole prompt. In other files,
        # an item's prompt is one user turn of a chat.
        return Setup(generation, form="task" if self.saved.kind == LM_EVAL_LOG_IMPORT else "user")

    def set_stop_strings(self, gen_kwargs: Json) -> dict[str, list[str]]:
        """Return the stop strings in `gen_kwargs`, and cut every answer at them from now on.

        `think_budget` is refused here, since `ReplayedFiles` calls this method but not `setup`.
        """
        if "think_budget" in gen_kwargs:
            raise UspaceError(CANNOT_FORCE)
        self._stops = stop_strings(gen_kwargs.get("until"))
        return self._stops

    def settings(self, setup: Setup) -> RunSettings:
        """Return the run's settings, which say how the text is split into thinking and answer."""
        # Despite its name, the stored setting `thinking` is a pair: whether the model thinks, and
        # the marker's text. Each is None if the user did not say.
        thinks_and_marker = [self.reader.thinking, self.reader.marker]
        reading = TextSplitSettings(
            thinking=thinks_and_marker, stop_strings=setup.generation.stop_strings
        )
        return RunSettings(engine=self.engine, basis=NO_BASIS, reading=reading)

    def resume(self, run: Run, setup: Setup) -> None:
        """Prepare to add to this run, and record the server requests in its manifest."""
        if not self._refs_with_request:
            return
        task = self.saved.task
        # A cell's folder does not depend on the grading rule, so `grading` can be empty.
        cell = run.cell(task.name, self.saved.cell_seed, task.item_set, grading="")
        all_have_traces = all(
            cell.trace_path(ref.item_id).exists() for ref in self._refs_with_request
        )
        if all_have_traces and "requests" in run.manifest:
            # An earlier import recorded these server requests. Do not record them again: if an
            # older release wrote them in another format, the two records would seem to conflict.
            return
        answers = (self.saved.read(ref) for ref in self._refs_with_request)
        record_requests_in_manifest(run, (answer.request for answer in answers if answer.request))
        # `resume` is called for each chunk of items. Make the later calls return at once.
        self._refs_with_request = []

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        """Raise an error if an answer cannot be read or has no known length. Nothing is imported.

        The caller passes only requests that have a saved answer.
        """
        if self.saved.kind in IMPORTS_WITHOUT_TOKENS:
            return  # These answers are measured in characters, so their length is always known.
        for request in requests:
            answer = self.read_answer(setup, request)
            completion = answer.completion
            needs_length = not (completion.is_void or completion.is_blank)
            if needs_length and not completion.length:  # 0 means that the length is unknown.
                raise UspaceError(
                    f"{answer.where}: the answer's length is unknown, since neither a token count "
                    "(a response's `usage` field) nor log-probabilities cover all its tokens. Add "
                    "--model_args pretrained=WEIGHTS, so that the model's tokenizer can count "
                    "them. Nothing was imported."
                )

    @property
    def reuse_policy(self) -> ImportRecords:
        """The policy that refuses to replace an imported answer with a different one."""
        return self._records

    def answer_from_completions(
        self,
        make_traces: TraceMaker,
        setup: Setup,
        requests: Sequence[AnswerRequest],
        monitor: GenerationMonitor,
    ) -> RequestTraces:
        """Yield a trace for each request that has a saved answer, and store its import record."""
        answers = (
            (request, self.read_answer(setup, request))
            for request in requests
            if request.item.id in self.answers
        )
        for request, trace in make_traces(answers):
            assert request.cell  # An import stores every answer, so each request has a cell.
            # lm-eval's logs include the task's verdicts. For any other file, `logged` is None.
            logged = self.saved.logged.get(trace.item_id)
            if logged and logged.verdicts:
                request.cell.save_task_verdicts(
                    trace.item_id, trace.answer, logged.verdicts, logged.predictions
                )
            self._records.write(setup, request)
            yield request, trace

    def read_answer(self, setup: Setup, request: AnswerRequest) -> ItemCompletion:
        """Return the saved answer to a request, in the form that becomes its trace."""
        answer = self.saved.read(self.answers[request.item.id])
        return self.prepare_answer(setup, replace(answer, stops=self._stops[answer.item.kind]))

    def _count_characters(self, setup: Setup, answer: ItemCompletion) -> ItemCompletion:
        """Set an answer's length to its number of characters, if its file has no token counts.

        `setup` is unused. It is here because `prepare_answer` takes it.
        """
        # `TEXT_IMPORT` is a table without token counts. Answers from lm-eval's logs lack token
        # counts too, but their characters were counted when the logs were read.
        if self.saved.kind != TEXT_IMPORT:
            return answer
        completion = replace(answer.completion, length=len(answer.completion.content))
        return replace(answer, completion=completion)
