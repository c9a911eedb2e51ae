"""The commands that earlier releases ran to write tests/fixtures/format-N, and how to repeat them.

All commands run in a working folder that `Release.unpack` makes. It holds the inputs of format-2
(models, questions, tasks, saved answers), which later fixtures share, and the release's own files.
"""

import hashlib
import json
import re
import shlex
import shutil
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import transformers as hf
from driving import command
from places import TESTS
from safetensors.numpy import save_file
from stub_server import Stub, completion, entry

from lm_eval_uspace.cli import main

SHARED_INPUTS = TESTS / "fixtures" / "format-2"


@dataclass
class Release:
    """The fixtures of one release.

    Attributes:
        name: The folder in tests/fixtures.
        commands: By the name of a folder in `runs`, the commands that generated or imported its
            answers. In a command, `{run_dir}` stands for that folder and `{url}` for a server.
        later_commands: By the same name, the commands that then added scores, studies or verdicts.
            For format-2, those that stored verdicts are not listed.
        not_resumed: Runs that only have to open, because their command now means other settings.
        renamed: Runs that are resumed, but whose command gives a new run another fingerprint.
    """

    name: str
    commands: dict[str, list[str]]
    later_commands: dict[str, list[str]]
    not_resumed: set[str] = field(default_factory=set)
    renamed: set[str] = field(default_factory=set)

    @property
    def folder(self):
        return TESTS / "fixtures" / self.name

    @cached_property
    def expected(self):
        """The numbers, names and decisions that the release itself gave."""
        return json.loads((self.folder / "expected.json").read_text())

    def expected_runs(self, run_name):
        """What is expected of each run folder in `runs/<run_name>`, by the folder's name."""
        runs = self.expected["runs"][run_name]
        if isinstance(runs, dict):  # In format-2 there is always one folder, and so no list.
            runs = [runs]
        return {run["names"]["folder"]: run for run in runs}

    def unpack(self, destination):
        """Make a working folder with all inputs and the models' weights, but no runs."""
        for source in (SHARED_INPUTS, self.folder):
            without_runs = shutil.ignore_patterns("runs")
            shutil.copytree(source, destination, ignore=without_runs, dirs_exist_ok=True)
        checksums = json.loads((SHARED_INPUTS / "expected.json").read_text())["weights"]
        for model, sha256 in checksums.items():
            shutil.copytree(destination / "tokenizer", destination / model, dirs_exist_ok=True)
            assert write_weights(destination / model) == sha256


QUESTIONS = """--tasks uspace_custom --metadata '{"file": "questions.csv"}'"""
NO_REFERENCES = """--tasks uspace_custom --metadata '{"file": "no-references.csv"}'"""
WORDED = (
    """--tasks uspace_custom --metadata '{"file": "questions.csv", "prompt": "Q: {question}"}'"""
)
SHORT = "--gen_kwargs max_gen_toks=10"
BUILT_IN = "--log_samples --device cpu --include_path {tasks} --tasks"
# Each of these four ends within --model_args, so that a command can go on with ",name=value".
LOCAL = "lm_eval --model uspace-hf --model_args run_dir={run_dir},pretrained=thinker"
VLLM = "lm_eval --model uspace-vllm --model_args run_dir={run_dir},pretrained=thinker"
SERVER = "lm_eval --model uspace-api --model_args run_dir={run_dir},base_url={url},model=m"
IMPORT = "uspace import --model_args run_dir={run_dir}"
EXTRA_BODY = (
    "lm_eval --model uspace-api --model_args "
    """'{"run_dir": "{run_dir}", "base_url": "{url}", "model": "m", """
    """"extra_body": {"repetition_penalty": 1.1, "min_p": null, "user": "tester"}}'"""
)
ADD_BASELINES = (
    "uspace score {run_dir} --add p_true,semantic_entropy --limit 4 --samples 3 "
    "--nli_model nli --model_args pretrained=thinker"
)

