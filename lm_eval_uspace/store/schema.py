"""How a setting is declared, and `diff`, the one way in which settings are compared.

A group of settings is a `SettingsModel`, and each of its fields is annotated with a `Setting`:

    class GenerationSettings(SettingsModel):
        min_p: Annotated[float, Setting(Affects.TOKENS)] = 0.0
        '''Tokens below this share of the likeliest token's probability are never drawn.'''

No other code needs to know the field. `to_json` includes it in the hash that names the run folder.
`diff` finds it when two runs differ in it, and returns its `Setting` too. From that, the callers
decide whether traces can be reused, how a report names the runs, and whether a gate applies.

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


class Affects(Enum):
    """What changes when a setting changes."""

    TOKENS = auto()
    """The answers themselves."""
    SIGNALS = auto()
    """Only the numbers that are recorded for the same tokens."""
    NOTHING = auto()
    """At most where and how fast the work is done. The setting is neither stored nor compared."""


class Prominence(Enum):
    """How readily a setting is named when users are told how runs differ."""

    MAIN = auto()
    """Always named."""
    OTHER = auto()
    """Named in messages. A report's name for a run has it only if it is needed there."""
    DERIVED = auto()
    """Mostly a consequence of another setting, and named only if nothing else differs."""


class GateCheck(Enum):
    """When a gate requires an answer to have the same value as the labelled answers had."""

    ALWAYS = auto()
    NEVER = auto()
    IF_LENS_MATTERS = auto()
    """If the gate reads a score that needs the basis, or the model was steered along it."""
    WITHIN_A_SOURCE = auto()
    """If the answer comes from the same kind of source, such as a server."""
    ACROSS_SOURCES = auto()
    """If the answer comes from another kind of source."""


@dataclass(frozen=True)
class Setting:
    """The declaration of one field of a `SettingsModel`."""

    affects: Affects
    name: str | None = None
    """The name that users know it by, if that is not the field's name."""
    prominence: Prominence = Prominence.OTHER
    gate: GateCheck = GateCheck.ALWAYS
    is_limit: bool = False
    """Whether it only ends an answer or its thinking, so that the tokens before are the same."""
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
    """Whether the part's fields are stored among its parent's, and not under a key."""
    gate: GateCheck | None = None
    """If given, it replaces the `gate` of all the part's settings."""


UNDECLARED = Setting(Affects.TOKENS)
"""What is assumed of a field without a `Setting`: that it changes the tokens, which is safest."""


class Absent(Enum):
    """The type of `ABSENT`."""

    ABSENT = auto()


ABSENT = Absent.ABSENT
"""The value of a key that a dict lacks. It differs from None, which can mean "remove this"."""


class Entry(NamedTuple):
    """One single value within a model. A dict has an entry for each of its keys."""

    name: str
    """The name that users know it by."""
    setting: Setting
    value: Any


class Difference(NamedTuple):
    """One single value in which some models differ."""

    path: tuple[str, ...]
    """The keys that lead to the value in the stored form."""
    name: str
    """The name that users know it by."""
    setting: Setting
    values: tuple[Any, ...]
    """The value in each of the compared models, or `ABSENT`."""

    @property
    def shown_values(self) -> list[str]:
        """Each value as a text for a message."""
        return ["unset" if value is ABSENT else setting_text(value) for value in self.values]


