"""`ReplayedFiles`, which wraps a `FileSource` to replay its answers on the model's weights.

This is a separate module so that `uspace import` loads torch only when it uses a model's weights.
The files hold either answers to our own tasks, or a *log*: the samples of a built-in task that
lm-eval saved with `--log_samples`. The `SavedAnswers.kind` of a log is `LM_EVAL_LOG_IMPORT`.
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
    """Saved answers and the model that generated them. `Source` documents the methods."""

    is_import = True
    backend: FileSource

    def __init__(self, backend: FileSource, recorder: Recorder) -> None:
        super().__init__(backend, recorder)
        self.saved = backend.saved
        self.answers = backend.answers  # The entries of the list `saved.answers`, by item id.
        backend.prepare_answer = self._make_replayable  # The backend calls it on each answer read.

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return the answers' setup. Unspecified settings get the model's defaults."""
        self.backend.set_stop_strings(gen_kwargs)
        return replay_setup(self.saved, self.recorder.spec, gen_kwargs, system)

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        """Raise an error for any answer that cannot be replayed, before any is imported."""
        replayer = self.replayer(setup)
        for request in requests:
            answer = self.backend.read_answer(setup, request)
            if not answer.completion.is_void:  # A void completion holds no answer to replay.
                replayer.job_builder.build(answer)  # Building the job validates the answer.

    @property
    def reuse_policy(self) -> ImportRecords:
        """The policy that refuses to replace an imported answer with a different one."""
        return self.backend.reuse_policy

    def _make_replayable(self, setup: Setup, answer: ItemCompletion) -> ItemCompletion:
        """Prepare a saved answer for the replay."""
        # A raw prompt was sent to a server's /v1/completions, which applies no chat template.
        if self.answers[answer.item.id].has_raw_prompt:
            answer = with_raw_prompt(answer, self.recorder.spec)
        return replayable(answer, self.saved, self.recorder.spec, setup)


def shared_recorder(
    saved: SavedAnswers, model_args: Json, recorders: dict[str, Recorder]
) -> Recorder:
    """Return a recorder for the saved answers, and reuse one that has the same arguments.

    Args:
        saved: The answers, with the model arguments that their files state.
        model_args: The user's `--model_args`, which override the arguments in the files.
        recorders: The recorders made so far, by a hash of their arguments. A new one is added.
    """
    # None stands for an argument that the files do not state.
    file_args = {name: value for name, value in saved.model_args.items() if value is not None}
    if model_args.get("pretrained", saved.model) != saved.model:
        # The user named a different model, so the revision in the files does not apply.
        file_args.pop("revision", None)
    args = file_args | model_args
    key = digest(args)
    if key not in recorders:
        recorders[key] = Recorder(**args)
    return recorders[key]


def replay_setup(
    saved: SavedAnswers, spec: ModelSpec, gen_kwargs: Json, system: str | None
) -> Setup:
    """Reconstruct the setup under which the saved answers were generated.

    Args:
        saved: The answers, with the settings that their files state.
        spec: The model that will replay them.
        gen_kwargs: The user's `--gen_kwargs`, which override the settings in the files.
        system: The user's system instruction, which overrides the one in a log.
    """
    gen_kwargs = saved.gen_kwargs | gen_kwargs
    if saved.kind != LM_EVAL_LOG_IMPORT:
        return choose_setup(spec, gen_kwargs, system)

    # lm-eval logs its model arguments as a text or as a dict, and `str` covers both.
    logged_model_args = str(saved.results.get("config", {}).get("model_args"))
    # If it is given `think_end_token`, lm-eval logs only the text after the thinking.
    if "think_end_token" in logged_model_args:
        raise UspaceError(
            f"think_end_token took the thinking out of the log of {saved.task.name}, so its "
            "answers cannot be replayed. Import it without pretrained, or run it with record=True."
        )
    # All prompts of a log have the same format, so it is enough to look at the first.
    first = saved.read(saved.answers[0])
    # Chat messages imply that a chat template was applied.
    templated = bool(saved.results.get("chat_template") or first.messages)
    system = system or saved.results.get("system_instruction")
    # A `gen_prefix` is text that the task supplies as the start of the model's answer. If the
    # results file is missing, a chat prompt still reveals a prefix, by ending with a message from
    # the assistant.
    task_config = saved.results.get("configs", {}).get(saved.task.name, {})
    last_role = first.messages[-1]["role"] if first.messages else None
    has_answer_prefix = bool(task_config.get("gen_prefix")) or last_role == "assistant"
    # `marker` is None if the model does not think on this task.
    marker = builtin_task_marker(
        spec, first.item.prompt, templated=templated, system=system, begun=has_answer_prefix
    )
    return builtin_task_setup(spec, gen_kwargs, marker, templated=templated)


def with_raw_prompt(answer: ItemCompletion, spec: ModelSpec) -> ItemCompletion:
    """Move the prompt of a /v1/completions answer from its `messages` to its `prompt_ids`.

    A raw prompt is exactly what the model read, so it already includes any chat template. It must
    not stay in `messages`, where the replay would apply a template to it a second time.

    The replay then builds the prompt from `answer.item`, so the item must have one. It compares
    that prompt with `prompt_ids`, to detect an answer that was generated under another template.
    """
    assert answer.messages  # A raw prompt is stored as the content of a message.
    raw_prompt = answer.messages[-1]["content"]
    bos_token = spec.tokenizer.bos_token
    # If the text already begins with the beginning-of-sequence token, no second one is added.
    has_bos = bool(bos_token) and raw_prompt.startswith(bos_token)
    prompt_ids = answer.completion.prompt_ids
    if prompt_ids is None:  # The server did not return them.
        prompt_ids = spec.tokenizer.encode(raw_prompt, add_special_tokens=not has_bos)
    completion = replace(answer.completion, prompt_ids=prompt_ids)
    return replace(answer, completion=completion, messages=None)


def replayable(
    answer: ItemCompletion, saved: SavedAnswers, spec: ModelSpec, setup: Setup
) -> ItemCompletion:
    """Check that an answer has a prompt to replay, and work out a logged sample's finish reason."""
    # The replay needs a text or chat messages to build a prompt from. Token ids are not enough.
    has_prompt = bool(answer.item.prompt or answer.messages)
    if not has_prompt:
        raise UspaceError(
            f"{answer.where} does not say what was asked, so it cannot be replayed. Name its task "
            "with --tasks, save its `messages` beside it, or import it without weights."
        )
    if saved.kind != LM_EVAL_LOG_IMPORT:
        return answer
    # A log has no finish reason. If the text is as long as the budget, we take it as truncated.
    tokens = spec.tokenizer.encode(answer.completion.content, add_special_tokens=False)
    budget = setup.generation.budgets["short"]  # All items of built-in tasks have kind "short".
    is_truncated = len(tokens) >= budget
    completion = replace(answer.completion, finish="length" if is_truncated else "stop")
    return replace(answer, completion=completion)
