"""Templates here are written for these tests, each with the habit of a real family."""

import json
from pathlib import Path

import pytest
import tiny
import yaml

from lm_eval_uspace import UspaceError
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import chat_messages
from lm_eval_uspace.model.leaks import HARMONY_MARKER
from lm_eval_uspace.model.options import find_profile, merge_options
from lm_eval_uspace.model.prompt_encoder import PromptEncoder, choose_setup
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.utils.files import bundled_folder

MODEL = tiny.random_model()
PLAIN = tiny.PLAIN_TEMPLATE


def prompting(tail):
    return PLAIN + "{% if add_generation_prompt %}" + tail + "{% endif %}"


OFF_CLOSES = prompting("{% if enable_thinking is false %}<think></think>{% endif %}")
OFF_BY_DEFAULT = prompting("{% if not enable_thinking %}<|channel>thought<channel|>{% endif %}")
ON_ONLY_OPENS = "{% if enable_thinking %}!{% endif %}{# <|channel> #}" + PLAIN
ALWAYS_OPENS = prompting("<think>\n")
MENTIONS = "{# strips </think> from earlier turns #}" + PLAIN
BY_EFFORT = "{# [THINK] #}[SETTINGS]{{ reasoning_effort or 'none' }}" + PLAIN
NEVER_OFF = (
    "{% if enable_thinking is false %}{{ raise_exception('No.') }}{% endif %}" + ALWAYS_OPENS
)
CHANNELS = "{# <|channel|>analysis<|message|> #}" + PLAIN


def setup_of(template, *, gen_kwargs=None, system=None, added=("<think>", "</think>"), **args):
    spec = ModelSpec(MODEL, tokenizer=tiny.tokenizer(template, added), **args)
    return PromptEncoder(spec, choose_setup(spec, gen_kwargs or {}, system))


@pytest.mark.parametrize(
    ("template", "args", "marker"),
    [
        (None, {}, None),
        (PLAIN, {}, None),
        (OFF_CLOSES, {}, "</think>"),
        (OFF_CLOSES, {"thinking": False}, None),
        (OFF_CLOSES, {"enable_thinking": False}, None),
        (OFF_CLOSES, {"chat_template_args": {"enable_thinking": False}}, None),
        (OFF_BY_DEFAULT, {}, "<channel|>"),
        (ON_ONLY_OPENS, {}, "<channel|>"),
        (ALWAYS_OPENS, {}, "</think>"),
        (prompting("<think></think>"), {}, None),
        (MENTIONS, {"thinking": True}, "</think>"),
        (MENTIONS, {"thinking": False}, None),
        (CHANNELS, {}, HARMONY_MARKER),
        (NEVER_OFF, {}, "</think>"),
        (BY_EFFORT, {"thinking": False}, None),
        (PLAIN, {"think_end_token": "Answer:"}, "Answer:"),
        (PLAIN, {"think_end_token": 262}, " hmm"),
    ],
)
def test_thinking_is_read_from_the_template(template, args, marker):
    setup = setup_of(template, **args)
    assert (setup.marker and setup.marker.text) == marker
    assert marker is None or marker not in setup.chat.render("?")


def test_reasoning_effort_is_a_switch_where_its_default_is_none():
    on = setup_of(BY_EFFORT)
    assert on.marker.text == "[/THINK]"
    assert "[SETTINGS]high" in on.chat.render("?")


def test_a_marker_is_one_token_or_several():
    assert setup_of(ALWAYS_OPENS).marker.token is not None
    assert setup_of(ALWAYS_OPENS, added=()).marker.token is None


