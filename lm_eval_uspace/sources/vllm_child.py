"""The child process in which vLLM generates. It exits when done, to free the GPU for the replay.

`VllmSource` starts this module, and sends it a plan as JSON on the standard input:

    parent         the parent's process id
    environment    not read here: the parent uses it to set this process's environment variables
    engine         the arguments of `vllm.LLM`
    sampling       the sampling parameters that all requests share
    requests       a list of dicts, one for each answer to generate:
        prompt_ids     the prompt's tokens
        tokens         the answer's tokens so far. The list is empty unless an answer is continued,
                       for example after the parent has forced the marker at `think_budget`
        sampling       the sampling parameters of this request alone
        stash          the path of the file to which the result is written
        key            a hash of the request's inputs, which is written with the result so that
                       the parent can recognise an outdated file
    finished_log   a file to which each finished request's index is appended
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.utils.files import Json


def generate(plan: Json) -> None:
    """Run all of the plan's requests, and save each one's tokens as soon as it finishes."""
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    vllm_engine = LLM(**plan["engine"]).llm_engine
    for index, request in enumerate(plan["requests"]):
        params = SamplingParams(
            **plan["sampling"],
            **request["sampling"],
            # Do not let vLLM add stop tokens of its own. `stop_token_ids` in `plan["sampling"]`
            # lists every token that ends an answer.
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        ids = request["prompt_ids"] + request["tokens"]
        vllm_engine.add_request(str(index), {"prompt_token_ids": ids}, params)
    while vllm_engine.has_unfinished_requests():
        for output in vllm_engine.step():
            # A request ends at a stop token ("stop") or at its token limit ("length"). With any
            # other reason it was aborted, so its tokens are not saved.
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

    If the parent gets SIGKILL, it cannot stop this process, which would go on occupying the GPU.
    The operating system gives an orphaned process a new parent, so `os.getppid()` then changes.
    vLLM's workers are in this process's group, so killing the group ends them too.
    """
    while os.getppid() == parent:
        time.sleep(1)
    # This process was started as its group's leader, so its own id is the group's.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    received_plan = json.load(sys.stdin)
    threading.Thread(target=_exit_with_parent, args=[received_plan["parent"]], daemon=True).start()
    generate(received_plan)
