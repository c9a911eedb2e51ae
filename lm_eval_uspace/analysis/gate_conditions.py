"""The conditions under which a gate applies, and the check of a new answer against them.

A gate is fitted on graded answers, called the *labelled answers*. Its risk is guaranteed only for
answers that the same model wrote when asked in the same way. `Gate` passes what it knows of a new
answer's model, settings and request to the `why_not...` methods here. Each returns None if the
conditions are met, and otherwise a phrase that completes "The gate defers this answer, as ...".

`RequestValues` maps each setting of a chat request to the list of distinct values that some
requests had, as in `{"generation.temperature": [0.7]}`. A setting that is left out is unknown.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from lm_eval_uspace.analysis import gate_requests
from lm_eval_uspace.analysis.gate_wordings import has_wording
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import conversation_item
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.store.backends import CompletionSettings, ServerSettings
from lm_eval_uspace.store.request_settings import RequestValues, request_mismatches
from lm_eval_uspace.store.schema import ABSENT, Difference, GateCheck, diff, setting_names
from lm_eval_uspace.store.settings import PromptSettings, RunSettings
from lm_eval_uspace.store.trace import AnswerOrigin, TokenEnding
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import join_with_and


@dataclass(frozen=True)
class GateConditions:
    """The model, settings and prompts that a gate applies to.

    The gate's file stores these fields under the key `holds_for`.
    """

    model: str
    """The model's name."""
    settings: Json | None
    """The labelled run's settings as JSON. None if the gate was fitted on a score table."""
    tasks: Sequence[str]
    """The tasks of the labelled answers."""
    labels: str
    """A description of how the labelled answers were graded."""
    wordings: Sequence[Sequence[str]]
    """Pairs of a kind of question and its prompt template. Empty if they are not known."""
    is_named: bool = True
    """False for a score table without a column `model`. `model` is then only the file's name."""
    served_model: str = ""
    """How a server named the model in its completions. Empty if no server did."""
    unknown: Sequence[str] = ()
    """Top-level keys of `settings` that are not compared.

    This is empty unless the gate was made by an older release, which did not store those keys.
    """
    requests: RequestValues = field(default_factory=dict)
    """Request values that `settings` lacks, such as system messages that came with the items."""
    varying_fields: Sequence[str] = ()
    """Request fields that differed from question to question, such as an id. They are ignored."""
    thinks: bool | None = None
    """Whether the labelled answers have thinking. None if only some do, or if it is unknown."""
    is_json: bool | None = None
    """Whether the labelled answers are JSON. None if only some are, or if it is unknown."""
    scores_stop_token: bool | None = None
    """Whether the labelled answers' scores include the stop token. None if mixed or unknown."""

    @cached_property
    def run_settings(self) -> RunSettings:
        """The settings of the labelled answers. For a score table, every field is None."""
        return RunSettings.from_json(self.settings or {})

    @cached_property
    def _labelled_requests(self) -> RequestValues:
        """The request settings of the labelled answers, from `settings` and `requests` together."""
        return gate_requests.run_values(self.run_settings, self.requests)

    def why_not(self, origin: AnswerOrigin, item: Item | None, *, uses_basis: bool) -> str | None:
        """Return why the gate does not apply to an answer, or None if it applies.

        Args:
            origin: The model and settings that produced the answer, as far as known.
            item: The question that was answered, or None if it is unknown.
            uses_basis: Whether the gate reads a score that depends on the basis and block.
        """
        reason = self._why_another_model(origin)
        if reason:
            return reason
        reason = self._why_other_settings(
            self._labelled_requests,
            gate_requests.answer_values(origin, item),
            self._run_differences(origin.settings, uses_basis=uses_basis),
        )
        if reason:
            return reason
        both_are_known = self.thinks is not None and origin.thinks is not None
        if both_are_known and self.thinks != origin.thinks:
            return f"it has {'' if origin.thinks else 'no '}thinking, unlike the labelled answers"
        if not item:
            return None
        # A run made by `uspace import` records its (kind, wording) pairs with its request values.
        imported_wordings = origin.requests.get("wording", ())
        return self._why_another_wording(item, imported_wordings)

    def why_not_request(self, request: Any) -> str | None:
        """Return why the gate does not apply to the answer to a chat request, or None if it does.

        The request's budget is not checked here, since `Gate` checks the answer's actual length.
        """
        body = gate_requests.read_request(request)
        settings = self.run_settings
        # A server can answer under another model name than the requested one. The requested name is
        # therefore checked only if the labelled run used a server, and so recorded such a name too.
        asked_for = str(body.get("model") or "")
        if isinstance(settings.engine, ServerSettings) and not self._matches_model_name(asked_for):
            return f"it is of another model: {asked_for}, not {settings.engine.model}"
        if not gate_requests.has_only_text(request):
            return "it answers a request with more than text, such as an image"
        # If the labelled run steered the model or forced the marker, no chat request can match it.
        if settings.is_steered or settings.think_budget:
            name = "steer" if settings.is_steered else "think_budget"
            return f"it was made under other settings: {name}"

        # The *live* request is the new one, in `body`. `align_with_live` fills in the defaults of
        # omitted sampling options, or drops the options that the server does not apply.
        labelled_values = gate_requests.align_with_live(self._labelled_requests, settings)
        live_values = gate_requests.live_values(body)
        reason = self._why_other_settings(labelled_values, live_values)
        item_without_id = conversation_item("", body["messages"])
        return reason or self._why_another_wording(item_without_id, imported_wordings=())

    def why_not_answer_format(self, answer: str) -> str | None:
        """Return why the gate does not apply to an answer whose request is unknown, or None.

        The answer's text reveals only one thing about the request: whether it asked for JSON.
        """
        if self.is_json is None or self.is_json == is_json_object(answer):
            return None
        return f"it is {'no ' if self.is_json else ''}JSON, unlike the labelled answers"

    def why_not_ending(self, ending: TokenEnding | None) -> str | None:
        """Return a reason if only one side, new or labelled, includes the stop token in its scores.

        `ending` describes the new answer's last tokens. It is None if the answer is unfinished, or
        if the tokens do not show how the answer ends.
        """
        if ending is None or self.scores_stop_token is None:
            return None
        new_has_stop_token = ending.scores_stop_token(all_stop_strings(self.run_settings))
        if new_has_stop_token is None:  # A stop string ended the answer before any stop token.
            return None
        if new_has_stop_token == self.scores_stop_token:
            return None
        return (
            f"it {'has' if new_has_stop_token else 'lacks'} the stop token's log-probability, "
            "unlike the labelled answers. Some servers leave that out of a stream, so stream both "
            "or neither, from the same server"
        )

    def reading(self) -> tuple[CompletionReader, list[str]]:
        """Return what is needed to read a new completion just as the labelled ones were read.

        Returns:
            The reader that splits a completion into thinking and answer, and the stop strings.
        """
        thinks, marker = _thinks_and_marker(self.run_settings)
        # Stop strings depend on the kind of question, which a completion does not show. So the
        # kind of the gate's first wording is taken.
        kinds = [kind for kind, _ in self.wordings]
        kind = kinds[0] if kinds else "short"
        stop_strings = _stop_strings_by_kind(self.run_settings).get(kind, [])
        return CompletionReader.from_options(thinks, marker), stop_strings

    # The model

    def _why_another_model(self, origin: AnswerOrigin) -> str | None:
        """Return why an answer is from another model than the labelled ones, or None.

        The hashes of the weights are compared if both are known. Otherwise the names in the
        server's completions are compared if both are known, and failing that, the models' names.
        """
        labelled_weights = self.run_settings.weights
        weights = origin.settings.weights if origin.settings else None
        other_model = origin.served_model or origin.model
        if labelled_weights and weights:
            is_same = labelled_weights.weights_sha256 == weights.weights_sha256
            other_model = "other weights"
        elif self.served_model and origin.served_model:
            is_same = self.served_model == origin.served_model
        else:
            is_same = self._matches_model_name(origin.model)
        if is_same:
            return None
        return f"it is of another model: {other_model}, not {self.served_model or self.model}"

    def _matches_model_name(self, name: str) -> bool:
        """Return whether the gate's model goes by this name, or either name is unknown."""
        if not (self.is_named and name):
            return True
        known_names = [self.model, self.served_model]
        # A run from a server or from saved files also has the name that its requests or files gave.
        if isinstance(self.run_settings.engine, CompletionSettings):
            known_names.append(self.run_settings.engine.model)
        return any(_is_same_name(known_name, name) for known_name in known_names if known_name)

    # The settings

    def _why_other_settings(
        self,
        labelled: RequestValues,
        actual: RequestValues,
        run_differences: Sequence[Difference] = (),
    ) -> str | None:
        """Return a phrase that names the settings which differ, or None if none does.

        Args:
            labelled: The request settings of the labelled answers.
            actual: The request settings of the new answer.
            run_differences: Further differences, already found between the two runs' settings.
        """
        # A system message such as "Use this: <passage>" differs for each question. So `labelled`
        # holds a name for its *frame*, the fixed text around the passage, instead of the message.
        # A new message with the same frame is replaced by that name, so that the two compare equal.
        comparable_actual = gate_requests.with_frame_names(actual, labelled)
        # `request_mismatches` lists the actual values that no labelled request had.
        differences = request_mismatches(labelled, comparable_actual)
        differences += run_differences
        differences = [
            difference for difference in differences if difference.name not in self.varying_fields
        ]
        if _is_unexpected_conversation(labelled, actual):
            all_else_matches = all(
                difference.path == (gate_requests.HISTORY,) for difference in differences
            )
            if all_else_matches:  # Give a more specific reason than the one below.
                return "it answers a conversation, and the gate holds for single questions"
        if differences:
            return f"it was made under other settings: {join_with_and(setting_names(differences))}"
        return None

    def _run_differences(
        self, settings: RunSettings | None, *, uses_basis: bool
    ) -> list[Difference]:
        """Return the differences from the labelled run's settings that the gate cannot accept."""
        labelled = self.run_settings
        # Without generation settings on both sides, as for a score table, nothing can be compared.
        if not (labelled.generation and settings and settings.generation):
            return []
        is_same_source = labelled.source == settings.source
        # Each setting has a `GateCheck`, which says when the setting must match. Collect the
        # `GateCheck` values that apply to this pair of runs.
        checks = {
            GateCheck.ALWAYS,
            GateCheck.WITHIN_A_SOURCE if is_same_source else GateCheck.ACROSS_SOURCES,
        }
        if uses_basis or labelled.is_steered:  # Under steering, the basis changes the answers.
            checks.add(GateCheck.IF_LENS_MATTERS)

        # The model's system text is the run's instruction plus the item's own system message. If
        # the gate stores that whole text, `_why_other_settings` compares it. The instruction alone
        # may then differ, so we make it equal in both runs before comparing their settings.
        stores_whole_system_text = gate_requests.SYSTEM in self.requests
        if stores_whole_system_text:
            settings = _with_instruction_of(labelled, settings)
        differences = []
        for difference in diff(labelled, settings):
            is_recorded = difference.path[0] not in self.unknown
            # A setting that one run omits and the other leaves empty is no real difference.
            either_sets_it = any(value not in (ABSENT, None, {}) for value in difference.values)
            if difference.setting.gate in checks and is_recorded and either_sets_it:
                differences.append(difference)
        return differences

    # The wording

    def _why_another_wording(
        self, item: Item, imported_wordings: Sequence[Sequence[str]]
    ) -> str | None:
        if not self.wordings or not item.prompt:  # One side is unknown, so we cannot compare.
            return None
        if self._has_the_wording(item, imported_wordings):
            return None
        return "it answers a prompt in another wording than gate.prompt(question) gives"

    def _has_the_wording(self, item: Item, imported_wordings: Sequence[Sequence[str]]) -> bool:
        """Return whether an item was asked in one of the gate's wordings.

        Args:
            item: The question that was answered.
            imported_wordings: The (kind, wording) pairs that `uspace import` recorded for the
                item's run. If there is none of the item's kind, the item's prompt is matched
                against the gate's wordings instead.
        """
        gate_wordings = [wording for _, wording in self.wordings]
        used_wordings = {wording for kind, wording in imported_wordings if kind == item.kind}
        if used_wordings:
            return used_wordings <= set(gate_wordings)
        return has_wording(item, gate_wordings)


