"""A judge that is a chat model behind an OpenAI-style server: `--judge base_url=URL,model=NAME`."""

from collections.abc import Sequence
from functools import cache

from lm_eval_uspace.grading.judge_protocol import JudgeQuery, judge_prompt, read_judge_response
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.sources.chat.client import CLIENT_ARGS, ChatClient
from lm_eval_uspace.sources.chat.probe import ServerProbe
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.utils.errors import refuse_unknown_keys

DEFAULT_BUDGET = 1024
"""The most tokens for one verdict. This leaves a model some room to think before it answers."""


class ServerJudge:
    """A `Judge` that asks a chat server for a yes or a no on each answer."""

    def __init__(self, server: ChatClient, budget: int) -> None:
        self.server = server
        self.budget = budget
        self.name = f"{server.model} on a server"
        # The trial requests need no extra fields, such as `logprobs`, as the judge reads only text.
        self.traits = ServerProbe(server, common_fields={}).find_fields()
        """Which request fields this server accepts, as found by trial requests.

        - `budget_field` is the name of the field for the token limit, such as "max_tokens".
        - `refused` lists the fields that the server rejects.
        - `neutral` has the field values that turn sampling options off, such as a penalty of 0.
          It is None if the server refused the trial requests.
        """

    def __call__(self, queries: Sequence[JudgeQuery]) -> list[tuple[bool | None, str]]:
        """Return `(correct, reason)` for each query.

        `correct` is None if the request failed, or if the judge said neither yes nor no. If several
        requests fail, they all get the latest error as their reason.
        """
        indices = range(len(queries))
        # `map_concurrently` sends the requests in parallel, and yields (index, text) for those that
        # succeed.
        text_by_index = dict(
            self.server.map_concurrently(indices, lambda index: self._ask(queries[index]))
        )
        decisions = []
        for index in indices:
            if index in text_by_index:
                decisions.append(read_judge_response(text_by_index[index]))
            else:
                decisions.append((None, f"the judge failed: {self.server.last_failure}"))
        return decisions

    def _ask(self, query: JudgeQuery) -> str:
        """Send one query. Return the judge's answer without its thinking, or "(unfinished)"."""
        messages = [{"role": "user", "content": judge_prompt(query)}]
        neutral_fields = self.traits.neutral or {}
        fields = {self.traits.budget_field: self.budget, **neutral_fields, "temperature": 0}
        accepted_fields = {
            name: value for name, value in fields.items() if name not in self.traits.refused
        }
        completion = self.server.complete(self.server.body(messages, accepted_fields))
        if completion.finish != "stop":
            # The text was cut off, so it may be thinking that happens to begin with "No" or "Yes".
            # Return a placeholder with neither word, so that the answer gets no verdict.
            return "(unfinished)"
        return CompletionReader().split(completion).answer


@cache
def open_judge(judge_option: str) -> ServerJudge:
    """Return the judge for a `--judge` value such as "base_url=URL,model=NAME"."""
    # `max_gen_toks` sets the judge's budget. The other keys are the client's, such as `base_url`.
    args = parse_args(judge_option)
    budget = args.pop("max_gen_toks", DEFAULT_BUDGET)
    refuse_unknown_keys(args, CLIENT_ARGS, "--judge")
    return ServerJudge(ChatClient(**args), budget)
