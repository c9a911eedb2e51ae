"""The child process in which vLLM generates. It exits when done, to free the GPU for the replay.

`VllmSource` starts this module, and sends it a plan as JSON on the standard input:

    parent         the parent's process id
    environment    variables that the parent has already set for this process
    engine         the arguments of `vllm.LLM`
    sampling       the sampling parameters that all requests share
    requests       for each: `prompt_ids`, the `tokens` generated so far, its own `sampling`,
                   the path of the file for its result (`stash`), and a hash of the request
                   (`key`) that is stored there, by which the parent recognises the result
    finished_log   a file to which each finished request's index is appended
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.utils.files import Json


def generate(plan: Json) -> None:
    """Run all of the plan's requests, and save each one's tokens as soon as it finishes."""
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine = LLM(**plan["engine"]).llm_engine
    for index, request in enumerate(plan["requests"]):
        params = SamplingParams(
            **plan["sampling"],
            **request["sampling"],
            ignore_eos=True,  # Only our stop tokens end a trace. They include the model's own.
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        ids = request["prompt_ids"] + request["tokens"]
        engine.add_request(str(index), {"prompt_token_ids": ids}, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            # Any other reason means that the request was aborted, and has no whole answer.
            if output.finished and output.outputs[0].finish_reason in ("stop", "length"):
                _save(plan, int(output.request_id), output.outputs[0].token_ids)


def _save(plan: Json, index: int, new_tokens: Sequence[int]) -> None:
    """Store a finished request's tokens, and then tell the parent."""
    request = plan["requests"][index]
    stash = Artifact(Path(request["stash"]), request["key"])
    stash.write({"tokens": [*request["tokens"], *new_tokens]})
    # The log only drives the progress bar, so a failure to write it must not stop generation.
    with suppress(OSError), Path(plan["finished_log"]).open("a") as log:
        log.write(f"{index}\n")


def _exit_with_parent(parent: int) -> None:
    """Wait until the parent process is gone, and then kill this process and vLLM's workers.

    A parent that is killed outright cannot stop its child, which would keep the GPU. The system
    then gives this process another parent, so a change in the parent's id shows the death. vLLM's
    workers are in this process's group, so killing the group ends them too.
    """
    while os.getppid() == parent:
        threading.Event().wait(1)  # Sleep for a second.
    # This process was started as its group's leader, so its own id is the group's.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    received_plan = json.load(sys.stdin)
    threading.Thread(target=_exit_with_parent, args=[received_plan["parent"]], daemon=True).start()
    generate(received_plan)