FORMAT_2 = Release(
    name="format-2",
    commands={
        "own": [f"{LOCAL} {QUESTIONS} {SHORT}"],
        "forced": [f"{LOCAL},think_budget=4 {QUESTIONS} {SHORT} --limit 6"],
        "lens-off": [f"{LOCAL},lens=off {QUESTIONS} {SHORT} --limit 8"],
        "lens-file": [f"{LOCAL},lens=basis.safetensors {QUESTIONS} {SHORT} --limit 4"],
        "stock": [f"{LOCAL},record=True {BUILT_IN} say --apply_chat_template --limit 8"],
        "choices": [f"{LOCAL},record=True {BUILT_IN} pick --limit 8"],
        "server": [f"{SERVER} {QUESTIONS} --limit 6"],
        "replay": [f"{SERVER},replay=thinker {QUESTIONS} --limit 6"],
        "vllm": [f"{VLLM} {QUESTIONS} {SHORT} --limit 4"],
        "vllm-explicit": [
            f"{VLLM},lens=off,language_model_only=False {QUESTIONS} {SHORT} --limit 4"
        ],
        "vllm-older": [f"{VLLM},lens=off,language_model_only=False {QUESTIONS} {SHORT} --limit 4"],
        "completions": [f"{IMPORT} completions.jsonl {QUESTIONS}"],
        "samples": [f"{IMPORT} logs"],
    },
    later_commands={"own": [ADD_BASELINES]},
    not_resumed={"forced"},
    # "vllm-older" is named as by release 0.1, which counted language_model_only as a setting.
    # A new run on a server is sent neutral values, and so has other settings.
    renamed={"vllm-older", "server", "replay"},
)


def label(run_name, folder=""):
    """The command that stores labels from `labels/<run_name>.csv`, in one folder or in all."""
    return f"uspace grade {{run_dir}}/{folder} --labels labels/{run_name}.csv"


FORMAT_3 = Release(
    name="format-3",
    # A new import is also named by the settings of its saved requests.
    renamed={"completions", "system-message", "conversations"},
    commands={
        "local": [f"{LOCAL} {QUESTIONS} {SHORT}"],
        "forced": [f"{LOCAL},think_budget=4 {QUESTIONS} {SHORT} --limit 4"],
        "steered": [f"{LOCAL},steer=ambiguity:0.25 {QUESTIONS} {SHORT} --limit 4"],
        "worded": [
            f"{LOCAL},lens=off {WORDED} --seed 7 --limit 4 "
            "--gen_kwargs max_gen_toks=10,temperature=0.7,top_p=0.9,top_k=5"
        ],
        "shards": [
            f"{LOCAL},lens=basis.safetensors,shard=0/2 {QUESTIONS} {SHORT} --limit 4",
            f"{LOCAL},lens=basis.safetensors,shard=1/2 {QUESTIONS} {SHORT} --limit 4",
        ],
        "stock": [f"{LOCAL},record=True {BUILT_IN} say --apply_chat_template --limit 6"],
        "choices": [f"{LOCAL},record=True {BUILT_IN} pick --limit 6"],
        "server": [f"{SERVER} {QUESTIONS} --limit 6"],
        "extra-body": [f"{EXTRA_BODY} {QUESTIONS} --limit 4"],
        "replay": [f"{SERVER},replay=thinker {QUESTIONS} --limit 4"],
        "vllm": [f"{VLLM} {QUESTIONS} {SHORT} --limit 4"],
        "completions": [f"{IMPORT} completions.jsonl requests.jsonl {QUESTIONS}"],
        "system-message": [f"{IMPORT} completions.jsonl requests-with-system.jsonl {QUESTIONS}"],
        # All of these conversations end with the same user message, and some get the same answer.
        "conversations": [f"{IMPORT} conversations.jsonl conversation-requests.jsonl"],
        "samples": [f"{IMPORT} logs"],
        "no-references": [f"{LOCAL},lens=off {NO_REFERENCES} {SHORT}"],
        # In the next three, the first run was labelled, and the second then copied its labels.
        "siblings": [
            f"{LOCAL},lens=off {QUESTIONS} {SHORT} --limit 4",
            f"{LOCAL},lens=off {QUESTIONS} --gen_kwargs max_gen_toks=20 --limit 4",
        ],
        "instructions": [
            f"{LOCAL},lens=off {QUESTIONS} {SHORT} --limit 4 --system_instruction 'Be right.'",
            f"{LOCAL},lens=off {QUESTIONS} {SHORT} --limit 4 --system_instruction 'Be wrong.'",
        ],
        "instructions-no-references": [
            f"{SERVER} {NO_REFERENCES} --system_instruction 'Be right.'",
            f"{SERVER} {NO_REFERENCES} --system_instruction 'Be wrong.'",
        ],
        # Here the first run was labelled after both were made, so only it stores the labels.
        "instructions-labelled-later": [
            f"{SERVER} {NO_REFERENCES} --system_instruction 'Be right.'",
            f"{SERVER} {NO_REFERENCES} --system_instruction 'Be wrong.'",
        ],
    },
    later_commands={
        "local": [
            ADD_BASELINES,
            "uspace score {run_dir} --add mine.py:late_entropy",
            "uspace study padding {run_dir} --limit 4 --multiples 1,2 "
            "--model_args pretrained=thinker",
            "uspace study layers {run_dir} --blocks 1,2 --model_args pretrained=thinker",
            "uspace grade {run_dir} --rule judge --judge nli",
            label("local"),
        ],
        "stock": [label("stock")],
        "server": [label("server")],
        "completions": [label("completions")],
        "system-message": [label("system-message")],
        "conversations": [label("conversations")],
        "no-references": [label("no-references")],
        "siblings": [label("siblings")],
        "instructions": [label("instructions", "thinker-4d7112d60b12")],
        "instructions-no-references": [label("instructions-no-references", "m-375d3e9af959")],
        "instructions-labelled-later": [label("instructions-labelled-later", "m-375d3e9af959")],
    },
)
# The gates of format-3 were made with `uspace calibrate`, from inputs that were not kept:
#   gate-of-table.json        600 random rows, with `--confidence sure --risk 0.15`
#   gate-of-local.json        the command of "local" on 240 labelled questions, with `--risk 0.25`
#   gate-of-server.json       likewise for "server"
#   gate-of-completions.json  likewise for "completions"
RELEASES = [FORMAT_2, FORMAT_3]


