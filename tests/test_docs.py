"""The manual names every flag and argument, and its links and examples hold."""

import argparse
import re
from importlib import import_module

import pytest
from places import TESTS

import lm_eval_uspace
from lm_eval_uspace import load_model
from lm_eval_uspace.cli import COMMANDS
from lm_eval_uspace.data.loading import METADATA_KEYS
from lm_eval_uspace.model.options import OUR_MODEL_ARGS
from lm_eval_uspace.report.views import view_names
from lm_eval_uspace.scores.registry import SCORES

ROOT = TESTS.parent
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
}


def flags_of(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            yield from (
                flag for subparser in action.choices.values() for flag in flags_of(subparser)
            )


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_on_the_page_of_commands(command):
    parser = argparse.ArgumentParser()
    page = PAGES[ROOT / "docs/reference/commands.md"]
    import_module(f"lm_eval_uspace.cli.{command.replace('import', 'import_')}").add_arguments(
        parser
    )
    flags = set(flags_of(parser)) - {"-h", "--help"}
    assert f"uspace {command}" in page
    assert [flag for flag in flags if not re.search(f"`{flag}[` ]", page)] == []


def test_every_argument_file_and_single_pass_score_is_named():
    manual = "".join(PAGES.values())
    scores = [name for name, score in SCORES.items() if score.formula and "deepconf_" not in name]
    files = [f"{name}.csv" for name in view_names()]
    names = (*OUR_MODEL_ARGS, *METADATA_KEYS, *files, *scores)
    assert [name for name in names if not re.search(f'[`"]{name}[`"=]', manual)] == []


def test_every_link_leads_somewhere():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), f"{path.name}: {file}"
            headings = re.findall("^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert not anchor or anchor in anchors, f"{path.name}: {file}#{anchor}"


def test_every_page_that_the_source_names_exists():
    missing = []
    for folder in ("lm_eval_uspace", "configs", "tasks", "benchmarks"):
        for path in (ROOT / folder).rglob("*"):
            if path.suffix not in (".py", ".yaml", ".j2", ".html", ".js"):
                continue
            for page in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8")):
                if ROOT / page not in PAGES:
                    missing.append(f"{path.relative_to(ROOT)} names {page}")
    assert missing == []


def test_every_public_name_is_in_the_api_reference():
    page = PAGES[ROOT / "docs/reference/api.md"]
    documented = re.findall(r"^::: lm_eval_uspace\.(\w+)$", page, re.MULTILINE)
    assert sorted(documented) == sorted(lm_eval_uspace.__all__)


def test_the_examples_of_reading_and_of_tokens_run(thinker):
    blocks = re.findall("```python\n(.*?)```", PAGES[ROOT / "docs/guides/python.md"], re.DOTALL)
    model = load_model(thinker)
    names = {"model": model, "reply": model.read("Who?", "so</think>Rome")}
    exec("\n".join(blocks[1:3]), names)
    assert names["right"].scores["mean_nll"] != names["wrong"].scores["mean_nll"]
    assert 0 < names["answer_ambiguity"](names["trace"]) < 1