class SettingsModel(BaseModel):
    """The base class of a group of settings. It is immutable, and takes only keywords."""

    # `defer_build` spares a program the cost of the models that it never uses.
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
            problem = error.errors()[0]
            if problem["type"] == "missing":
                raise UspaceError(f"{problem['loc'][-1]} is missing.") from None
            name = _key_at(stored, problem["loc"])
            reason = problem["msg"].removeprefix("Value error, ")
            # The value is not quoted for a dict, which may hold a secret.
            value = "" if isinstance(problem["input"], dict) else f"={problem['input']}"
            raise UspaceError(f"{name}{value} is not valid: {reason}.") from None

    @classmethod
    def declaration(cls, field_name: str) -> Setting | NestedSettings:
        """Return what a field is annotated with, or `UNDECLARED`."""
        field = cls.model_fields.get(field_name)
        for annotation in field.metadata if field else ():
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
        # `HIDDEN_PREFIX` is "[hidden", so the placeholder is "[hidden]".
        return hide_secrets(value) if isinstance(value, dict) else f"{HIDDEN_PREFIX}]"

    def with_changes(self, **changes: Any) -> "Self":
        """Return a copy with these fields changed."""
        # `model_fields_set` has the fields that were given a value. The others stay unset.
        unchanged = {name: self._values()[name] for name in self.model_fields_set}
        return type(self)(**(unchanged | changes))

    def __eq__(self, other: object) -> bool:
        """Return whether `diff` finds no difference, so that `==` and `diff` always agree."""
        return isinstance(other, type(self)) and not diff(self, other)

    def __hash__(self) -> int:
        # Values can be lists, which have no hash. Equal models have at least the same paths.
        return hash(frozenset(self.entries))

    def to_json(self) -> Json:
        """Return the stored form, which is also what is hashed.

        A field that has its default is left out, so a new setting changes no existing fingerprint.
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
        """Every single value that affects something and is not None, by its stored path."""
        entries = {}
        for name, key, declaration, value in self._relevant_fields():
            if isinstance(declaration, NestedSettings):
                prefix = () if declaration.is_inline else (key,)
                for path, entry in value.entries.items():
                    setting = replace(entry.setting, gate=declaration.gate or entry.setting.gate)
                    entries[prefix + path] = entry._replace(setting=setting)
            elif value is not None:
                for inner_keys, leaf in _leaves(value):
                    is_named_by_key = declaration.diffs_by_key and inner_keys
                    field_known_as = declaration.name or name
                    known_as = inner_keys[0] if is_named_by_key else field_known_as
                    entries[(key, *inner_keys)] = Entry(known_as, declaration, leaf)
        return entries

    def _values(self) -> Json:
        """Return the value of each declared field, and then those of any undeclared ones."""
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
                field = type(self).model_fields.get(name)
                key = field.alias if field and field.alias else name
                yield name, key, declaration, value

    def _has_default(self, name: str, value: Any) -> bool:
        field = type(self).model_fields.get(name)
        return field is not None and not field.is_required() and value == field.default


def diff(*models: SettingsModel) -> list[Difference]:
    """Return each single value that is not the same in all the models, in the order of the fields.

    Settings that affect nothing are never listed. The caller picks the differences that matter
    for its purpose, by their declarations.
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

    # {} against {"a": 1} differs twice: at the dict's own path, since an empty dict is a single
    # value, and at the path of "a". Only the second is kept.
    parents = {difference.path[:-1] for difference in differences}
    return [difference for difference in differences if difference.path not in parents]


def setting_names(differences: Iterable[Difference]) -> list[str]:
    """Return the users' names for the settings that differ, each once, for a message.

    `DERIVED` settings mostly differ because another one does, so they are named only if nothing
    else differs.
    """
    differences = list(differences)
    causes = [
        difference
        for difference in differences
        if difference.setting.prominence is not Prominence.DERIVED
    ]
    return list(dict.fromkeys(difference.name for difference in causes or differences))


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
    """Yield each value within nested dicts, with the keys that lead to it."""
    if not (isinstance(value, dict) and value):
        yield (), value
        return
    for key, child in value.items():
        for inner_keys, leaf in _leaves(child):
            yield (str(key), *inner_keys), leaf


def _is_same(left: Any, right: Any) -> bool:
    """Return whether two values mean the same. 1 is 1.0 and a tuple is a list, but 1 isn't True."""
    if left == right:
        return isinstance(left, bool) == isinstance(right, bool)
    # A tuple and a list with the same entries are unequal, but have the same hash as JSON.
    # `ABSENT` is ruled out first, since it cannot be written as JSON.
    return isinstance(left, list | tuple) and right is not ABSENT and digest(left) == digest(right)
