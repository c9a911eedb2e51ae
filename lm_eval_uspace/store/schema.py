"""Classes for declaring settings, and `diff`, which all code uses to compare settings.

A group of settings is a `SettingsModel`, and each of its fields is annotated with a `Setting`:

    class GenerationSettings(SettingsModel):
        min_p: Annotated[float, Setting(Affects.TOKENS)] = 0.0
        '''Tokens below this share of the likeliest token's probability are never drawn.'''

That declaration is enough to store and compare the field. `to_json` includes the field in the JSON
whose hash names the run folder. When two runs differ in the field, `diff` returns both values and
the `Setting`. Callers use the `Setting` to decide whether traces can be reused, how a report names
the runs, and whether a gate applies.

In this module, a *model* is a pydantic model of settings, and never a language model.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.redaction import HIDDEN_PREFIX, hide_secrets

if TYPE_CHECKING:  # Python 3.10 has no `typing.Self`.
    from typing_extensions import Self

# The text that is stored in place of a secret: "[hidden]".
_SECRET_PLACEHOLDER = f"{HIDDEN_PREFIX}]"


class Affects(Enum):
    """What changes when a setting changes."""

    TOKENS = auto()
    """The answers themselves."""
    SIGNALS = auto()
    """Only the numbers that are recorded for the same tokens."""
    NOTHING = auto()
    """At most the speed or the device. Such a setting is neither stored nor compared."""


class Prominence(Enum):
    """Whether a setting that differs between runs is named in messages and in the runs' tags."""

    MAIN = auto()
    """Always named in both messages and tags."""
    OTHER = auto()
    """Named in messages, but in a tag only if it is needed to tell the runs apart."""
    DERIVED = auto()
    """Mostly a consequence of another setting, and named only if nothing else differs."""


class GateCheck(Enum):
    """When a gate checks a setting.

    The *labelled run* is the graded run on which the gate's threshold was fitted. If a setting is
    checked, the gate applies only to new answers that were generated with that run's value.
    """

    ALWAYS = auto()
    NEVER = auto()
    IF_LENS_MATTERS = auto()
    """If the gate's score needs the basis, or the labelled run used steering."""
    WITHIN_A_SOURCE = auto()
    """If the new answer and the labelled run have the same source. Any two servers count as one."""
    ACROSS_SOURCES = auto()
    """If the new answer and the labelled run have different sources, such as a server and vLLM.

    An example is the list of sampling options that a server ignores. A gate that was made on a
    server that ignores `top_k` does not apply to local weights, which do use `top_k`.
    """


@dataclass(frozen=True)
class Setting:
    """The declaration of one field of a `SettingsModel`. Below, "it" is that field."""

    affects: Affects
    name: str | None = None
    """The name that users know it by, if that is not the field's name."""
    prominence: Prominence = Prominence.OTHER
    gate: GateCheck = GateCheck.ALWAYS
    is_limit: bool = False
    """Whether it only decides where an answer or its thinking is cut off, as a budget does."""
    is_secret: bool = False
    """Whether it may hold a credential. If so, a placeholder is stored in its place."""
    diffs_by_key: bool = False
    """For a dict, whether messages name the key that differs (`top_k`), and not the whole field."""
    stores_default: bool = False
    """Whether it is stored even when it has its default value.

    This is set only for fields that earlier releases always stored, so that the fingerprints of
    existing runs stay the same.
    """


@dataclass(frozen=True)
class NestedSettings:
    """The declaration of a field that holds a further `SettingsModel`."""

    is_inline: bool = False
    """Whether the nested model's fields are stored next to the parent's, and not under a key."""
    gate: GateCheck | None = None
    """Replaces the `gate` of every setting in the nested model. With None, each keeps its own."""


UNDECLARED = Setting(Affects.TOKENS)
"""The declaration of a field without a `Setting`. To be safe, we assume it changes the tokens."""


class Absent(Enum):
    """The type of `ABSENT`."""

    ABSENT = auto()


ABSENT = Absent.ABSENT
"""Marks a value that one of the compared models does not have.

None cannot be used for this, because None is a real value inside a dict setting. For example,
`{"top_k": None}` removes `top_k` from a server's requests.
"""


class Entry(NamedTuple):
    """One leaf value of a model: a field's value or, if that is a dict, the value of one key."""

    name: str
    """The name by which users know the setting."""
    setting: Setting
    value: Any


