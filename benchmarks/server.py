"""Time `uspace-api` with eight requests in flight against one at a time.

    python benchmarks/server.py

The server is the tests' stub, on this machine, and it takes a fixed time for each reply. All of the
client's work is timed, from the first request until the traces are stored and read back.
"""

import sys
import time
from pathlib import Path

from recording import record

from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.sources.server import ServerSource
from lm_eval_uspace.utils.files import Json

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from stub_server import Stub, completion

LATENCY_SECONDS = 0.25
ITEMS = 96
TOKENS = 32
COMPLETION = completion([" word"] * TOKENS)


def answer_slowly(_request_body: Json) -> Json:
    """Play a server that takes a while to answer."""
    time.sleep(LATENCY_SECONDS)
    return COMPLETION


def time_run(url: str, in_flight: int) -> float:
    """Return the seconds that it takes to record the items with this many requests in flight."""
    items, item_set = load_items("demo")
    source = ServerSource(base_url=url, model="stub", num_concurrent=in_flight)
    setup = source.setup({})
    start = time.perf_counter()
    record(source, setup, items[:ITEMS], item_set)
    return time.perf_counter() - start


def main() -> None:
    with Stub(answer_slowly) as stub:
        serial_seconds = time_run(stub.url, in_flight=1)
        parallel_seconds = time_run(stub.url, in_flight=8)
    print(f"{ITEMS} replies of {TOKENS} tokens, {LATENCY_SECONDS} s each")
    print(f"1 in flight: {serial_seconds:.1f} s. 8 in flight: {parallel_seconds:.1f} s.")
    print(f"That is {serial_seconds / parallel_seconds:.1f} times as fast.")


if __name__ == "__main__":
    main()
