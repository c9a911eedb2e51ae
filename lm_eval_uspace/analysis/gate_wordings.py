"""Put a new question into a gate's wording, and check whether a prompt is in that wording.

A gate's threshold is chosen on labelled answers, and is valid only for new questions that are asked
in the same way. The gate therefore stores the wordings of the labelled questions.

A wording is a prompt template, such as "Answer briefly: {question}". A name in braces is a *field*.
The *standard* fields are {question}, {options}, {context} for a passage, and {about} for a subject.
Any other field, such as {title}, is a placed column.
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
from lm_eval_uspace.data.tables.table import Value
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import join_with_and

KindsAndWordings = Sequence[Sequence[str]]
"""A gate's (kind, wording) pairs, such as [("short", "Answer briefly: {question}")]."""

# The instructions that our tasks add if the user gives no wording, each without and with {context}.
_DEFAULTS_WITHOUT_CONTEXT = (*WORDINGS.values(), YES_NO_WORDING, UNANSWERABLE_WORDING)
_DEFAULTS_WITH_CONTEXT = tuple(map(with_passage_field, _DEFAULTS_WITHOUT_CONTEXT))
_DEFAULT_WORDINGS = (*_DEFAULTS_WITHOUT_CONTEXT, *_DEFAULTS_WITH_CONTEXT)

# The two subkinds of a short question: one that asks for yes or no, and any other ("sentence").
_SHORT_SUBKINDS = ("yes_no", "sentence")


def has_wording(item: Item, wordings: Collection[str]) -> bool:
    """Return whether an item's prompt is in one of these wordings."""
    # An item that is made from a chat request, for example, has the whole prompt as its `question`.
    knows_only_prompt = item.question == item.prompt
    if knows_only_prompt:
        # The defaults compete with `wordings`. Otherwise "{question}", which fits every prompt,
        # would be accepted for a prompt that is really in a default wording.
        likeliest = _guess_wording(item.prompt, candidates=(*wordings, *_DEFAULT_WORDINGS))
        return likeliest in wordings
    return any(_produces_prompt(wording, item) for wording in wordings)


def _guess_wording(prompt: str, candidates: Sequence[str]) -> str | None:
    """Return the longest, and so the most specific, candidate that could have given the prompt."""
    possible = [wording for wording in candidates if fits_wording(prompt, wording)]
    return max(possible, key=len, default=None)


def _produces_prompt(wording: str, item: Item) -> bool:
    """Return whether filling in the wording from the item gives the item's prompt."""
    has_no_place_for_passage = bool(item.context) and "{context}" not in wording
    if has_no_place_for_passage:  # `fits_wording` could take the passage for part of the question.
        return False
    if wording in _DEFAULT_WORDINGS:
        # Items do not store their subject, so the default multiple-choice prompt cannot be rebuilt.
        # For all defaults, we therefore compare only the text outside the fields.
        return fits_wording(item.prompt, wording)
    rebuilt_prompt = with_wording(item, wording).prompt
    return rebuilt_prompt == item.prompt


def worded_prompt(
    wordings: KindsAndWordings,
    question: str | Sequence[Json],
    *,
    options: Sequence[str],
    subject: str,
    kind: str,
    context: str | Sequence[str] | None,
    columns: Mapping[str, object],
    is_imported: bool,
) -> str | list[Json]:
    """Put a question into the one wording that suits it. This implements `Gate.prompt`.

    Args:
        wordings: The gate's (kind, wording) pairs.
        question: The question's text, or chat messages of which the last has the role "user".
        options: The options of a multiple-choice question, or empty.
        subject: The subject that a multiple-choice prompt names, or "".
        kind: "short", "math" or "choice", or "" to infer the kind. In place of "short", the subkind
            "yes_no" says that the question asks for yes or no, and "sentence" that it does not.
        context: The passage, or several passages. An empty text or list says that this question has
            no passage. None says the same, but is an error if the gate expects a passage.
        columns: The values of the placed columns, such as {"title": "Dune"} for {title}.
        is_imported: Whether the gate was made from imported answers. Their prompts may contain text
            such as "{title}" that only looks like a field. So a placed column is then optional, and
            stays in the prompt as written if it gets no value.

    Returns:
        The prompt. For chat messages, a copy of them in which the last one holds the prompt.
    """
    is_conversation = not isinstance(question, str)
    if isinstance(question, str):
        question_text = question
    else:
        messages = _checked_copy(question)
        question_text = messages[-1]["content"]

    candidates = _select_by_kind(wordings, kind, options)
    candidates = _select_by_passage(candidates, context)
    candidates = _select_by_instruction(
        candidates, question_text, kind, is_conversation=is_conversation
    )
    if len(candidates) != 1:  # For example, a short and a math wording remain if `kind` is "".
        raise _no_single_wording_error(wordings)
    (wording,) = candidates

    # `field_name` normalises a column's name: "Product name" fills the field {product_name}.
    text_by_field = {field_name(column): str(value).strip() for column, value in columns.items()}
    _check_columns(wording, columns, are_optional=is_imported)
    passage = _passage_text(context)
    prompt = fill_wording(
        wording, question_text, options, subject, context=passage, columns=text_by_field
    )
    if is_conversation:
        messages[-1]["content"] = prompt
        return messages
    return prompt


