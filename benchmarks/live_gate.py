"""The time of a gate's decision on a chat completion of 1,000 tokens, each with its top 20.

python benchmarks/live_gate.py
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
from lm_eval_uspace.cli import main as uspace

TOKENS, TOP = 1000, 20


def completion(rng: np.random.Generator) -> dict:
    entries = []
    for values in -np.sort(rng.exponential(3, (TOKENS, TOP))):
        top = [
            {"token": " word", "logprob": one, "bytes": list(b" word")} for one in values.tolist()
        ]
        entries.append({**top[0], "top_logprobs": top})
    message = {"role": "assistant", "content": " word" * TOKENS}
    choice = {"message": message, "finish_reason": "stop", "logprobs": {"content": entries}}
    return {"model": "m", "choices": [choice], "usage": {"completion_tokens": TOKENS}}


def main() -> None:
    rng = np.random.default_rng(0)
    reply = completion(rng)
    scores = score(reply)
    rows = [
        {name: value * rng.uniform(0.5, 2) for name, value in scores.items()}
        | {"correct": int(rng.random() < 0.9)}
        for _ in range(1000)
    ]
    with tempfile.TemporaryDirectory() as folder:
        table, path = Path(folder, "scores.json"), Path(folder, "gate.json")
        table.write_text(json.dumps(rows))
        uspace(["calibrate", str(table), "--risk", "0.2", "--out", str(path)])
        gate = load_gate(path)
    for name, given in (
        ("a dict", reply),
        ("the openai object", ChatCompletion.construct(**reply)),
    ):
        assert 0 < gate.probability(given) < 1
        times = timeit.repeat(partial(gate.defers, given), number=1, repeat=100)
        print(f"A decision on {name}: {1000 * statistics.median(times):.1f} ms, the median of 100")


if __name__ == "__main__":
    main()
