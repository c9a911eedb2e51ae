"""Eight requests in flight against one, on a stub with a fixed latency.

    python benchmarks/server.py

The whole of `uspace-api`'s work is timed, from the first request to the last trace on disk.
"""

import sys
import tempfile
import time
from pathlib import Path

from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.server import ServerSource

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from stub_server import Stub, completion

LATENCY, ITEMS, TOKENS = 0.25, 96, 32


def seconds(url: str, in_flight: int) -> float:
    items, item_set = load_items("demo")
    source = ServerSource(base_url=url, model="stub", num_concurrent=in_flight)
    setup = source.setup({})
    with tempfile.TemporaryDirectory() as folder:
        run = open_run(Path(folder), source, source.settings(setup))
        started = time.perf_counter()
        fill(source, setup, run, {run.cell("demo", 0, item_set, "careful"): items[:ITEMS]})
        return time.perf_counter() - started


def main() -> None:
    reply = completion([" word"] * TOKENS)
    with Stub(lambda _body: time.sleep(LATENCY) or reply) as stub:
        one, eight = seconds(stub.url, 1), seconds(stub.url, 8)
    print(f"{ITEMS} replies of {TOKENS} tokens, {LATENCY} s each")
    print(f"1 in flight: {one:.1f} s; 8 in flight: {eight:.1f} s; {one / eight:.1f} times as fast")


if __name__ == "__main__":
    main()
