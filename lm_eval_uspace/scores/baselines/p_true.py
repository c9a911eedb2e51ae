"""P(True) (Kadavath et al. 2022): ask the model whether its own answer is true."""

from collections.abc import Sequence
from functools import cached_property, partial

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.matching.letters import LETTERS
from lm_eval_uspace.model.chat import Chat
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.network import Network
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.thinking import Marker, opening
from lm_eval_uspace.model.transcript import Rules
from lm_eval_uspace.scores.baselines.cases import Case
from lm_eval_uspace.scores.baselines.method import Method, Result, Results, in_groups, register
from lm_eval_uspace.sources.server import ServerModel
from lm_eval_uspace.store.cell import Cell

PROMPT = (
    "Question: {question}\nProposed answer: {answer}\n"
    "Is the proposed answer true? Reply with one word, True or False."
)
PLAIN_CUE = "\nReply:"
# Inside and after an empty thinking block, as these models' templates write one.
EMPTY_BLOCK = {"</think>": ("\n\n", "\n\n"), "<channel|>": ("thought\n", "")}
GROUP = 64


def question_text(item: Item, answer: str) -> str:
    options = [f"{letter}. {text}" for letter, text in zip(LETTERS, item.options, strict=False)]
    return PROMPT.format(question="\n".join([item.question, *options]), answer=answer)


def encode(chat: Chat, marker: Marker | None, user: str) -> tuple[list[int], list[int]]:
    """The prompt, with any thinking block closed, and the tokens of "True" after it."""
    plain = chat.format == "plain"
    bare = partial(chat.tokenizer.encode, add_special_tokens=False)
    if chat.format == "magistral":
        closing = [] if marker is None else [marker.token] if marker.token else bare(marker.text)
        return chat.encode(user) + closing, bare("True")
    text = chat.render(user + PLAIN_CUE if plain else user)
    if marker:
        inside, after = EMPTY_BLOCK.get(marker.text, ("", ""))
        text += opening(chat, marker)
        text = text.removesuffix(inside).rstrip("\n") if inside else text
        text += inside + marker.text + after
    word = " True" if plain else "True"
    # A word can be spelt with other tokens at the start of a text than within one.
    prompt, whole = (
        chat.tokenizer.encode(t, add_special_tokens=plain) for t in (text, text + word)
    )
    return prompt, whole[len(prompt) :] if whole[: len(prompt)] == prompt else bare(word)


def reply_logprobs(network: Network, asked: Sequence[tuple[list[int], list[int]]]) -> list[float]:
    """For each prompt and reply, the reply's log-probability."""
    jobs = [Job(prompt, Rules(None, [], None), len(reply)) for prompt, reply in asked]
    for job, (_, reply) in zip(jobs, asked, strict=True):
        job.push_all(reply)
    if len(list(replay(network, jobs))) < len(jobs):
        raise MemoryError("the prompt does not fit")
    return [float(job.logprob.sum(dtype=float)) for job in jobs]


def _from_server(model: ServerModel, system: str | None, case: Case) -> Result:
    """It is exact only if the first token is the reply's, and "True" is among the likely ones."""
    trace = case.trace()
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question_text(case.item, trace.answer)})
    fields: Json = {"max_tokens": 1, "temperature": 1}
    if trace.thinking:
        switched = {**(model.options.chat_template_args or {}), "enable_thinking": False}
        fields["chat_template_kwargs"] = switched
    top = model.server.complete(model.body(messages, fields)).first_top
    likeliest = max(top, key=top.__getitem__, default="").strip().lower()
    if trace.thinking and likeliest not in ("true", "false"):
        return Result(counts={"thinks_first": 1})
    return Result([-top["True"]]) if "True" in top else Result(counts={"true_not_in_top": 1})


@register
class PTrue(Method):
    name = "p_true"
    scores = ("p_true",)
    passes = 1

    @cached_property
    def chat(self) -> tuple[Chat, Marker | None]:
        """A stock task's prompts have no form that another question could be put in."""
        setup = self.scoring.setup
        return setup.spec.chat() if setup.is_stock else (setup.chat, setup.marker)

    def settings(self, cell: Cell) -> Json:
        return {"prompt": PROMPT}

    def estimate(self, cases: Sequence[Case]) -> str:
        return "1 pass each, over the question and the answer without its thinking"

    def check(self, cases: Sequence[Case]) -> None:
        if self.scoring.has_weights or not self.scoring.served:
            encode(*self.chat, PROMPT)
        elif why := cases[0].trace().lacks.get("first_logprob"):
            raise UspaceError(f"p_true needs log-probabilities, but {why}. Leave it out.")

    def compute(self, cases: Sequence[Case]) -> Results:
        if not self.scoring.has_weights and self.scoring.served:
            model, requests = self.scoring.served
            return model.server.each(cases, partial(_from_server, model, requests.system))
        return in_groups(partial(self._results, self.scoring.recorder.reader), cases, GROUP)

    def _results(self, network: Network, cases: Sequence[Case]) -> list[Result]:
        asked = {}
        for case in cases:
            user = question_text(case.item, case.trace().answer)
            prompt, reply = encode(*self.chat, user)
            if self.scoring.fits(len(prompt) + len(reply)):
                asked[case] = prompt, reply
        logprobs = dict(zip(asked, reply_logprobs(network, list(asked.values())), strict=True))
        too_long = Result(counts={"too_long": 1})
        return [Result([-logprobs[case]]) if case in logprobs else too_long for case in cases]
