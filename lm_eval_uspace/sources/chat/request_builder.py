"""What is sent to a server: a run's requests, and the baselines' questions about an answer."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from lm_eval_uspace.data.prompts import as_messages
from lm_eval_uspace.sources.chat.client import ChatClient
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.probe import ServerProbe
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.traits import SWITCHES, ServerTraits, merged_fields
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.settings import Sampling, Setup
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import whole_words


class RequestBuilder:
    """For a server whose traits are known. `common` are the fields of all of its requests."""

    def __init__(
        self, server: ChatClient, common: Json, traits: ServerTraits, *, has_replay: bool
    ) -> None:
        self.server, self.common, self.traits = server, common, traits
        # A server that has not been tried may refuse it, and only a replay needs the ids.
        self.with_ids = traits.neutral is not None or has_replay
        self.probe = ServerProbe(server, common, traits)
        """What it finds is not stored, since a server may be restarted between two commands."""

    def body(self, setup: Setup, request: AnswerRequest) -> Json:
        """No stop string is in it: on the server it would also fire within the thinking."""
        more = {"seed": request.stream % 2**31, "return_token_ids": self.with_ids or None}
        budget = setup.generation.budgets[request.item.kind]
        fields = self.traits.fields(setup.generation, budget, self.common | more)
        messages = conversation(setup, request) or as_messages(setup.system, [request.item.prompt])
        return self.server.body(messages, fields, own_sampling=request.sample is not None)

    def prepare(self, setup: Setup) -> None:
        """Find out what `checked_reply` needs, before the threads start."""
        self.probe.why_not_raw(setup.generation.sampling)
        self._window(setup)

    def checked_reply(self, setup: Setup, body: Json) -> Completion:
        reply = self.server.complete(body).checked_against(body["messages"], self._window(setup))
        why = self.probe.why_not_raw(setup.generation.sampling) if reply.logprob else None
        return reply.without_numbers(why) if why else reply

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str, *, thinks: bool
    ) -> list[float | str | None]:
        """It is exact only if the first token is the reply's, and is among the likely ones."""
        if why := self.probe.why_not_raw(Sampling(temperature=1.0)):
            raise UspaceError(f"This needs log-probabilities, but {why}.")

        def ask(number: int) -> float | str:
            top = self._aside(setup, [questions[number]], 1, 1.0, thinks=thinks).first_top
            likeliest = max(top, key=top.__getitem__, default="").strip().lower()
            if thinks and likeliest not in ("true", "false"):
                return "thinks_first"
            return top.get(word, f"{word.lower()}_not_in_top")

        found = dict(self.server.each(range(len(questions)), ask))
        return [found.get(number) for number in range(len(questions))]

    def short_replies(
        self, setup: Setup, conversations: Sequence[Sequence[str]], budget: int, *, thinks: bool
    ) -> list[str | None]:
        def ask(number: int) -> str:
            reply = self._aside(setup, conversations[number], budget, 0.0, thinks=thinks)
            # Thinking that is cut off does not show itself, and its numbers are no reply.
            if thinks and reply.finish != "stop":
                return ""
            answer = CompletionReader().split(reply)[2]
            return whole_words(answer, is_cut=reply.finish != "stop")

        found = dict(self.server.each(range(len(conversations)), ask))
        return [found.get(number) for number in range(len(conversations))]

    def _aside(
        self, setup: Setup, turns: Sequence[str], budget: int, temperature: float, *, thinks: bool
    ) -> Completion:
        """The reply to a question about an answer, with the thinking turned off if it can be."""
        off = SWITCHES[self.traits.switch or "template"][False] if thinks else {}
        generation = replace(setup.generation, **asdict(Sampling(temperature)))
        fields = self.traits.fields(generation, budget, merged_fields(self.common, off))
        messages = as_messages(setup.system, turns)
        return self.server.complete(self.server.body(messages, fields, own_sampling=True))

    def _window(self, setup: Setup) -> int | None:
        return self.probe.window(max(setup.generation.budgets.values()))


def conversation(setup: Setup, request: AnswerRequest) -> list[Json] | None:
    """The request's messages, where they are more than the item's prompt."""
    return list(json.loads(request.item.prompt)) if setup.form == "messages" else request.messages
