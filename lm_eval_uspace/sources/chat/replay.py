"""Answers from elsewhere, replayed on the weights, and checked against what came with them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.thinking import closing_text, opening
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest, Answers
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Floats32, Trace
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError

# Answers that are checked together before any is saved. The first few show a fault early.
FIRST_GROUP, GROUP = 8, 256
# Another template shows most in the first tokens, and would be lost in the mean of thousands.
COMPARED_TOKENS = 32
# Mean gaps in log-probability. docs/sources.md has those measured for sound and unsound replays.
MOST_GAP, MOST_GAP_OF_ONE = 0.08, 0.5
# What rounding alone stays below. Another system prompt moves them only a little more.
MOST_GAP_OF_ROUNDING = 0.02
TOKENS_OF_A_DATE = 3
# An empty block of thinking, and the stop token.
TOKENS_OF_MARKERS = 12
_OTHER_TEMPLATE = (
    "Give the weights, thinking, chat_template_args and --system_instruction that it was "
    "generated with"
)
UNCONFIRMED = (
    "the hidden state depends on the prompt's template, and neither the prompt's ids nor equal "
    "log-probabilities confirm the replay's. If you know it to be the same, add "
    "trust_template=True to --model_args"
)


class Replayer:
    """Reads finished answers with the weights, for the signals that their source did not give.

    That is sound only on the same weights and prompt, so it compares what it can with the source.
    """

    def __init__(
        self,
        recorder: Recorder,
        setup: Setup,
        reader: CompletionReader,
        trust_template: bool = False,
    ) -> None:
        self.recorder, self.reader, self.trust_template = recorder, reader, trust_template
        self._gaps: list[Floats32] = []
        self.prompt_encoder = recorder.prompt_encoder(setup)
        self.rules = self.prompt_encoder.rules
        self.log = OnceLogger(__name__)

    def traces(self, answers: Iterable[tuple[AnswerRequest, ItemCompletion]]) -> Answers:
        """One that does not fit in memory is left out."""
        answers, size = iter(answers), FIRST_GROUP
        while group := list(islice(answers, size)):
            for request, one in [pair for pair in group if pair[1].completion.is_void]:
                yield (
                    request,
                    self.reader.trace(one.completion, request.task, request.seed, one.item),
                )
            owners = {self.job(a): (request, a) for request, a in group if not a.completion.is_void}
            jobs = list(self.recorder.replay(owners))
            self._check({job: owners[job][1] for job in jobs})
            is_as_close = (
                bool(self._gaps) and np.concatenate(self._gaps).mean() <= MOST_GAP_OF_ROUNDING
            )
            for job in jobs:
                yield owners[job][0], self._trace(job, *owners[job], is_as_close=is_as_close)
            size = GROUP

    def _trace(
        self, job: Job, request: AnswerRequest, answer: ItemCompletion, *, is_as_close: bool
    ) -> Trace:
        """`is_as_close` says that the log-probabilities so far differ no more than by rounding."""
        completion, top = answer.completion, answer.completion.top_entropy
        trace = replace(
            self.recorder.trace(job, request),
            retokenised=completion.token_ids is None,
            origin=completion.origin,
            top_entropy=np.array(top[: len(job.tokens)], np.float32) if top else None,
        )
        # A log of a stock task has the prompt's whole text, so no template is applied to it.
        has_prompt = completion.prompt_ids or (self.prompt_encoder.is_raw and not answer.messages)
        if has_prompt or is_as_close or self.trust_template:
            return trace
        unknown = np.full_like(trace.coordinates, np.nan)
        return replace(
            trace, coordinates=unknown, lacks={"coordinates": UNCONFIRMED, **trace.lacks}
        )

    def job(self, answer: ItemCompletion) -> Job:
        """It has ended, and lacks only its signals."""
        completion, prompt_encoder = answer.completion, self.prompt_encoder
        thinks = self.reader.split(completion)[0] and completion.reasoning != ""
        if thinks and not prompt_encoder.marker:
            raise UspaceError(
                f"{answer.where} has thinking, but {prompt_encoder.spec.name} is replayed "
                "as a model "
                "without any. Add thinking=True,think_end_token=TEXT to --model_args."
            )
        prompt, tokens = self._prompt(answer), self._tokens(answer)
        if not self.recorder.fits(len(prompt) + len(tokens)):
            raise UspaceError(
                f"{answer.where} has {len(prompt) + len(tokens):,} tokens, which pass the context "
                f"of {prompt_encoder.spec.name}. If the server had a longer one, set max_length."
            )
        budget = len(tokens) + (completion.finish != "length")
        job = Job(prompt, self.rules, budget, answer.stops)
        job.push_all(tokens)
        job.lacks_stop_token, job.finish = not job.finish, job.finish or "stop"
        return job

    def _prompt(self, answer: ItemCompletion) -> list[int]:
        given = answer.completion.prompt_ids
        ours = self.prompt_encoder.encode(answer.item, answer.messages)
        if given is None or list(given) == ours:
            return ours
        theirs = self.rules.decode(self._checked(given, answer))
        # Such a template writes the day of the generation, and ours is fixed.
        if self.prompt_encoder.chat.is_dated and answer.item.question.strip() in theirs:
            return list(given)
        start = next(
            (i for i, pair in enumerate(zip(given, ours, strict=False)) if pair[0] != pair[1]), 0
        )
        shown = [self.rules.decode(ids[start : start + 16]) for ids in (given, ours)]
        raise UspaceError(
            f"{answer.where} answers another prompt, or one under another template: it has "
            f"{shown[0]!r} where the task has {shown[1]!r}. {_OTHER_TEMPLATE}."
        )

    def _tokens(self, answer: ItemCompletion) -> list[int]:
        completion, rules = answer.completion, self.rules
        if completion.token_ids is not None:
            return self._checked(completion.token_ids, answer)
        pieces = completion.pieces
        # Tokens that leave out the markers around the thinking are not all that was written.
        marker = self.prompt_encoder.marker
        lacks_marker = (
            completion.reasoning
            and completion.content
            and marker
            and marker.text not in "".join(pieces or ())
        )
        # Without their bytes, the tokens of a split character do not spell it.
        text = completion.content + (completion.reasoning or "")
        is_garbled = not {sign for sign in text if not sign.isascii()} <= set("".join(pieces or ()))
        if pieces and not (lacks_marker or is_garbled):
            # A server's own division is the true one, wherever each part is one token here.
            each = [rules.tokenizer.encode(piece, add_special_tokens=False) for piece in pieces]
            tokens = [token for part in each for token in part]
            if rules.decode(tokens) != "".join(pieces):
                tokens = rules.tokenizer.encode("".join(pieces), add_special_tokens=False)
            hides_stop = not pieces[-1] or len(pieces) < completion.length
        else:
            tokens = rules.tokenizer.encode(self._text(answer), add_special_tokens=False)
            hides_stop = not self.prompt_encoder.is_raw  # A log may have hit a stop string.
        if completion.finish == "stop" and hides_stop and not rules.stop_tokens & {*tokens[-1:]}:
            tokens.append(self.prompt_encoder.stop_token)
        return list(tokens)

    def _text(self, answer: ItemCompletion) -> str:
        completion, marker = answer.completion, self.prompt_encoder.marker
        shown = len(self.rules.tokenizer.encode(completion.content, add_special_tokens=False))
        if completion.reasoning == "" and completion.length > 1.1 * shown + TOKENS_OF_MARKERS:
            raise UspaceError(
                f"{answer.where} came without its thinking, so it cannot be replayed. Have the "
                "server return the thinking, or go without the weights."
            )
        written = self.reader.written(completion)
        is_inline = marker and not completion.reasoning and marker.text in written
        if completion.reasoning is None or not marker or is_inline:
            return written
        chat, thinking = self.prompt_encoder.chat, completion.reasoning
        if not completion.content:
            return opening(chat, marker) + thinking
        # Servers strip the white space that the model puts around its marker.
        before, _, after = closing_text(chat, marker).partition(marker.text)
        before *= thinking == thinking.rstrip()
        after *= completion.content == completion.content.lstrip()
        return opening(chat, marker) + thinking + before + marker.text + after + completion.content

    def _checked(self, ids: Sequence[int], answer: ItemCompletion) -> list[int]:
        spec = self.prompt_encoder.spec
        size = spec.architecture.vocab_size
        if bad := [one for one in ids if type(one) is not int or not 0 <= one < size]:
            raise UspaceError(
                f"{answer.where} has the token id {bad[0]!r:.20}, but the vocabulary of "
                f"{spec.name} ends at {size - 1}. Name the weights that generated it."
            )
        return list(ids)

    def _check(self, answers: dict[Job, ItemCompletion]) -> None:
        gaps = {job: _gaps(job, answer.completion) for job, answer in answers.items()}
        gaps = {job: own for job, own in gaps.items() if len(own)}
        counts = self._other_counts(answers)
        self._gaps += gaps.values()
        if gaps:
            worst = max(gaps, key=lambda job: gaps[job].sum() / max(len(gaps[job]), 8))
            mean, most = np.concatenate([*gaps.values()]).mean(), gaps[worst].mean()
            # Another count alone is no proof of another prompt, since some proxies estimate it.
            limit = MOST_GAP_OF_ROUNDING if counts else MOST_GAP
            if mean > limit or (most > MOST_GAP_OF_ONE and len(gaps[worst]) >= 8):
                raise UspaceError(
                    f"The replay on {self.prompt_encoder.spec.name} does not give the server's "
                    f"log-probabilities: they differ by {mean:.2f} on average, and by {most:.2f} "
                    f"on {answers[worst].where}. {counts}So the server has other or quantised "
                    "weights, has another chat template, or scales its values by the temperature. "
                    f"{_OTHER_TEMPLATE}, or go without the replay. No reply is lost."
                )
        elif not all(answer.completion.prompt_ids for answer in answers.values()):
            self.log.warning(
                "No log-probabilities came with these answers, so nothing shows whether the "
                "weights and template of the replay are the right ones."
            )
        if counts:
            self.log.warning(
                "The server counts other numbers of tokens in the prompts than the replay. Unless "
                "it only estimates them, it has another chat template. Compare its prompt with "
                "that of `uspace check`."
            )

    def _other_counts(self, answers: dict[Job, ItemCompletion]) -> str:
        """A sentence on the prompts' lengths, if most are not those that the server counted."""
        slack = TOKENS_OF_A_DATE if self.prompt_encoder.chat.is_dated else 0
        others = [
            f"The server counts {theirs} tokens in the prompt of {answer.where}, and the replay "
            f"{len(job.prompt_ids)}. "
            for job, answer in answers.items()
            if (theirs := answer.completion.prompt_length)
            and not answer.completion.prompt_ids  # Those were compared one by one.
            and abs(theirs - len(job.prompt_ids)) > slack
        ]
        return others[0] if 2 * len(others) > len(answers) else ""


def _gaps(job: Job, completion: Completion) -> Floats32:
    """On the first tokens that both have. Text that was tokenised again is lined up by place."""
    theirs, ours = np.array(completion.logprob or (), np.float32), job.logprob[:COMPARED_TOKENS]
    if completion.token_ids is None and completion.pieces and len(theirs):
        own = [job.rules.piece(token) for token in job.tokens[: len(ours)]]
        by_place = dict(zip(_placed(completion.pieces), theirs, strict=True))
        # A token that is not all ASCII may stand for several, and have the last one's value.
        theirs = np.array(
            [by_place.get(one, np.nan) if one[1].isascii() else np.nan for one in _placed(own)],
            np.float32,
        )
    count = min(len(theirs), len(ours))
    gaps = np.abs(theirs[:count] - ours[:count])
    return gaps[~np.isnan(gaps)]


def _placed(pieces: Sequence[str]) -> list[tuple[int, str]]:
    """Each with the count of ASCII characters before it, which no split character changes."""
    starts = accumulate((sum(map(str.isascii, piece)) for piece in pieces), initial=0)
    return list(zip(starts, pieces, strict=False))
