"""A chat completions server on loopback, whose replies and faults a test chooses."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lm_eval_uspace.sources.chat.probe import EASY_PROMPT, FILLER, OPEN_PROMPT


def entry(token, logprob=-0.5, top=20):
    """Return one token's entry in `logprobs.content`, with `top` candidates."""
    others = [{"token": f"t{k}", "logprob": logprob - 2 - k} for k in range(top - 1)]
    sampled = {"token": token, "logprob": logprob}
    return {**sampled, "bytes": list(token.encode()), "top_logprobs": [sampled, *others][:top]}


def completion(
    pieces=(" It", " is", " Paris", ""), *, finish="stop", used=None, entries=None, **message
):
    """Return a chat completion that spells `pieces`. `used` overrides its count of tokens."""
    entries = (
        [entry(p, -0.1 * (n + 1)) for n, p in enumerate(pieces)] if entries is None else entries
    )
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "".join(pieces), **message},
        "finish_reason": finish,
        "logprobs": {"content": entries} if entries else None,
    }
    usage = {"prompt_tokens": 9, "completion_tokens": len(pieces) if used is None else used}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "model": "m",
        "choices": [choice],
        "usage": usage,
    }


def chunks_of(reply, *, with_usage=True):
    """Return a completion as a stream's chunks: its thinking, each listed token, and its end."""
    (choice,) = reply["choices"]
    message = choice["message"]
    entries = (choice["logprobs"] or {}).get("content", [])
    thinking = {name: text for name, text in message.items() if name.startswith("reasoning")}
    parts = [{"delta": {"role": "assistant", "content": "", **thinking}}]
    unsent = message["content"]
    for listed in entries:
        text = listed["token"] if unsent.startswith(listed["token"]) else ""
        unsent = unsent[len(text) :]
        parts.append({"delta": {"content": text}, "logprobs": {"content": [listed]}})
    parts.append({"delta": {"content": unsent}, "finish_reason": choice["finish_reason"]})

    header = {"id": reply["id"], "object": "chat.completion.chunk", "model": reply["model"]}
    chunks = [header | {"choices": [{"index": 0, **part}], "usage": None} for part in parts]
    if with_usage:
        chunks.append(header | {"choices": [], "usage": reply["usage"]})
    return chunks


def event_stream(chunks):
    """Return chunks as the body of server-sent events."""
    events = [f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks]
    return (": keep-alive\n\n" + "".join(events) + "data: [DONE]\n\n").encode()


class Stub(ThreadingHTTPServer):
    """A server that runs in a thread for the length of a `with` block.

    `answer` takes a request's body, and returns a completion, or a status and a completion. The
    bodies are collected in `bodies`. `probed` and `probes` do the same for the short requests that
    try the server before a run. A completion is streamed if the request asks for that.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, answer=lambda _body: completion(), probed=lambda _body: completion()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.probed = probed
        self.bodies = []
        self.probes = []
        self.keys = set()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_error):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_args):
        """A client that gave up is part of some tests."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        first_text = body["messages"][0]["content"]
        is_probe = first_text.startswith((EASY_PROMPT, OPEN_PROMPT, FILLER * 9))
        (self.server.probes if is_probe else self.server.bodies).append(body)
        self.server.keys.add(self.headers["Authorization"])
        answer = self.server.probed if is_probe else self.server.answer
        result = answer(body) if self.path == "/v1/chat/completions" else (404, {})
        status, reply = result if isinstance(result, tuple) else (200, result)
        if body.get("stream") and status == 200 and isinstance(reply, dict):
            reply = event_stream(chunks_of(reply, with_usage="stream_options" in body))
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("retry-after-ms", "1")
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_args):
        pass


def entropy(logprobs):
    """Return the entropy of these log-probabilities after renormalising them."""
    total = sum(map(math.exp, logprobs))
    return -sum(math.exp(value) / total * (value - math.log(total)) for value in logprobs)