@pytest.mark.parametrize(
    ("template", "args", "fix"),
    [
        (MENTIONS, {}, "thinking=True or thinking=False"),
        (PLAIN, {"thinking": True}, "think_end_token"),
        (prompting("{% if enable_thinking %}<ponder>{% endif %}"), {}, "think_end_token"),
        ("{# [THINK] #}" + ALWAYS_OPENS, {}, "several.*think_end_token"),
        (ALWAYS_OPENS, {"thinking": False}, "Drop thinking=False"),
        (prompting("<think></think>"), {"thinking": True}, "prompt itself closes"),
        (PLAIN, {"think_end_token": 9999}, "not a token"),
        (ALWAYS_OPENS, {"stop_tokens": "</think>"}, "without also ending its thinking"),
        (PLAIN, {"stop_tokens": "two words"}, "not one token"),
        (PLAIN, {"gain": "efective"}, "effective or stored"),
        (PLAIN, {"block": "ten"}, "must be int"),
        ("{{ messages[-1].content }}", {"system": "Be brief."}, "drops --system_instruction"),
        (PLAIN, {"gen_kwargs": {"temprature": 1}}, "Did you mean temperature"),
        (PLAIN, {"gen_kwargs": {"num_beams": 2}}, "Unknown key"),
        (PLAIN, {"gen_kwargs": {"top_p": 0.9}}, "Set a temperature"),
        (PLAIN, {"gen_kwargs": {"top_p": 95, "temperature": 1}}, "at most 1"),
        (PLAIN, {"gen_kwargs": {"do_sample": False, "temperature": 1}}, "contradicts"),
        (PLAIN, {"gen_kwargs": {"max_gen_toks": 0}}, "budget"),
    ],
)
def test_doubt_or_a_mistake_stops_and_names_the_argument(template, args, fix):
    with pytest.raises(UspaceError, match=fix):
        setup_of(template, **args)


def test_a_base_model_gets_the_plain_prompt_and_stops_at_the_end_of_its_line():
    setup = setup_of(None)
    assert setup.rules.decode(setup.chat.encode("Why?")) == "Why?"
    assert setup.generation.stop_strings["short"] == ["\n"]


def test_the_date_is_fixed():
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %B %Y') }}{% endif %}" + PLAIN
    assert setup_of(template).chat.render("?") == "01 January 2026<bos><user>?<eos><assistant>"


def test_the_end_of_turn_stops_a_model_whose_checkpoint_forgets_it():
    setup = setup_of(PLAIN.replace("<eos>", "<pad>\n"))
    assert setup.generation.stop_tokens == [tiny.IDS["pad_token_id"], tiny.IDS["eos_token_id"]]


@pytest.mark.parametrize(
    ("checkpoint", "template", "args", "expected"),
    [
        ({}, PLAIN, {}, (0, 1, 0)),
        ({"temperature": 0.3}, PLAIN, {}, (0, 1, 0)),
        ({}, ALWAYS_OPENS, {}, (0.6, 0.95, 0)),
        ({"do_sample": True, "top_p": 0.8}, PLAIN, {}, (1, 0.8, 0)),
        ({"do_sample": True, "top_k": 20}, PLAIN, {"temperature": 0.5}, (0.5, 1, 20)),
        ({"do_sample": True, "top_k": 20}, PLAIN, {"gen_kwargs": {"temperature": 0}}, (0, 1, 0)),
        ({}, PLAIN, {"temperature": 0.5, "gen_kwargs": {"temperature": 0.7}}, (0.7, 1, 0)),
        ({}, PLAIN, {"gen_kwargs": {"do_sample": True}}, (1, 1, 0)),
    ],
)
def test_sampling_has_no_hidden_default(checkpoint, template, args, expected, tmp_path):
    folder = tiny.save(MODEL, tmp_path, template)
    (tmp_path / "generation_config.json").write_text(json.dumps(checkpoint))
    args = dict(args)
    asked = args.pop("gen_kwargs", {})
    generation = choose_setup(ModelSpec(folder, **args), asked).generation
    assert (generation.temperature, generation.top_p, generation.top_k) == expected


