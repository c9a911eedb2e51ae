import pytest
import tiny

from lm_eval_uspace.model.chat import ChatFormatter
from lm_eval_uspace.model.leaks import HARMONY_MARKER
from lm_eval_uspace.model.thinking import closing_text
from lm_eval_uspace.store.settings import ThinkingMarker

REFUSES_OFF = "{% if enable_thinking is false %}{{ raise_exception('It must think.') }}{% endif %}"


def template(*, closes=None, field="reasoning_content", off=""):
    """`closes` is written after a turn's reasoning, and `off` ends a prompt without thinking."""
    reasoning = "{% if m.FIELD %}<think>{{ m.FIELD + CLOSES }}{% endif %}" if closes else ""
    return (
        "<system>Think between <think> and </think>\n\n\n"
        "{% for m in messages %}<{{ m.role }}>"
        + reasoning.replace("FIELD", field).replace("CLOSES", repr(closes))
        + "{{ m.content }}<eos>{% endfor %}{% if add_generation_prompt %}<assistant>"
        + f"{{{{ {off!r} if enable_thinking is false else '' }}}}{{% endif %}}"
    )


def closing(text, marker="</think>", form="template"):
    chat = ChatFormatter(tiny.tokenizer(text), form, {"enable_thinking": True})
    return closing_text(chat, ThinkingMarker(text=marker, token=None))


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("closes", ["\n</think>\n", "</think>", " </think>\n\n"])
def test_a_finished_turn_decides_even_against_the_empty_block(closes, field):
    assert closing(template(closes=closes, field=field, off="<think>\n\n</think>\n\n")) == closes


@pytest.mark.parametrize(
    ("off", "marker", "expected"),
    [
        ("<think>\n\n</think>\n", "</think>", "\n</think>\n"),
        ("<think></think>", "</think>", "</think>"),
        ("</think>", "</think>", "</think>"),
        ("[THINK]thought\n[/THINK]", "[/THINK]", "\n[/THINK]"),
    ],
)
def test_the_empty_block_gives_the_markers_half_of_its_white_space(off, marker, expected):
    assert closing(template(off=off), marker) == expected


@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        ("</think>", "\n</think>\n\n"),
        ("<channel|>", "\n<channel|>"),
        *(
            (marker, marker)
            for marker in ("[/THINK]", "</seed:think>", HARMONY_MARKER, "<unknown>")
        ),
    ],
)
def test_where_no_template_shows_it_the_family_decides(marker, expected):
    assert closing(template(), marker) == expected
    assert closing(REFUSES_OFF + template(), marker) == expected
    assert closing(None, marker, "plain") == expected


@pytest.mark.parametrize("form", ["task", "plain"])
def test_the_template_is_read_even_if_it_does_not_make_the_prompts(form):
    assert closing(template(closes="</think>\n"), form=form) == "</think>\n"
