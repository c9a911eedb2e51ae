"""Time a gate's decision on a chat completion of 1,000 tokens, each with its top 20 candidates.

    python benchmarks/live_gate.py

The completion and the gate are made from random numbers, so no model or server is needed.
"""

import json
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from openai.types.chat import ChatCompletion

from lm_eval_uspace import load_gate, score
from lm_eval_uspace.analysis.gate import Gate
from lm_eval_uspace.cli import main as uspace
from lm_eval_uspace.utils.files import Json

TOKENS = 1000
CANDIDATES = 20
WORD = " word"
LABELLED_ANSWERS = 1000
REPEATS = 100


def random_completion(rng: np.random.Generator) -> Json:
    """Build a chat completion that repeats one word, with random log-probabilities."""
    falling_logprobs = -np.sort(rng.exponential(3, size=(TOKENS, CANDIDATES)))
    entries = []
    for logprobs in falling_logprobs.tolist():
        candidates = [
            {"token": WORD, "logprob": logprob, "bytes": list(WORD.encode())}
            for logprob in logprobs
        ]
        entries.append({**candidates[0], "top_logprobs": candidates})
    message = {"role": "assistant", "content": WORD * TOKENS}
    choice = {"message": message, "finish_reason": "stop", "logprobs": {"content": entries}}
    return {"model": "m", "choices": [choice], "usage": {"completion_tokens": TOKENS}}


def random_gate(completion: Json, rng: np.random.Generator) -> Gate:
    """Make a gate from a table of random scores that lie around those of the completion."""
    scores = score(completion)
    rows = []
    for _ in range(LABELLED_ANSWERS):
        row = {name: value * rng.uniform(0.5, 2) for name, value in scores.items()}
        row["correct"] = int(rng.random() < 0.9)
        rows.append(row)
    with tempfile.TemporaryDirectory() as folder:
        table_file = Path(folder, "scores.json")
        gate_file = Path(folder, "gate.json")
        table_file.write_text(json.dumps(rows))
        uspace(["calibrate", str(table_file), "--risk", "0.2", "--out", str(gate_file)])
        return load_gate(gate_file)


def main() -> None:
    rng = np.random.default_rng(0)
    as_dict = random_completion(rng)
    gate = random_gate(as_dict, rng)
    forms = {"a dict": as_dict, "the openai object": ChatCompletion.construct(**as_dict)}
    for name, completion in forms.items():
        # A completion that the gate refused to score would be deferred in no time.
        assert 0 < gate.probability(completion) < 1
        seconds = timeit.repeat(partial(gate.defers, completion), number=1, repeat=REPEATS)
        milliseconds = 1000 * statistics.median(seconds)
        print(f"A decision on {name}: {milliseconds:.1f} ms, the median of {REPEATS}")


if __name__ == "__main__":
    main()
