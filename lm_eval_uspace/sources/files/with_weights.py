"""How imported answers were prompted and stopped, as far as their files and the user say."""

from dataclasses import replace

from lm_eval_uspace.model.hf_compat import task_marker, task_setup
from lm_eval_uspace.model.prompt_encoder import choose_setup
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.saved import SavedAnswers
from lm_eval_uspace.store.settings import SAMPLES, Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


def replay_setup(
    saved: SavedAnswers, spec: ModelSpec, gen_kwargs: Json, system: str | None
) -> Setup:
    asked = saved.gen_kwargs | gen_kwargs
    if saved.kind != SAMPLES:
        return choose_setup(spec, asked, system)
    if "think_end_token" in str(saved.results.get("config", {}).get("model_args")):
        raise UspaceError(
            f"think_end_token took the thinking out of the log of {saved.task.name}, so its "
            "answers cannot be replayed. Import it without pretrained, or run it with record=True."
        )
    first = saved.answers[0]
    templated = bool(saved.results.get("chat_template") or first.messages)
    system = system or saved.results.get("system_instruction")
    marker = task_marker(spec, first.item.prompt, templated=templated, system=system, begun=False)
    return task_setup(spec, asked, marker, templated=templated)


def replayable(
    answer: ItemCompletion, saved: SavedAnswers, spec: ModelSpec, setup: Setup
) -> ItemCompletion:
    if not (answer.item.prompt or answer.messages):
        raise UspaceError(
            f"{answer.where} does not say what was asked, so it cannot be replayed. Name its task "
            "with --tasks, save its `messages` beside it, or import it without weights."
        )
    if saved.kind != SAMPLES:
        return answer
    # A log has no finish reason. Text that fills the budget was cut by it.
    count = len(spec.tokenizer.encode(answer.completion.content, add_special_tokens=False))
    is_cut = count >= setup.generation.budgets["short"]
    return replace(
        answer, completion=replace(answer.completion, finish="length" if is_cut else "stop")
    )