def _checked_copy(messages: Sequence[Json]) -> list[Json]:
    """Copy chat messages. Raise an error unless the last one is a text from the user."""
    copies = [dict(message) for message in messages]
    last = copies[-1] if copies else {}
    if last.get("role") != "user" or not isinstance(last.get("content"), str):
        raise UspaceError(
            "Pass the question as a text, or as messages that end with a text from the user."
        )
    return copies


def _select_by_kind(pairs: KindsAndWordings, kind: str, options: Sequence[str]) -> set[str]:
    """Return the wordings of the given kind or, if `kind` is "", of the kinds that `options` imply.

    Raises:
        UspaceError: If there is no such wording, or if `options` are malformed or missing.
    """
    if kind in _SHORT_SUBKINDS:
        kinds = ["short"]
    elif kind:
        kinds = [kind]
    elif len(options) > 0:
        kinds = ["choice"]
    else:
        kinds = ["short", "math"]
    candidates = {wording for wording_kind, wording in pairs if wording_kind in kinds}

    # A string passed in place of a list would make an option of each character.
    options_are_malformed = isinstance(options, str)
    options_are_missing = kind == "choice" and len(options) == 0
    if not candidates or options_are_malformed or options_are_missing:
        raise _no_single_wording_error(pairs)
    return candidates


def _select_by_passage(candidates: set[str], context: str | Sequence[str] | None) -> set[str]:
    """Return the candidates that suit a question with, or without, a passage.

    Raises:
        UspaceError: If no candidate takes the given passage, or if the caller forgot the passage.
    """
    taking_passage = {wording for wording in candidates if "{context}" in wording}
    taking_none = candidates - taking_passage
    if context:
        if not taking_passage:
            raise UspaceError(
                "This gate was made for questions without a passage. Remove context=."
            )
        return taking_passage
    if taking_none:
        return taking_none
    if context is None:
        raise UspaceError("This gate was made for questions about a passage. Pass it as context=.")
    return taking_passage  # The caller gave an empty passage on purpose.


def _select_by_instruction(
    candidates: set[str], question_text: str, kind: str, *, is_conversation: bool
) -> set[str]:
    """Split the candidates by their instruction, and return the group that suits the question best.

    A *bare* wording adds no instruction. A *yes-no* wording tells the model to answer yes or no.
    All other wordings are *general*.
    """
    bare = candidates & {BARE_WORDING, with_passage_field(BARE_WORDING)}
    yes_no = candidates & {YES_NO_WORDING, with_passage_field(YES_NO_WORDING)}
    general = candidates - bare - yes_no

    # If the caller names a subkind, use the wording for it if the gate has one.
    if kind == "sentence" and general:
        return general
    if kind == "yes_no":
        return yes_no or general or bare
    # By default our tasks add no instruction to a conversation, so neither does the gate.
    if is_conversation and bare:
        return bare
    if yes_no and _seems_to_ask_yes_or_no(question_text):
        return yes_no
    # Without a general wording, use another of the gate's own, since it is valid only for those.
    return general or yes_no or bare


def _seems_to_ask_yes_or_no(question_text: str) -> bool:
    # `is_yes_no_question` goes by the phrasing, and so also accepts "Is it Sydney or Canberra?".
    offers_alternatives = " or " in question_text
    return is_yes_no_question(question_text) and not offers_alternatives


def _check_columns(wording: str, given_columns: Collection[str], *, are_optional: bool) -> None:
    """Raise an error if a given column is not in the wording, or if a required one is not given."""
    given_fields = {field_name(column) for column in given_columns}
    placed_fields = set(field_names(wording)).difference(STANDARD_FIELDS)
    required_fields = set() if are_optional else placed_fields
    if required_fields <= given_fields <= placed_fields:
        return
    if placed_fields:
        wanted = _as_keyword_arguments(sorted(placed_fields))
        raise UspaceError(
            f"This gate's prompt template needs {wanted}. Pass exactly these columns."
        )
    unwanted = _as_keyword_arguments(given_columns)
    raise UspaceError(f"This gate's prompt template has no extra columns. Remove {unwanted}.")


def _as_keyword_arguments(names: Collection[str]) -> str:
    """List columns in the way that `Gate.prompt` takes them, as in "author= and title="."""
    return join_with_and([f"{name}=" for name in names])


def _passage_text(context: str | Sequence[str] | None) -> str:
    """Turn one passage, several or none into one text, as is done for a file of questions."""
    if isinstance(context, str):
        return read_passage(context)
    passages: list[Value] = list(context or ())
    return read_passage(passages)


def _no_single_wording_error(pairs: KindsAndWordings) -> UspaceError:
    """Return the error for a `kind` and `options` that do not select exactly one wording."""
    distinct_kinds = dict.fromkeys(kind for kind, _ in pairs)
    return UspaceError(
        f"This gate was made for {join_with_and(distinct_kinds)} questions. "
        "Pass a list of options only for multiple choice. "
        'For any other question, you may need to pass kind="math" or kind="short".'
    )
