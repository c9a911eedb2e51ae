"""The process in which vLLM runs. It ends when it is done, which frees the GPU for the replay."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.utils.files import Json


def generate(plan: Json) -> None:
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine = LLM(**plan["engine"]).llm_engine
    for index, request in enumerate(plan["requests"]):
        params = SamplingParams(
            **plan["sampling"],
            **request["sampling"],
            ignore_eos=True,  # Only our own stop tokens, which hold the model's, end a trace.
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        ids = request["prompt_ids"] + request["tokens"]
        engine.add_request(str(index), {"prompt_token_ids": ids}, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            if output.finished and output.outputs[0].finish_reason in ("stop", "length"):
                request = plan["requests"][int(output.request_id)]
                stash = Artifact(Path(request["stash"]), request["key"])
                stash.write({"tokens": [*request["tokens"], *output.outputs[0].token_ids]})
                # The log only drives the progress bar, so a full disk must not stop generation.
                with suppress(OSError), Path(plan["finished_log"]).open("a") as log:
                    log.write(f"{output.request_id}\n")


def _end_with(parent: int) -> None:
    """A parent that is killed outright cannot end us, and we would keep the GPU."""
    while os.getppid() == parent:
        threading.Event().wait(1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    received = json.load(sys.stdin)
    threading.Thread(target=_end_with, args=[received["parent"]], daemon=True).start()
    generate(received)
