"""Put a new question into a gate's wording, and check whether a prompt is in that wording.

A wording is a prompt template, such as "Answer briefly: {question}". A gate's threshold is
chosen on labelled answers, and is valid only for new questions that are asked in the same way. The
gate therefore stores the wordings of the labelled questions, each with its kind: `short`, `math` or
`choice`. A wording has the field {context} if its questions came with a passage.

`Gate.prompt` calls `worded_prompt`, and `GateConditions` calls `has_wording`.
"""

from collections.abc import Collection, Mapping, Sequence

from lm_eval_uspace.data.default_wording import is_yes_no_question
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.own_wording import field_name
from lm_eval_uspace.data.passages import read_passage
from lm_eval_uspace.data.prompts import (
    BARE_WORDING,
    STANDARD_FIELDS,
    UNANSWERABLE_WORDING,
    WORDINGS,
    YES_NO_WORDING,
    field_names,
    fill_wording,
    fits_wording,
    with_passage_field,
    with_wording,
)
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import join_with_and

Wordings = Sequence[Sequence[str]]
"""Pairs of a kind of question and a wording."""

# Our own wordings. Each has a second form, with the field {context} for a passage.
_WITHOUT_PASSAGES = (*WORDINGS.values(), YES_NO_WORDING, UNANSWERABLE_WORDING)
_DEFAULT_WORDINGS = (*_WITHOUT_PASSAGES, *map(with_passage_field, _WITHOUT_PASSAGES))

# Two further values of the argument `kind`. Both mean a short question, and say what it asks for:
# yes or no, or an answer in one brief sentence.
_SHORT_FORMS = ("yes_no", "sentence")


def has_wording(item: Item, wordings: Collection[str]) -> bool:
    """Return whether an item's prompt is in one of these wordings."""
    if item.question == item.prompt:
        # An item that is made from a chat request, for example, has the whole prompt as its
        # `question`. Any wording is then already part of that text, and must be guessed.
        return _guess_wording(item.prompt, wordings) in wordings

    for wording in wordings:
        # An item with a passage cannot have been asked in a wording that has no place for one.
        if item.context and "{context}" not in wording:
            continue
        if wording in _DEFAULT_WORDINGS:
            # A default wording may have the field {about} for a subject, which items do not store.
            # The prompt then cannot be rebuilt, so only the wording's fixed text is compared.
            is_match = fits_wording(item.prompt, wording)
        else:
            is_match = with_wording(item, wording).prompt == item.prompt
        if is_match:
            return True
    return False


def _guess_wording(prompt: str, wordings: Collection[str]) -> str | None:
    """Return the longest, and so the most specific, wording that fits the prompt, if any."""
    # The default wordings are tried too. Otherwise "{question}", which fits every prompt, would be
    # chosen for a prompt that is really in a default wording.
    known = (*wordings, *_DEFAULT_WORDINGS)
    fitting = [wording for wording in known if fits_wording(prompt, wording)]
    return max(fitting, key=len, default=None)


def worded_prompt(
    wordings: Wordings,
    question: str | Sequence[Json],
    *,
    options: Sequence[str],
    subject: str,
    kind: str,
    context: str | Sequence[str] | None,
    columns: Mapping[str, object],
    is_imported: bool,
) -> str | list[Json]:
    """Return the prompt for a question, or the messages for a conversation.

    Args:
        wordings: The gate's wordings. The other arguments must narrow them down to exactly one.
        question: The question's text, or chat messages of which the last has the role "user".
        options: The options of a multiple-choice question, or empty.
        subject: The subject that a multiple-choice prompt names, or "".
        kind: "short", "math", "choice", one of `_SHORT_FORMS`, or "" to infer the kind.
        context: The passage, or several passages. See `_by_passage` for None and empty values.
        columns: The values of the placed columns, such as {"title": "Dune"} for {title}.
        is_imported: Whether the wordings may have been inferred from imported prompts. If so, every
            placed column is optional.
    """
    messages: list[Json] = []
    if isinstance(question, str):
        text = question
    else:
        messages = [dict(message) for message in question]  # Copied, since the last one is edited.
        if not _ends_with_user(messages):
            raise UspaceError(
                "Pass the question as a text, or as messages that end with the user's."
            )
        text = messages[-1]["content"]

    candidates = _of_kind(wordings, kind, options)
    candidates = _by_passage(candidates, context)
    candidates = _by_question_form(candidates, text, kind, is_conversation=bool(messages))
    if len(candidates) != 1:  # For example, a short and a math wording remain if `kind` is "".
        raise _kind_mismatch_error(wordings)
    (wording,) = candidates

    text_by_field = {field_name(column): str(value).strip() for column, value in columns.items()}
    # We fill the `STANDARD_FIELDS`, such as {question}. The caller fills the rest, such as {title}.
    column_fields = set(field_names(wording)).difference(STANDARD_FIELDS)
    # An imported prompt may contain the literal text "{title}", which only looks like a field. If
    # the caller gives no value for it, it stays in the prompt as written.
    required_fields = set() if is_imported else column_fields
    missing_fields = required_fields.difference(text_by_field)
    unknown_fields = set(text_by_field).difference(column_fields)
    if missing_fields or unknown_fields:
        if not column_fields:
            given = join_with_and([f"{name}=" for name in columns])
            raise UspaceError(f"This gate's prompt template has no extra columns. Remove {given}.")
        wanted = join_with_and([f"{name}=" for name in sorted(column_fields)])
        raise UspaceError(
            f"This gate's prompt template needs {wanted}. Pass exactly these columns."
        )

    passage = read_passage(context if isinstance(context, str) else list(context or ()))
    prompt = fill_wording(wording, text, options, subject, context=passage, columns=text_by_field)
    if not messages:
        return prompt
    messages[-1]["content"] = prompt
    return messages