def test_a_prompt_that_does_not_fit_is_an_error_with_a_budget_that_does():
    items = [Item(str(n), "short", "?", "x" * n, "y") for n in (70, 90, 10)]
    tight, fitting = setup_of(None, max_length=100), setup_of(None, max_length=100, max_gen_toks=10)
    prompts = list(map(fitting.encode, items))
    assert list(map(len, prompts)) == [70, 90, 10]
    fitting.check_prompts_fit_context("task", items, prompts)
    with pytest.raises(UspaceError, match="2 of the prompts.*item 90.*max_gen_toks=10"):
        tight.check_prompts_fit_context("task", items, prompts)


def test_magistral_gets_its_control_tokens_and_its_own_system_prompt(tmp_path):
    controls = ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]", "[THINK]", "[/THINK]"]
    folder = tiny.save(MODEL, tmp_path, None, added=controls)
    (tmp_path / "SYSTEM_PROMPT.txt").write_text("a[THINK]b[/THINK]c")
    spec = ModelSpec(folder, profile="magistral-small-2507")
    setup = PromptEncoder(spec, choose_setup(spec, {}))
    assert setup.chat.tokenizer.convert_ids_to_tokens(setup.chat.encode("q")) == [
        "<bos>", "[SYSTEM_PROMPT]", "a", "[THINK]", "b", "[/THINK]", "c", "[/SYSTEM_PROMPT]",
        "[INST]", "q", "[/INST]", "[THINK]",
    ]  # fmt: skip
    turns = setup.chat.encode_conversation(chat_messages("s", ["q", "a", "r"]))
    assert setup.chat.tokenizer.decode(turns) == (
        "<bos>[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]q[/INST]a<eos>[INST]r[/INST][THINK]"
    )
    assert setup.marker.text == "[/THINK]"
    assert setup.spec.options.revision == "main"


@pytest.mark.parametrize(
    ("model", "blocks", "budget"),
    [
        ("google/gemma-4-31B-it", 60, 65536),
        ("Qwen/Qwen3.5-27B", 64, 65536),
        ("mistralai/Magistral-Small-2507", 40, 32768),
        ("qwen/qwen3.5-4b", 32, 16384),
    ],
)
def test_the_papers_profiles_are_found_by_name_and_follow_its_rule(model, blocks, budget):
    options = merge_options(model, find_profile(model, None), {"lens": "auto"})
    assert options.block == round(2 * blocks / 3) - 1
    assert options.max_gen_toks == budget
    assert options.gain == "stored"
    assert len(options.revision) == 40
    assert "://" in options.lens


def test_arguments_win_over_a_profile_and_its_paths_are_its_own(tmp_path):
    (tmp_path / "words.json").write_text("{}")
    (profile := tmp_path / "mine.yaml").write_text("block: 1\ntop_k: 5\nterms: words.json")
    options = ModelSpec(MODEL, profile=str(profile), top_k=7).options
    assert options.block == 1
    assert options.top_k == 7
    assert Path(options.terms) == tmp_path / "words.json"


@pytest.mark.parametrize(
    ("text", "fix"), [("blok: 3", "Did you mean block"), ("- a", "key: value"), ("a: [", "Cannot")]
)
def test_a_bad_profile_is_refused(text, fix, tmp_path):
    (profile := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UspaceError, match=fix):
        ModelSpec(MODEL, profile=str(profile))


def test_run_files_name_models_that_have_a_profile():
    for name in ("paper", "qwen3.5-4b"):
        config = yaml.safe_load((bundled_folder("configs") / f"{name}.yaml").read_text())
        assert find_profile(config["model_args"]["pretrained"], None)


def test_the_identity_follows_the_weights_and_not_their_place(tmp_path):
    def identity(model, name, **saving):
        folder = tiny.save(model, tmp_path / name)
        if saving:
            (tmp_path / name / "model.safetensors").unlink()
            model.save_pretrained(folder, **saving)
        return ModelSpec(folder).identity

    other = tiny.random_model(seed=1)
    assert identity(MODEL, "a") == identity(MODEL, "b") != identity(other, "a")
    assert identity(MODEL, "c", max_shard_size=50_000) != identity(
        other, "d", max_shard_size=50_000
    )
