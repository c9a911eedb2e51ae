"""`Item`, which is one question, and `ItemSet`, which describes all the questions of a task.

Run folders store the fields of both classes, so renaming a field changes the stored format.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Literal

from lm_eval_uspace.utils.files import Json, digest

Kind = Literal["short", "choice", "math"]
"""How a question is answered: with a short text, an option's letter or a formula."""
OWN_FILE_PREFIX = "own file "
"""The start of `ItemSet.source` for a user's own questions."""
BUILTIN_TASK_PREFIX = "lm-eval task "
"""The start of `ItemSet.source` for a built-in task."""
SYSTEM_ROLES = ("system", "developer")
"""The roles under which a chat message gives a system instruction."""
_OPTIONAL_FIELDS = ("context", "messages", "columns")
"""The fields that `Item.to_dict` omits if they are empty. Stored hashes depend on this list."""
_IDENTITY_DIGITS = 24
"""The length of an item's hashes. Do not change it: stored verdicts and labels use them as keys."""


@dataclass(frozen=True)
class Item:
    """One question, with all that is needed to generate an answer and to grade it.

    The question is everything that the model is shown apart from the wording: its text, its
    options, and any passage, earlier messages or placed columns.
    """

    id: str
    kind: Kind
    question: str
    """The question's own text. In a conversation, that is the last message."""
    prompt: str
    """The whole last user turn, with the wording and any passage, before any chat template."""
    gold: str
    """The main gold, which for multiple choice is the option's letter.

    It is empty if the item has no reference answer, or if its data set lists only aliases.
    """
    aliases: tuple[str, ...] = ()
    """Other answers that count as right."""
    options: tuple[str, ...] = ()
    """The texts of the options A, B, C and so on, for multiple choice."""
    context: str = ""
    """The passage that the question is about, if it has one."""
    # `hash=False` keeps this field and `columns` out of `hash(item)`, as dicts are not hashable.
    messages: tuple[Json, ...] = field(default=(), hash=False)
    """The whole conversation, if the question is one. The last message's content is `prompt`.

    Each message has a `role` and a `content`. The question can have a system message of its own,
    but the run's system instruction is not included.
    """
    columns: dict[str, str] = field(default_factory=dict, hash=False)
    """The *placed columns*: the columns of a user's file that the wording puts into the prompt.

    For a wording with {title}, this could be {"title": "Hamlet"}.
    """
    has_lost_messages: bool = False
    """Whether the model may have seen earlier messages that were not stored.

    Older releases kept only the last message of an answer that was imported without a task.
    `store/legacy.py` sets this when it reads such an answer. The field itself is never stored.
    """

    @classmethod
    def from_dict(cls, fields: Json) -> "Item":
        """Return the item that was stored as JSON, where its tuples became lists."""
        tuples: Json = {
            name: tuple(fields.get(name, ())) for name in ("aliases", "options", "messages")
        }
        return cls(**(fields | tuples))

    def to_dict(self) -> Json:
        """Return the fields as they are stored and hashed. Use this in place of `asdict`."""
        fields = asdict(self)
        del fields["has_lost_messages"]
        for name in _OPTIONAL_FIELDS:
            if not fields[name]:
                del fields[name]
        return fields

    @property
    def history(self) -> tuple[Json, ...]:
        """The messages before the last one, including any system message."""
        return self.messages[:-1]

    @property
    def has_earlier_turns(self) -> bool:
        """Whether anything but a system message comes before the last message."""
        return any(message.get("role") not in SYSTEM_ROLES for message in self.history)

    @property
    def identity(self) -> str:
        """A hash that two items share if they are the same question.

        The hash covers the text, options, passage, earlier messages and placed columns. It ignores
        the amount of white space, and the run's wording. It normally ignores the id too, since one
        question can have different ids in different files.
        """
        if self.has_lost_messages:
            # Two conversations can end in the same message. Without their earlier messages, only
            # the id tells them apart.
            return digest([self.text_identity, self.id])[:_IDENTITY_DIGITS]
        if not (self.context or self.history or self.columns):
            # Do not merge this case with the general one below, which gives a different hash.
            # Stored verdicts and labels identify a plain question by its `text_identity`.
            return self.text_identity
        history = [_comparable_message(message) for message in self.history]
        columns = {name: _single_spaced(text) for name, text in self.columns.items()}
        passage = _single_spaced(self.context)
        return digest([self.text_identity, passage, history, columns])[:_IDENTITY_DIGITS]

    @property
    def text_identity(self) -> str:
        """A hash of the question's text and options alone, ignoring the amount of white space."""
        texts = [_single_spaced(text) for text in (self.question, *self.options)]
        return digest(texts)[:_IDENTITY_DIGITS]

    def is_contained_in(self, messages: Sequence[Json]) -> bool:
        """Return whether some chat messages contain this question, in whatever wording.

        They must contain its text, passage, placed columns and earlier messages. Its options are
        not checked.
        """
        shown = _single_spaced(" ".join(message["content"] for message in messages))
        parts = [self.question, self.context, *self.columns.values()]
        parts += [message["content"] for message in self.history]
        return all(_single_spaced(part) in shown for part in parts)

    def has_same_prompt_as(self, other: "Item") -> bool:
        """Return whether both items have the same prompt and the same earlier messages.

        The earlier messages are not compared if those of either item were lost.
        """
        is_history_known = not (self.has_lost_messages or other.has_lost_messages)
        if is_history_known and self.history != other.history:
            return False
        return self.prompt == other.prompt

    @property
    def golds(self) -> list[str]:
        """Every answer that counts as right. The list is empty for a question without a gold."""
        return [gold for gold in (self.gold, *self.aliases) if gold]

    @property
    def question_with_options(self) -> str:
        """The question followed by its lettered options, to show to a person."""
        lines = [self.question]
        for index, option in enumerate(self.options):
            letter = chr(ord("A") + index)
            lines.append(f"{letter}. {option}")
        return "\n".join(lines)

    @property
    def background(self) -> str:
        """The earlier messages, passage and placed columns as one text, or "" if there are none.

        A judge or a person who grades an answer needs this text as well as the question.
        """
        parts = []
        if self.history:
            lines = [f"{message.get('role')}: {message['content']}" for message in self.history]
            parts.append("Earlier messages:\n" + "\n".join(lines))
        if self.context:
            parts.append(f"Passage:\n{self.context}")
        for name, text in self.columns.items():
            parts.append(f"{name}: {text}")
        return "\n\n".join(parts)

    @property
    def question_with_background(self) -> str:
        """The question with its options and then its background, to show to a person."""
        if not self.background:
            return self.question_with_options
        return f"{self.question_with_options}\n\n{self.background}"

    @property
    def readable_golds(self) -> tuple[str, ...]:
        """The golds to show to a person, with the main gold first.

        Multiple choice gives just the letter with its option's text, as in ("B. Paris",). If only
        aliases are known, the most typical alias comes first.
        """
        if len(self.gold) == 1:  # A single character may be an option's letter.
            option_index = ord(self.gold) - ord("A")
            if 0 <= option_index < len(self.options):
                return (f"{self.gold}. {self.options[option_index]}",)

        distinct_golds = list(dict.fromkeys(self.golds))
        if not distinct_golds:
            return ()
        first = self.gold if self.gold else _most_typical(self.aliases)
        others = [gold for gold in distinct_golds if gold.lower() != first.lower()]
        return (first, *others)


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _comparable_message(message: Json) -> Json:
    """Normalise a message for hashing: drop empty fields, and unify spacing and system roles."""
    comparable = {name: value for name, value in message.items() if value}
    comparable["content"] = _single_spaced(message["content"])
    if message.get("role") in SYSTEM_ROLES:
        comparable["role"] = "system"
    return comparable