class Difference(NamedTuple):
    """One leaf value in which the compared models differ."""

    path: tuple[str, ...]
    """The keys that lead to the value in the stored form."""
    name: str
    """The name by which users know the setting."""
    setting: Setting
    values: tuple[Any, ...]
    """The value in each of the compared models, or `ABSENT`."""

    @property
    def shown_values(self) -> list[str]:
        """Each value as a text for a message."""
        return ["unset" if value is ABSENT else setting_text(value) for value in self.values]


class SettingsModel(BaseModel):
    """The base class of a group of settings. It is immutable, and takes only keywords."""

    # With `defer_build`, pydantic builds a model's validator on first use, which speeds up imports.
    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True, defer_build=True)

    @classmethod
    def from_json(cls, stored: Json) -> "Self":
        """Build the model from its stored form, or from a user's arguments.

        Raises:
            UspaceError: If a value is not valid, or a key is unknown.
        """
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            # Only the first problem is reported. Its "loc" is the path to the faulty value.
            problem = error.errors()[0]
            if problem["type"] == "missing":
                raise UspaceError(f"{problem['loc'][-1]} is missing.") from None
            name = _key_at(stored, problem["loc"])
            reason = problem["msg"].removeprefix("Value error, ")
            value = problem["input"]
            # A dict's contents are left out of the message, because they may include a secret.
            subject = name if isinstance(value, dict) else f"{name}={value}"
            raise UspaceError(f"{subject} is not valid: {reason}.") from None

    @classmethod
    def declaration(cls, field_name: str) -> Setting | NestedSettings:
        """Return what a field is annotated with, or `UNDECLARED`."""
        field = cls.model_fields.get(field_name)
        if field is None:  # A subclass with `extra="allow"` accepts fields that it does not define.
            return UNDECLARED
        for annotation in field.metadata:
            if isinstance(annotation, Setting | NestedSettings):
                return annotation
        return UNDECLARED

    @classmethod
    def is_secret(cls, field_name: str) -> bool:
        """Return whether a field may hold a credential."""
        declaration = cls.declaration(field_name)
        return isinstance(declaration, Setting) and declaration.is_secret

    @field_validator("*")
    @classmethod
    def _hide_secret(cls, value: Any, info: ValidationInfo) -> Any:
        """Replace a secret with a placeholder. A dict keeps the values that are not secret."""
        if value is None or not cls.is_secret(str(info.field_name)):
            return value
        if isinstance(value, dict):
            return hide_secrets(value)
        return _SECRET_PLACEHOLDER

    def with_changes(self, **changes: Any) -> "Self":
        """Return a copy with these fields changed."""
        # A field that was never set must stay unset in the copy, because a subclass such as
        # `RequestSettings` distinguishes a value that was given from a default.
        explicit_values = {name: self._values()[name] for name in self.model_fields_set}
        return type(self)(**(explicit_values | changes))

    def __eq__(self, other: object) -> bool:
        """Return whether `diff` finds no difference, so that `==` and `diff` always agree."""
        return isinstance(other, type(self)) and not diff(self, other)

    def __hash__(self) -> int:
        # Only the keys of `entries` are hashed, since a value can be an unhashable list.
        return hash(frozenset(self.entries))

    def to_json(self) -> Json:
        """Return the stored form, which is also what is hashed.

        A field that has its default is left out, so a new setting changes no existing fingerprint.
        The exception is a field that is declared with `stores_default`.
        """
        stored: Json = {}
        for name, key, declaration, value in self._relevant_fields():
            if isinstance(declaration, Setting):
                if declaration.stores_default or not self._has_default(name, value):
                    stored[key] = value
            elif declaration.is_inline:
                stored.update(value.to_json())
            else:
                stored[key] = value.to_json()
        return stored

    @cached_property
    def entries(self) -> dict[tuple[str, ...], Entry]:
        """The model's leaf values, by their path of keys, such as ("generation", "min_p").

        Fields that are None, or are declared with `Affects.NOTHING`, are left out. A None inside a
        dict is kept.
        """
        entries = {}
        for name, key, declaration, value in self._relevant_fields():
            if isinstance(declaration, NestedSettings):
                prefix = () if declaration.is_inline else (key,)
                for path, entry in value.entries.items():
                    setting = entry.setting
                    if declaration.gate is not None:
                        setting = replace(setting, gate=declaration.gate)
                    entries[prefix + path] = entry._replace(setting=setting)
            elif value is not None:
                for inner_keys, leaf in _leaves(value):
                    if declaration.diffs_by_key and inner_keys:
                        shown_name = inner_keys[0]
                    else:
                        shown_name = declaration.name or name
                    entries[(key, *inner_keys)] = Entry(shown_name, declaration, leaf)
        return entries

    def _values(self) -> Json:
        """Return all values by field name, with any extra fields that `extra="allow"` let in."""
        declared = {name: getattr(self, name) for name in type(self).model_fields}
        return declared | (self.model_extra or {})

    def _relevant_fields(self) -> Iterator[tuple[str, str, Setting | NestedSettings, Any]]:
        """Yield the name, stored key, declaration and value of each field that affects a run."""
        for name, value in self._values().items():
            declaration = self.declaration(name)
            if isinstance(declaration, NestedSettings):
                is_relevant = value is not None
            else:
                is_relevant = declaration.affects is not Affects.NOTHING
            if is_relevant:
                field = type(self).model_fields.get(name)  # None for an extra field.
                key = field.alias if field and field.alias else name
                yield name, key, declaration, value

    def _has_default(self, name: str, value: Any) -> bool:
        field = type(self).model_fields.get(name)
        return field is not None and not field.is_required() and value == field.default


