"""A chat model behind a server as the judge: `--judge base_url=URL,model=NAME`."""

from collections.abc import Sequence
from functools import cache

from lm_eval_uspace.grading.judge_protocol import JudgeQuery, as_question, yes_or_no
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.sources.chat.client import SERVER_ARGS, ChatClient
from lm_eval_uspace.sources.chat.probe import ServerProbe
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.utils.errors import refuse_unknown

# Enough for a model that thinks first. One that does not stops after a few.
BUDGET = 1024


class ServerJudge:
    def __init__(self, server: ChatClient, budget: int) -> None:
        self.server, self.budget, self.name = server, budget, f"{server.model} on a server"
        self.traits = ServerProbe(server, {}).find_fields()

    def __call__(self, doubts: Sequence[JudgeQuery]) -> list[tuple[bool | None, str]]:
        replies = dict(self.server.each(range(len(doubts)), lambda n: self._reply(doubts[n])))
        failed = None, f"the judge failed: {self.server.last_failure}"
        return [yes_or_no(replies[n]) if n in replies else failed for n in range(len(doubts))]

    def _reply(self, doubt: JudgeQuery) -> str:
        messages = [{"role": "user", "content": as_question(doubt)}]
        traits = self.traits
        fields = {traits.budget_field: self.budget, **(traits.neutral or {}), "temperature": 0}
        body = self.server.body(
            messages, {k: v for k, v in fields.items() if k not in traits.refused}
        )
        completion = self.server.complete(body)
        # Unfinished text may be thinking, which can well begin with "No" or "Yes".
        return (
            CompletionReader().split(completion)[2]
            if completion.finish == "stop"
            else "(unfinished)"
        )


@cache
def open_judge(text: str) -> ServerJudge:
    args = parse_args(text)
    budget = args.pop("max_gen_toks", BUDGET)
    refuse_unknown(args, SERVER_ARGS, "--judge")
    return ServerJudge(ChatClient(**args), budget)
