"""The peak memory of `uspace import` on files of long answers, as they grow.

python benchmarks/importing.py [--gzip] [MIB ...]

Each answer has 32,000 tokens with their top 20, and takes about 35 MiB of JSON.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

TOKENS = 32_000
MIB = 2**20
IMPORT = "import sys; from lm_eval_uspace.cli import main; sys.exit(main(sys.argv[1:]))"


def reply_json() -> bytes:
    """Return one long chat completion as JSON."""
    candidates = [
        {"token": f" w{rank}", "logprob": -0.5 - rank, "bytes": list(f" w{rank}".encode())}
        for rank in range(20)
    ]
    entries = [{**candidates[0], "top_logprobs": candidates}] * TOKENS
    choice = {
        "message": {"content": " w0" * TOKENS},
        "logprobs": {"content": entries},
        "finish_reason": "stop",
    }
    reply = {"model": "m", "choices": [choice], "usage": {"completion_tokens": TOKENS}}
    return json.dumps(reply, separators=(",", ":")).encode()


def write_batch(path: Path, size: int) -> int:
    """Write a batch's output of at least `size` bytes unpacked, and return its count of answers."""
    reply = reply_json()
    count = size // len(reply) + 1
    open_file = partial(gzip.open, compresslevel=1) if path.suffix == ".gz" else open
    with open_file(path, "wb") as file:
        for number in range(count):
            file.write(b'{"custom_id": "q%d", "response": {"body": %s}}\n' % (number, reply))
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[128, 512], metavar="MIB")
    parser.add_argument("--gzip", action="store_true")
    args = parser.parse_args()

    print("| file, MiB | answers | peak memory, MB | CPU seconds |\n|---|---|---|---|")
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "out.jsonl.gz" if args.gzip else "out.jsonl")
            count = write_batch(path, size * MIB)
            command = [sys.executable, "-c", IMPORT, "import", str(path)]
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            peak = usage.ru_maxrss * 1024 / 1e6  # Linux counts it in KiB.
            seconds = usage.ru_utime + usage.ru_stime
            print(f"| {size} | {count} | {peak:.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