def diff(*models: SettingsModel) -> list[Difference]:
    """Return each leaf value that is not the same in all the models, in the order of the fields.

    Settings that affect nothing are never listed. A caller can filter the differences further by
    their `setting`, for example to keep only those that affect the tokens.
    """
    all_entries: dict[tuple[str, ...], Entry] = {}
    for model in models:
        all_entries |= model.entries

    differences = []
    for path, entry in all_entries.items():
        values = [
            model.entries[path].value if path in model.entries else ABSENT for model in models
        ]
        if not all(_is_same(values[0], value) for value in values[1:]):
            differences.append(Difference(path, entry.name, entry.setting, tuple(values)))

    # Comparing {} with {"a": 1} gives two differences: one at the dict's path, since an empty dict
    # is a leaf, and one at the path of "a". Only the second is kept, as it is more precise.
    parents = {difference.path[:-1] for difference in differences}
    return [difference for difference in differences if difference.path not in parents]


def setting_names(differences: Iterable[Difference]) -> list[str]:
    """Return the users' names for the settings that differ, each once, for a message.

    `DERIVED` settings mostly differ because another one does, so they are named only if nothing
    else differs.
    """
    differences = list(differences)
    non_derived = [
        difference
        for difference in differences
        if difference.setting.prominence is not Prominence.DERIVED
    ]
    to_name = non_derived or differences
    return list(dict.fromkeys(difference.name for difference in to_name))


def setting_text(value: Any) -> str:
    """Return a setting's value as a text: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value)


def _key_at(stored: Any, location: tuple[int | str, ...]) -> str:
    """Return the name of the setting that a pydantic error is about.

    The error's `location` mixes keys with the names of types, as in ("top_p", "float"). So it is
    followed through `stored`, and the last step that is a real key is returned.
    """
    innermost_key = "a setting"
    for step in location:
        if isinstance(stored, dict) and step in stored:
            innermost_key = str(step)
            stored = stored[step]
    return innermost_key


def _leaves(value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each value within nested dicts, with the keys that lead to it.

    `{"a": {"b": 1}}` yields `(("a", "b"), 1)`. An empty dict, or a value that is not a dict, is
    itself a leaf and has no keys.
    """
    if not isinstance(value, dict) or not value:
        yield (), value
        return
    for key, child in value.items():
        for inner_keys, leaf in _leaves(child):
            yield (str(key), *inner_keys), leaf


def _is_same(left: Any, right: Any) -> bool:
    """Return whether two values are equal as settings. (1, 2) equals [1, 2], but 1 is not True."""
    if left == right:
        # Python considers 1 and True equal, so either both values must be bools or neither.
        return isinstance(left, bool) == isinstance(right, bool)
    # Python considers (1, 2) and [1, 2] unequal. `digest` hashes a value's JSON, which is the same
    # for both. `ABSENT` is ruled out first, since it cannot be written as JSON.
    return isinstance(left, list | tuple) and right is not ABSENT and digest(left) == digest(right)