def run_command(text, run_dir):
    """Run an `lm_eval` or `uspace` command in this process.

    Returns:
        The requests for answers that the stub server got.
    """
    with Stub(server_reply) as server:
        places = {"{run_dir}": run_dir, "{url}": server.url, "{tasks}": Path("tasks").resolve()}
        program, *words = shlex.split(text)
        for placeholder, place in places.items():
            words = [word.replace(placeholder, str(place)) for word in words]
        if program == "lm_eval":
            command(*words, limit=None)
        else:
            assert main(words) == 0
    return server.bodies


def server_reply(request):
    """What a server on the thinker's weights answered. Other prompts get one of its answers."""
    recorded = json.loads(Path("replies.json").read_text())
    prompt = request["messages"][-1]["content"]
    if prompt not in recorded:
        number = hashlib.sha256(prompt.encode()).digest()[0]
        prompt = sorted(recorded)[number % len(recorded)]
    tokens = recorded[prompt]["tokens"]
    pieces = [piece for piece, _, _ in tokens]
    entries = [entry(piece, logprob) | {"id": token_id} for piece, token_id, logprob in tokens]
    reply = completion(pieces, entries=entries, reasoning="".join(pieces[:-3]), content=pieces[-2])
    reply["usage"]["prompt_tokens"] = recorded[prompt]["prompt_tokens"]
    return reply


# The thinker's kinds of token, each with the head's weights for the tokens that may follow it.
THOUGHTS = [" hmm", " well", " so", " maybe"]
ANSWERS = [" Paris", " Rome"]
CHAIN = [
    ([], dict.fromkeys(THOUGHTS, 0)),
    (THOUGHTS, dict.fromkeys([*THOUGHTS, "</think>"], 0)),
    (["</think>"], dict.fromkeys(ANSWERS, 0)),
    (ANSWERS, {"<eos>": 0, **dict.fromkeys(ANSWERS, -0.5)}),
]


def write_weights(folder):
    """Write weights for the model configured in `folder`, and return the file's SHA-256.

    They come from a hash of each tensor's name, because torch's random bits differ between CPUs.
    """
    config = hf.AutoConfig.from_pretrained(folder)
    model = getattr(hf, config.architectures[0])(config)
    weights = {}
    for name, tensor in model.state_dict().items():
        integers = np.frombuffer(hashlib.shake_128(name.encode()).digest(tensor.numel()), np.int8)
        centre = 1 if "norm" in name else 0
        weights[name] = integers.reshape(tensor.shape).astype(np.float32) / 512 + centre
    if "lm_head.weight" in weights:
        script_the_thinker(weights, hf.AutoTokenizer.from_pretrained(folder))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()


def script_the_thinker(weights, tokenizer):
    """Make the model follow CHAIN: four hidden dimensions carry the kind of the last token."""
    for name in weights:
        if re.search("o_proj|down_proj", name):
            weights[name][:4] = 0
    embedding = weights["model.embed_tokens.weight"]
    head = weights["lm_head.weight"]
    weights["model.norm.weight"][:4] = 1
    embedding[:, :4] = [30, 0, 0, 0]
    head[:, :4] = -2.5
    for column, (tokens, following) in enumerate(CHAIN):
        embedding[tokenizer.convert_tokens_to_ids(tokens), :4] = 30 * np.eye(4)[column]
        head[tokenizer.convert_tokens_to_ids(list(following)), column] = list(following.values())
