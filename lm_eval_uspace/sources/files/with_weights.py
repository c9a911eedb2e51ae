"""`ReplayedFiles`, which wraps a `FileSource` to replay its answers on the model's weights.

This module is apart because it loads torch, which an import without weights does not need.
The files are either lm-eval's logged samples of a built-in task (`LM_EVAL_LOG_IMPORT`), which need
the most work, or answers to our own tasks.
"""

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_uspace.model.hf_compat import builtin_task_marker, builtin_task_setup
from lm_eval_uspace.model.prompt_encoder import choose_setup
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.chat.replayed_source import ReplayedSource
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.import_records import ImportRecords
from lm_eval_uspace.sources.files.saved import SavedAnswers
from lm_eval_uspace.sources.files.source import FileSource
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.settings import LM_EVAL_LOG_IMPORT, Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest


class ReplayedFiles(ReplayedSource):
    """Saved answers together with the weights that wrote them. `Source` documents the methods."""

    is_import = True
    backend: FileSource

    def __init__(self, backend: FileSource, recorder: Recorder) -> None:
        super().__init__(backend, recorder)
        self.saved = backend.saved
        self.answers = backend.answers
        backend.prepare_answer = self._make_replayable

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return how the answers were prompted and stopped, with the weights' defaults."""
        self.backend.set_stop_strings(gen_kwargs)
        return replay_setup(self.saved, self.recorder.spec, gen_kwargs, system)

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        """Raise an error for any answer that cannot be replayed, before any is imported."""
        replayer = self.replayer(setup)
        for request in requests:
            answer = self.backend.read_answer(setup, request)
            if not answer.completion.is_void:
                replayer.job_builder.build(answer)  # Building the job validates the answer.

    @property
    def reuse_policy(self) -> ImportRecords:
        """The policy that refuses to replace an imported answer with a different one."""
        return self.backend.reuse_policy

    def _make_replayable(self, setup: Setup, answer: ItemCompletion) -> ItemCompletion:
        """Prepare a saved answer for the replay. The `FileSource` calls this as it reads each."""
        # A raw prompt is one that went to /v1/completions, and got no chat template.
        if self.answers[answer.item.id].has_raw_prompt:
            answer = with_raw_prompt(answer, self.recorder.spec)
        return replayable(answer, self.saved, self.recorder.spec, setup)


def shared_recorder(
    saved: SavedAnswers, model_args: Json, recorders: dict[str, Recorder]
) -> Recorder:
    """Return the recorder for the files' model arguments, overridden by the user's."""
    file_args = {name: value for name, value in saved.model_args.items() if value is not None}
    if model_args.get("pretrained", saved.model) != saved.model:
        file_args.pop("revision", None)  # It is a commit of the repository that the file names.
    args = file_args | model_args
    key = digest(args)
    if key not in recorders:
        recorders[key] = Recorder(**args)
    return recorders[key]


def replay_setup(
    saved: SavedAnswers, spec: ModelSpec, gen_kwargs: Json, system: str | None
) -> Setup:
    """Return how the answers were prompted and stopped, as far as their files and the user say.

    Args:
        saved: The answers, with the settings that their files state.
        spec: The model that will replay them.
        gen_kwargs: The user's `--gen_kwargs`, which override the files'.
        system: The user's system instruction, which overrides a log's.
    """
    gen_kwargs = saved.gen_kwargs | gen_kwargs
    if saved.kind != LM_EVAL_LOG_IMPORT:
        return choose_setup(spec, gen_kwargs, system)

    # lm-eval logs its model arguments as a text or as a dict, and `str` covers both.
    logged_model_args = str(saved.results.get("config", {}).get("model_args"))
    # With that argument, lm-eval logs only the text after the thinking.
    if "think_end_token" in logged_model_args:
        raise UspaceError(
            f"think_end_token took the thinking out of the log of {saved.task.name}, so its "
            "answers cannot be replayed. Import it without pretrained, or run it with record=True."
        )
    # All prompts of a log have the same format, so the first stands for all.
    first = saved.read(saved.answers[0])
    templated = bool(saved.results.get("chat_template") or first.messages)
    system = system or saved.results.get("system_instruction")
    # `begun=False` says that the prompt does not end in a prefilled beginning of the answer.
    marker = builtin_task_marker(
        spec, first.item.prompt, templated=templated, system=system, begun=False
    )
    return builtin_task_setup(spec, gen_kwargs, marker, templated=templated)


def with_raw_prompt(answer: ItemCompletion, spec: ModelSpec) -> ItemCompletion:
    """Return an answer of /v1/completions with the token ids of its prompt.

    That endpoint applies no chat template, so the saved text is exactly what the model read. The
    replay compares these ids with the ids that it builds for the item, and refuses a mismatch.
    """
    assert answer.messages
    prompt = answer.messages[-1]["content"]
    bos_token = spec.tokenizer.bos_token
    # If the text already begins with the beginning-of-sequence token, no second one is added.
    has_bos = bool(bos_token) and prompt.startswith(bos_token)
    prompt_ids = answer.completion.prompt_ids
    if prompt_ids is None:
        prompt_ids = spec.tokenizer.encode(prompt, add_special_tokens=not has_bos)
    completion = replace(answer.completion, prompt_ids=prompt_ids)
    return replace(answer, completion=completion, messages=None)


def replayable(
    answer: ItemCompletion, saved: SavedAnswers, spec: ModelSpec, setup: Setup
) -> ItemCompletion:
    """Check that an answer has a prompt to replay, and work out a logged sample's finish reason."""
    if not (answer.item.prompt or answer.messages):
        raise UspaceError(
            f"{answer.where} does not say what was asked, so it cannot be replayed. Name its task "
            "with --tasks, save its `messages` beside it, or import it without weights."
        )
    if saved.kind != LM_EVAL_LOG_IMPORT:
        return answer
    # A log has no finish reason. Text that fills the budget was cut by it.
    tokens = spec.tokenizer.encode(answer.completion.content, add_special_tokens=False)
    budget = setup.generation.budgets["short"]  # Every item of a built-in task is of this kind.
    is_truncated = len(tokens) >= budget
    completion = replace(answer.completion, finish="length" if is_truncated else "stop")
    return replace(answer, completion=completion)
