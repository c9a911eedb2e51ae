"""Put a new question into a gate's wording, and check whether a prompt is in that wording.

A wording is a prompt template, such as "Answer briefly: {question}". A gate stores those of its
labelled answers, each with its kind of question: `short`, `math` or `choice`. A wording has the
field {context} if its questions came with a passage.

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


def has_wording(item: Item, wordings: Collection[str]) -> bool:
    """Return whether an item's prompt is in one of these wordings."""
    if item.question == item.prompt:
        # The question is not known apart from its prompt. Every prompt fits the wording
        # "{question}", so a fit alone proves nothing. The longest wording that fits is taken as
        # the one that was used.
        known = (*wordings, *_DEFAULT_WORDINGS)
        fitting = [wording for wording in known if fits_wording(item.prompt, wording)]
        return max(fitting, key=len, default=None) in wordings

    for wording in wordings:
        # An item with a passage cannot have been asked in a wording that has no place for one.
        if item.context and "{context}" not in wording:
            continue
        if wording in _DEFAULT_WORDINGS:
            # Such a wording can have a field {subject}, whose value the item does not keep. So
            # the prompt cannot be built again, and is matched against the template.
            is_match = fits_wording(item.prompt, wording)
        else:
            is_match = with_wording(item, wording).prompt == item.prompt
        if is_match:
            return True
    return False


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
    """Return the prompt for a question, or the messages for a conversation. See `Gate.prompt`.

    `is_imported` says that the wordings were taken from saved requests. Any braces in those may be
    plain text, so no column is demanded for them.
    """
    messages = [] if isinstance(question, str) else [dict(message) for message in question]
    if not isinstance(question, str) and not _ends_with_user(messages):
        raise UspaceError("Pass the question as a text, or as messages that end with the user's.")
    text = question if isinstance(question, str) else messages[-1]["content"]

    candidates = _of_kind(wordings, kind, options)
    candidates = _by_passage(candidates, context)
    candidates = _by_form(candidates, text, kind, is_conversation=bool(messages))
    if len(candidates) != 1:
        raise _other_kind_error(wordings)
    (wording,) = candidates

    text_by_field = {field_name(column): str(value).strip() for column, value in columns.items()}
    # The wording's fields for a user's columns, such as {title}. `STANDARD_FIELDS` are those that
    # we fill ourselves, such as {question}.
    placed = set(field_names(wording)).difference(STANDARD_FIELDS)
    is_missing = not placed.issubset(text_by_field) and not is_imported
    has_unknown = not placed.issuperset(text_by_field)
    if is_missing or has_unknown:
        wanted = join_with_and([f"{name}=" for name in sorted(placed)]) or "no further column"
        raise UspaceError(f"This gate's wording takes {wanted}. Pass just that.")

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
    if kind in ("yes_no", "sentence"):
        kinds = ["short"]
    elif kind:
        kinds = [kind]
    else:
        kinds = ["choice"] if len(options) else ["short", "math"]
    candidates = {wording for its_kind, wording in wordings if its_kind in kinds}
    # A single text as `options` is a mistake: each of its characters would become an option.
    if not candidates or isinstance(options, str) or (kind == "choice" and not len(options)):
        raise _other_kind_error(wordings)
    return candidates


def _by_passage(candidates: set[str], context: str | Sequence[str] | None) -> set[str]:
    """Keep the wordings with the field {context} if a passage is given, and else those without.

    If all wordings have that field, `context=None` is an error, since the caller forgot the
    passage. An empty text or list is accepted: it says that this question has none.
    """
    with_place = {wording for wording in candidates if "{context}" in wording}
    if context and not with_place:
        raise UspaceError("This gate holds for questions without a passage. Drop context=.")
    if context:
        return with_place
    if with_place != candidates:
        return candidates - with_place
    if context is None:
        raise UspaceError("This gate holds for questions about a passage. Pass it as context=.")
    return candidates


def _by_form(candidates: set[str], question: str, kind: str, *, is_conversation: bool) -> set[str]:
    """Choose among the default wordings for short questions, where the gate has several.

    A conversation's last turn gets the *bare* wording, which adds nothing to the question. A
    yes-or-no question gets the wording for those, and any other question the remaining one. No
    step removes the last candidate.
    """
    bare = candidates & {BARE_WORDING, with_passage_field(BARE_WORDING)}
    if bare and is_conversation and kind != "yes_no":
        return bare
    if bare != candidates:
        candidates = candidates - bare

    yes_no = candidates & {YES_NO_WORDING, with_passage_field(YES_NO_WORDING)}
    if not yes_no or yes_no == candidates:
        return candidates
    # "Is it Sydney or Canberra?" only begins like a yes-or-no question.
    seems_yes_no = is_yes_no_question(question) and " or " not in question
    if kind == "yes_no" or (seems_yes_no and kind != "sentence"):
        return yes_no
    return candidates - yes_no


def _other_kind_error(wordings: Wordings) -> UspaceError:
    kinds = join_with_and(dict.fromkeys(kind for kind, _ in wordings))
    return UspaceError(
        f"This gate holds for {kinds} questions. Pass a list of options for multiple choice and "
        'none otherwise, and kind="math" or kind="short" to choose between those.'
    )