@lru_cache(maxsize=2**14)
def _most_typical(aliases: tuple[str, ...]) -> str:
    """Return the alias that has the most in common with the others.

    Aliases are mostly variants of one name, so this tends to be the name itself. What they have
    in common is measured in trigrams, which are runs of three characters.
    """
    trigrams_by_alias = {alias: _trigrams(alias) for alias in aliases if alias}
    alias_count_by_trigram: Counter[str] = Counter()
    for trigrams in trigrams_by_alias.values():
        alias_count_by_trigram.update(trigrams)
    mean_trigrams_per_alias = alias_count_by_trigram.total() / len(trigrams_by_alias)

    def typicality(alias: str) -> float:
        trigrams = trigrams_by_alias[alias]
        # Each count includes this alias itself, so 1 is taken off.
        shared_with_others = sum(alias_count_by_trigram[trigram] - 1 for trigram in trigrams)
        # Dividing by the alias's length stops long aliases from always winning. Adding the mean
        # length to the divisor stops very short aliases from winning instead.
        return shared_with_others / (len(trigrams) + mean_trigrams_per_alias)

    return max(trigrams_by_alias, key=typicality)


def _trigrams(text: str) -> set[str]:
    """Return the trigrams of the text with a space at each end: "Ab" gives {" ab", "ab "}."""
    padded = f" {text.lower()} "
    return {padded[start : start + 3] for start in range(len(text))}


@dataclass(frozen=True)
class ItemSet:
    """A record of a task's questions, which shows whether two runs answered the same ones."""

    source: str
    """Where the questions came from, such as a pinned download or a user's file."""
    size: int
    """The number of items in the task, before any `--limit`."""
    left_out: int
    """How many rows drawn from `source` did not become items, as they had no question or gold."""
    ids_sha256: str
    """The hash of the ids of the items and of the `left_out` rows, computed as in the paper."""
    content_sha256: str
    """The hash of the items' full content, including their prompts and golds."""
    is_paper: bool
    """Whether these are exactly the items that the paper used."""
    part_of: str = ""
    """A hash that identifies the whole task if these items are only a part of it, or else "".

    The parts of a task differ in `content_sha256`, so a report merges them by this hash instead.
    It covers the task's lm-eval config and prompt options, but not the choice of items. It is set
    in two cases:

    - An imported log has only some of a task's items.
    - A few-shot task is run on chosen items (lm-eval's `--samples`). The choice of items changes
      which examples are drawn, and thus the prompts.
    """
    wording: str = ""
    """The user's own template for the prompts, if there is one."""
    unworded_sha256: str = ""
    """The hash of the questions without their `wording` or few-shot examples.

    It is "" if the task has no such wording and no examples. `content_sha256` then serves instead.
    """

    @property
    def questions_sha256(self) -> str:
        """A hash of the questions that is the same under any wording and any few-shot examples."""
        return self.unworded_sha256 or self.content_sha256

    @property
    def is_builtin(self) -> bool:
        """Whether the questions are those of a built-in lm-eval task."""
        return self.source.startswith(BUILTIN_TASK_PREFIX)
