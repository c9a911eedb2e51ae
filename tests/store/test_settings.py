"""Typed settings: how they are stored and compared, and that a new one is a single field."""

import json
from dataclasses import replace
from typing import Annotated

import pytest
from made_runs import Report, make_cell

from lm_eval_uspace import UspaceError, load_gate, load_runs
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.prompts import short_item
from lm_eval_uspace.sources.source import ReusePolicy
from lm_eval_uspace.store.backends import BackendInfo, ServerSettings, SourceName, VllmSettings
from lm_eval_uspace.store.naming import distinguishing_tags, has_tag
from lm_eval_uspace.store.request_settings import (
    RequestSettings,
    distinct_values,
    request_mismatches,
)
from lm_eval_uspace.store.run import Run, find_run, run_path
from lm_eval_uspace.store.schema import Affects, Setting, diff, setting_names
from lm_eval_uspace.store.settings import NO_BASIS, GenerationSettings, RunSettings

GREEDY = GenerationSettings(
    temperature=0.0, top_p=1.0, top_k=0, budgets={}, stop_strings={}, stop_tokens=[]
)
QUESTION = {"role": "user", "content": "Why?"}


class OldOptions(BackendInfo):
    """A source's options, before the fields below were added."""

    name: SourceName = "tuned"


class NewOptions(OldOptions):
    """The same options with a new field of each kind. No other code knows of these."""

    min_p: Annotated[float, Setting(Affects.TOKENS)] = 0.0
    precision: Annotated[int, Setting(Affects.SIGNALS)] = 32
    workers: Annotated[int, Setting(Affects.NOTHING)] = 1
    login: Annotated[str | None, Setting(Affects.TOKENS, is_secret=True)] = None


def settings_of(engine):
    return RunSettings(engine=engine, generation=GREEDY, basis=NO_BASIS)


def stored_run(root, engine):
    settings = settings_of(engine)
    return Run.create(run_path(root, "m", settings), model="m", settings=settings, basis=None)


def test_a_new_setting_reaches_the_folders_name(tmp_path):
    old = stored_run(tmp_path, OldOptions())

    assert find_run(tmp_path, settings_of(NewOptions())).path == old.path
    assert find_run(tmp_path, settings_of(NewOptions(workers=8))).path == old.path
    assert find_run(tmp_path, settings_of(NewOptions(min_p=0.1))) is None
    assert stored_run(tmp_path, NewOptions(min_p=0.1)).path != old.path
    assert stored_run(tmp_path, NewOptions(precision=16)).path != old.path


@pytest.mark.parametrize(
    ("options", "is_reusable"), [({"min_p": 0.1}, False), ({"precision": 16}, True)]
)
def test_a_new_setting_reaches_reuse(options, is_reusable, tmp_path):
    old = stored_run(tmp_path, OldOptions())
    new = stored_run(tmp_path, NewOptions(**options))

    assert ReusePolicy().can_reuse(new, old) == is_reusable


def test_a_new_setting_reaches_the_reports_names(tmp_path):
    for min_p in (0.0, 0.1):
        make_cell(stored_run(tmp_path / "runs", NewOptions(min_p=min_p)), 30)

    report = Report(tmp_path / "report", tmp_path / "runs")

    assert {row["model"] for row in report.rows("items")} == {"m [min_p=0.0]", "m [min_p=0.1]"}


def test_a_new_setting_reaches_a_gates_conditions(tmp_path):
    labelled = stored_run(tmp_path, NewOptions())
    changed = stored_run(tmp_path, NewOptions(min_p=0.1))
    make_cell(labelled, 120)
    make_cell(changed, 1)
    gate_file = tmp_path / "gate.json"
    assert main(["calibrate", str(labelled.path), "--risk", "0.9", "--out", str(gate_file)]) == 0
    gate = load_gate(gate_file)

    def reason_in(run):
        trace = next(run.traces())
        return gate.reason(replace(trace, item=short_item("1", "Why?", "Oman")))

    assert reason_in(labelled) is None
    assert reason_in(changed) == "it was made under other settings: min_p"


def test_a_secret_is_never_stored_or_shown():
    for engine in (
        NewOptions(login="hunter2"),
        ServerSettings(model="m", extra_body={"api_key": "hunter2"}),
        VllmSettings(hf_token="hunter2"),
    ):
        assert "hunter2" not in json.dumps(engine.to_json())
        assert "hunter2" not in repr(engine)
    assert NewOptions(login="hunter2") == NewOptions(login="hunter3")


@pytest.mark.parametrize(
    ("left", "right", "names"),
    [
        ({}, {"min_p": None}, ["min_p"]),
        ({"min_p": 1}, {"min_p": 1.0}, []),
        ({"flag": 1}, {"flag": True}, ["flag"]),
        ({"ids": (1, 2)}, {"ids": [1, 2]}, []),
        ({"provider": {}}, {"provider": {"order": ["a"], "sort": "b"}}, ["provider"]),
    ],
)
def test_values_are_compared_by_what_they_mean(left, right, names):
    engines = [ServerSettings(model="m", extra_body=fields) for fields in (left, right)]

    assert setting_names(diff(*engines)) == names


def test_a_tag_of_an_earlier_release_still_finds_its_run(tmp_path):
    plain = stored_run(tmp_path, ServerSettings(model="m"))
    penalised = stored_run(tmp_path, ServerSettings(model="m", extra_body={"penalty": 1.1}))

    assert distinguishing_tags([(plain, ""), (penalised, "")]) == ["penalty=off", "penalty=1.1"]
    for tag in ("penalty=1.1", "engine.extra_body.penalty=1.1"):
        assert has_tag(penalised, "", tag)
        assert not has_tag(plain, "", tag)
    assert has_tag(plain, "", "engine.extra_body={}")
    assert not has_tag(penalised, "", "engine.extra_body={}")


def test_an_unknown_setting_in_a_manifest_is_named(tmp_path):
    run = stored_run(tmp_path, OldOptions())
    run.manifest["settings"]["generation"]["beams"] = 4
    (run.path / "manifest.json").write_text(json.dumps(run.manifest))

    with pytest.raises(UspaceError, match=r"beams=4.*upgrade"):
        _ = load_runs(run.path)[0].settings


def test_a_request_becomes_settings():
    body = {
        "model": "m",
        "messages": [{"role": "developer", "content": "Be brief."}, QUESTION],
        "temperature": 0,
        "top_p": 0.9,
        "presence_penalty": 0,
        "seed": 5,
        "response_format": {"type": "json_object"},
    }

    assert RequestSettings.from_body(body).known_values() == {
        "prompt.system": "Be brief.",
        "earlier turns": False,
        "generation.temperature": 0,
        "further fields": {"response_format": {"type": "json_object"}},
    }


def test_a_request_is_outside_only_by_what_both_sides_know():
    def values(*bodies):
        return distinct_values(
            RequestSettings.from_body({"messages": [QUESTION], **body}) for body in bodies
        )

    allowed = values({"temperature": 0}, {"temperature": 1})

    assert not request_mismatches(allowed, values({"temperature": 1.0}, {}))
    assert setting_names(
        request_mismatches(allowed, values({"temperature": 2, "tools": ["search"]}))
    ) == [
        "tools",
        "temperature",
    ]