def _ends_with_user(messages: list[Json]) -> bool:
    if not messages:
        return False
    return messages[-1].get("role") == "user" and isinstance(messages[-1].get("content"), str)


def _of_kind(wordings: Wordings, kind: str, options: Sequence[str]) -> set[str]:
    """Return the wordings of the kind that the caller names, or else that the options imply."""
    if kind in _SHORT_FORMS:
        kinds = ["short"]
    elif kind:
        kinds = [kind]
    else:
        kinds = ["choice"] if len(options) > 0 else ["short", "math"]
    candidates = {wording for its_kind, wording in wordings if its_kind in kinds}
    options_are_one_text = isinstance(options, str)  # Each character would become an option.
    lacks_options = kind == "choice" and len(options) == 0
    if not candidates or options_are_one_text or lacks_options:
        raise _kind_mismatch_error(wordings)
    return candidates


def _by_passage(candidates: set[str], context: str | Sequence[str] | None) -> set[str]:
    """Keep the wordings with {context} if a passage is given, and otherwise those without it.

    If all wordings have that field, `context=None` is an error, since the caller forgot the
    passage. An empty text or list is accepted: it means that this question has no passage.
    """
    with_passage = {wording for wording in candidates if "{context}" in wording}
    if context and not with_passage:
        raise UspaceError("This gate was made for questions without a passage. Remove context=.")
    if context:
        return with_passage
    without_passage = candidates - with_passage
    if without_passage:
        return without_passage
    if context is None:
        raise UspaceError("This gate was made for questions about a passage. Pass it as context=.")
    return candidates


def _by_question_form(
    candidates: set[str], question: str, kind: str, *, is_conversation: bool
) -> set[str]:
    """Sort the wordings into three groups, and return the group that suits the question.

    The bare wording is just "{question}", and is meant for a conversation's last turn. The
    yes-or-no wording is meant for yes-or-no questions. All other wordings are general.
    """
    bare = candidates & {BARE_WORDING, with_passage_field(BARE_WORDING)}
    yes_no = candidates & {YES_NO_WORDING, with_passage_field(YES_NO_WORDING)}
    general = candidates - bare - yes_no

    if general and kind == "sentence":
        return general
    # By default, a task sends a conversation unchanged, even if it ends with a yes-or-no question.
    # The gate does the same, unless the caller asks for the yes-or-no wording.
    if bare and is_conversation and kind != "yes_no":
        return bare
    if yes_no and _asks_for_yes_or_no(question, kind):
        return yes_no
    return general or yes_no or bare  # The first group that is not empty.


def _asks_for_yes_or_no(question: str, kind: str) -> bool:
    """Return whether a question asks for yes or no. This is guessed unless `kind` states it."""
    if kind in _SHORT_FORMS:
        return kind == "yes_no"
    # "Is it Sydney or Canberra?" begins like a yes-or-no question, but the "or" offers a choice.
    return is_yes_no_question(question) and " or " not in question


def _kind_mismatch_error(wordings: Wordings) -> UspaceError:
    """Return the error for a `kind` or `options` that do not select one of the gate's wordings."""
    kinds = join_with_and(dict.fromkeys(kind for kind, _ in wordings))
    return UspaceError(
        f"This gate was made for {kinds} questions. "
        "Pass a list of options only for multiple choice. "
        'For any other question, you may need to pass kind="math" or kind="short".'
    )
