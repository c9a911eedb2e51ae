"""Eight requests in flight against one, on a stub with a fixed latency.

    python benchmarks/server.py

The whole of `uspace-api`'s work is timed, from the first request to the last trace on disk.
"""

import sys
import tempfile
import time
from pathlib import Path

from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.sources.requests import Requests
from lm_eval_uspace.sources.server import ServerModel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from stub_server import Stub, completion

LATENCY, ITEMS, TOKENS = 0.25, 96, 32


def seconds(url: str, in_flight: int) -> float:
    items, item_set = load_items("demo")
    model = ServerModel(base_url=url, model="stub", num_concurrent=in_flight)
    requests = Requests.choose(model.options, {}, None)
    with tempfile.TemporaryDirectory() as folder:
        tracer = model.tracer(requests)
        run = tracer.open_run(Path(folder))
        started = time.perf_counter()
        model.record(run, tracer, requests, {run.cell("demo", 0, item_set): items[:ITEMS]})
        return time.perf_counter() - started


def main() -> None:
    reply = completion([" word"] * TOKENS)
    with Stub(lambda _body: time.sleep(LATENCY) or reply) as stub:
        one, eight = seconds(stub.url, 1), seconds(stub.url, 8)
    print(f"{ITEMS} replies of {TOKENS} tokens, {LATENCY} s each")
    print(f"1 in flight: {one:.1f} s; 8 in flight: {eight:.1f} s; {one / eight:.1f} times as fast")


if __name__ == "__main__":
    main()