def is_json_object(answer: str) -> bool:
    """Return whether an answer is a JSON object, as `response_format` makes it."""
    try:
        return isinstance(json.loads(answer), dict)
    except (ValueError, RecursionError):
        return False


def all_stop_strings(settings: RunSettings) -> set[str]:
    """Return the strings at which a run's answers end, for any kind of question."""
    stop_strings: set[str] = set()
    for kind_strings in _stop_strings_by_kind(settings).values():
        stop_strings.update(kind_strings)
    return stop_strings


def _thinks_and_marker(settings: RunSettings) -> tuple[bool | None, str | int | None]:
    """Return whether a run's model thinks, and its marker. None means: detect it in each answer."""
    if settings.reading:  # The run was made by `uspace import`.
        thinks, marker = settings.reading.thinking  # An import stores both in this one setting.
        return thinks, marker
    if isinstance(settings.engine, ServerSettings):
        return settings.engine.thinking, settings.engine.think_end_token
    return None, None


def _stop_strings_by_kind(settings: RunSettings) -> Mapping[str, list[str]]:
    if settings.reading:  # The run was made by `uspace import`.
        return settings.reading.stop_strings
    return settings.generation.stop_strings if settings.generation else {}


def _is_unexpected_conversation(labelled: RequestValues, actual: RequestValues) -> bool:
    """Return whether the new request has earlier turns, although no labelled request had any.

    Requests for which this was not recorded count as having no earlier turns.
    """
    # `HISTORY` lists whether requests had earlier turns, as in [False] or [False, True].
    new_has_turns = True in actual.get(gate_requests.HISTORY, ())
    labelled_have_turns = True in labelled.get(gate_requests.HISTORY, ())
    return new_has_turns and not labelled_have_turns


def _with_instruction_of(labelled: RunSettings, settings: RunSettings) -> RunSettings:
    """Return `settings` as they would be under the labelled run's system instruction."""
    # Only `PromptSettings` can hold a system instruction.
    if not (
        isinstance(labelled.prompt, PromptSettings) and isinstance(settings.prompt, PromptSettings)
    ):
        return settings
    if labelled.system == settings.system:
        return settings
    # `example_sha256` is the hash of an example prompt, which changes with the instruction. So it
    # is replaced too, but only if the instructions differ. If they are equal, a different hash
    # reveals some other change in the prompt.
    prompt = settings.prompt.with_changes(
        system=labelled.system, example_sha256=labelled.prompt.example_sha256
    )
    return settings.with_changes(prompt=prompt)


def _is_same_name(first: str, second: str) -> bool:
    """Return whether two model names are equal, ignoring leading parts that only one of them has.

    "Qwen3-8B" matches "Qwen/Qwen3-8B", but "run1/final" does not match "run2/final".
    """
    first_parts = PurePosixPath(first.lower()).parts
    second_parts = PurePosixPath(second.lower()).parts
    endings = zip(reversed(first_parts), reversed(second_parts), strict=False)
    return all(first_part == second_part for first_part, second_part in endings)
