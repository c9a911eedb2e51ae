"""Replay answers from a server or a file on local weights, to compute all their signals.

The replay is valid only with the same weights and the same prompt as the original. So `Replayer`
compares whatever came with the answers: the prompt's token ids, its token count, and the first
tokens' log-probabilities. A *gap* is the absolute difference between the source's log-probability
for a token and the replay's.

A clear mismatch raises an error. If nothing confirms the prompt, the trace keeps its other signals
but loses its *coordinates*, the hidden state's position along the basis, which depend most on the
chat template. The *listed* tokens are those that a server sent with a log-probability, and `pieces`
are their texts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.thinking import closing_text, missing_opener
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest, Answers
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Floats32, Trace
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError

# How many answers are checked together before any is saved. The first group is small, so that a
# mismatch shows early.
FIRST_GROUP_SIZE = 8
GROUP_SIZE = 256
# How many of an answer's tokens are compared. Another template shows most in the first tokens, and
# would be lost in the mean of thousands.
COMPARED_TOKENS = 32
# The limits on the mean gap of a group, and of a single answer. docs/reference/servers.md has
# the gaps that were measured for sound and unsound replays.
MAX_GROUP_GAP = 0.08
MAX_ANSWER_GAP = 0.5
# The mean of a single answer is trusted only if it rests on this many tokens.
MIN_ANSWER_TOKENS = 8
# Rounding alone stays below this mean gap. Another system prompt gives only a little more.
MAX_ROUNDING_GAP = 0.02
# Some chat templates write today's date. Two dates can differ in length by this many tokens.
DATE_TOKENS = 3
# The most tokens that an empty block of thinking and the stop token take.
MARKER_TOKENS = 12
# A model can spell a text with up to this many times the tokens that our tokenizer uses.
RETOKENISING_SLACK = 1.1
# How many tokens of two differing prompts an error message shows.
_SHOWN_TOKENS = 16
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
    """Replays finished answers, and checks the result against what their source gave.

    Args:
        recorder: The weights.
        setup: How the answers were prompted and stopped.
        reader: Splits a completion into its thinking and its answer.
        trust_template: Whether the user vouches that our chat template is the original one.
    """

    def __init__(
        self,
        recorder: Recorder,
        setup: Setup,
        reader: CompletionReader,
        trust_template: bool = False,
    ) -> None:
        self.recorder = recorder
        self.reader = reader
        self.trust_template = trust_template
        self.prompt_encoder = recorder.prompt_encoder(setup)
        self.rules = self.prompt_encoder.rules
        self.log = OnceLogger(__name__)
        # The gaps of all answers so far.
        self._gaps: list[Floats32] = []

    def traces(self, answers: Iterable[tuple[AnswerRequest, ItemCompletion]]) -> Answers:
        """Yield each request with its replayed trace. One that exceeds the memory is left out."""
        remaining = iter(answers)
        group = list(islice(remaining, FIRST_GROUP_SIZE))
        while group:
            yield from self._replay_group(group)
            group = list(islice(remaining, GROUP_SIZE))

    def _replay_group(self, group: list[tuple[AnswerRequest, ItemCompletion]]) -> Answers:
        """Replay some answers, check them together, and then yield their traces."""
        for request, answer in group:
            if answer.completion.is_void:  # There is nothing to replay.
                trace = self.reader.trace(
                    answer.completion, request.task, request.seed, answer.item
                )
                yield request, trace

        request_by_job = {}
        answer_by_job = {}
        for request, answer in group:
            if not answer.completion.is_void:
                job = self.job(answer)
                request_by_job[job] = request
                answer_by_job[job] = answer
        replayed = {job: answer_by_job[job] for job in self.recorder.replay(answer_by_job)}
        self._check_match(replayed)

        # `_check_match` has just added this group's gaps to those of the earlier groups.
        logprobs_match = bool(self._gaps) and np.concatenate(self._gaps).mean() <= MAX_ROUNDING_GAP
        for job, answer in replayed.items():
            request = request_by_job[job]
            yield request, self._trace(job, request, answer, logprobs_match=logprobs_match)

    def _trace(
        self, job: Job, request: AnswerRequest, answer: ItemCompletion, *, logprobs_match: bool
    ) -> Trace:
        """Build a replayed job's trace, without coordinates if nothing confirms its prompt.

        `logprobs_match` says that the gaps so far are no larger than rounding explains.
        """
        completion = answer.completion
        top_entropy = None
        if completion.top_entropy:
            top_entropy = np.array(completion.top_entropy[: len(job.tokens)], np.float32)
        trace = replace(
            self.recorder.trace(job, request),
            retokenised=completion.token_ids is None,
            origin=completion.origin,
            top_entropy=top_entropy,
        )
        # `is_raw` means that a built-in task wrote the prompt's whole text, so we apply no template
        # that could be wrong.
        has_prompt_text = self.prompt_encoder.is_raw and not answer.messages
        # If the source gave the prompt's ids, `_prompt_ids` has checked them.
        is_prompt_confirmed = bool(completion.prompt_ids) or has_prompt_text or logprobs_match
        if is_prompt_confirmed or self.trust_template:
            return trace
        unknown = np.full_like(trace.coordinates, np.nan)
        return replace(
            trace, coordinates=unknown, lacks={"coordinates": UNCONFIRMED, **trace.lacks}
        )

    def job(self, answer: ItemCompletion) -> Job:
        """Build a replay job for a finished answer, so that its signals can be computed.

        Raises:
            UspaceError: If the answer cannot be replayed on these weights.
        """
        completion = answer.completion
        model = self.prompt_encoder.spec.name
        # `reasoning` is "" if the server hid the thinking.
        has_visible_thinking = self.reader.split(completion).thinks and completion.reasoning != ""
        if has_visible_thinking and not self.prompt_encoder.marker:
            raise UspaceError(
                f"{answer.where} has thinking, but {model} is replayed as a model without any. "
                "Add thinking=True,think_end_token=TEXT to --model_args."
            )
        prompt = self._prompt_ids(answer)
        tokens = self._generated_ids(answer)
        if not self.recorder.fits(len(prompt) + len(tokens)):
            raise UspaceError(
                f"{answer.where} has {len(prompt) + len(tokens):,} tokens, which pass the context "
                f"of {model}. If the server had a longer one, set max_length."
            )

        # A job counts as truncated when it reaches its budget, so any other gets a token to spare.
        budget = len(tokens) if completion.finish == "length" else len(tokens) + 1
        job = Job(prompt, self.rules, budget, answer.stops)
        job.push_all(tokens)
        job.lacks_stop_token = not job.finish
        if job.lacks_stop_token:  # The source says that it ended, though its tokens do not show it.
            job.finish = "stop"
        return job

    def _prompt_ids(self, answer: ItemCompletion) -> list[int]:
        """Return the prompt's token ids, after checking ours against any that the source gave."""
        source_ids = answer.completion.prompt_ids
        replay_ids = self.prompt_encoder.encode(answer.item, answer.messages)
        if source_ids is None or list(source_ids) == replay_ids:
            return replay_ids
        source_text = self.rules.decode(self._validated_ids(source_ids, answer))
        # Some templates write today's date (`is_dated`). We write a fixed one, so the ids must
        # differ. The source's ids are then used, provided that they hold the item's question.
        if self.prompt_encoder.chat.is_dated and answer.item.question.strip() in source_text:
            return list(source_ids)
        start = _first_difference(source_ids, replay_ids)
        source_part = self.rules.decode(source_ids[start : start + _SHOWN_TOKENS])
        replay_part = self.rules.decode(replay_ids[start : start + _SHOWN_TOKENS])
        raise UspaceError(
            f"{answer.where} answers another prompt, or one under another template: it has "
            f"{source_part!r} where the task has {replay_part!r}. {_OTHER_TEMPLATE}."
        )

    def _generated_ids(self, answer: ItemCompletion) -> list[int]:
        """Return the generated tokens: from the source's ids, its listed tokens or its text."""
        completion = answer.completion
        if completion.token_ids is not None:
            return self._validated_ids(completion.token_ids, answer)

        pieces = completion.pieces
        if pieces and self._pieces_are_complete(completion, pieces):
            # The server's own division is the true one, so each piece is encoded by itself.
            tokens = []
            for piece in pieces:
                tokens += self._encode(piece)
            # Some tokenizers add a space to each piece. Then the whole text is encoded at once.
            if self.rules.decode(tokens) != "".join(pieces):
                tokens = self._encode("".join(pieces))
            # A server lists its stop token as an empty text, or only counts it.
            omits_stop_token = not pieces[-1] or len(pieces) < completion.length
        else:
            tokens = self._encode(self._generated_text(answer))
            # A built-in task's answer may have ended at a stop string, and so have no stop token.
            omits_stop_token = not self.prompt_encoder.is_raw

        ends_with_stop_token = bool(tokens) and tokens[-1] in self.rules.stop_tokens
        if completion.finish == "stop" and omits_stop_token and not ends_with_stop_token:
            tokens.append(self.prompt_encoder.stop_token)
        return tokens

    def _pieces_are_complete(self, completion: Completion, pieces: list[str]) -> bool:
        """Return whether the listed tokens' texts spell all that the model wrote."""
        listed_text = "".join(pieces)
        marker = self.prompt_encoder.marker
        has_ended_thinking = completion.reasoning and completion.content
        if has_ended_thinking and marker and marker.text not in listed_text:
            return False
        # If the server sent no bytes, a character that spans several tokens is garbled in them.
        text = completion.content + (completion.reasoning or "")
        non_ascii = {character for character in text if not character.isascii()}
        return non_ascii <= set(listed_text)

    def _generated_text(self, answer: ItemCompletion) -> str:
        """Reconstruct the text as the model wrote it, with its thinking and markers."""
        completion = answer.completion
        marker = self.prompt_encoder.marker
        visible_tokens = len(self._encode(completion.content))
        max_without_thinking = RETOKENISING_SLACK * visible_tokens + MARKER_TOKENS
        # `reasoning` is "" if the server hid the thinking. Far more counted tokens than the visible
        # text needs show that there was some.
        if completion.reasoning == "" and completion.length > max_without_thinking:
            raise UspaceError(
                f"{answer.where} came without its thinking, so it cannot be replayed. Have the "
                "server return the thinking, or go without the weights."
            )
        written = self.reader.text_with_markers(completion)
        thinking = completion.reasoning
        if thinking is None or not marker:
            return written
        if not thinking and marker.text in written:  # The thinking is inside the content.
            return written

        # `missing_opener` gives the text that opens the thinking, such as `<think>`, or "" if the
        # prompt writes it. `closing_text` gives the marker with its usual white space.
        chat = self.prompt_encoder.chat
        if not completion.content:  # The thinking never ended.
            return missing_opener(chat, marker) + thinking
        # Servers usually strip the white space around the marker. Put it back where they did.
        space_before, _, space_after = closing_text(chat, marker).partition(marker.text)
        if thinking != thinking.rstrip():
            space_before = ""
        if completion.content != completion.content.lstrip():
            space_after = ""
        closing = space_before + marker.text + space_after
        return missing_opener(chat, marker) + thinking + closing + completion.content

    def _encode(self, text: str) -> list[int]:
        return list(self.rules.tokenizer.encode(text, add_special_tokens=False))

    def _validated_ids(self, ids: Sequence[int], answer: ItemCompletion) -> list[int]:
        """Return the ids as a list, or raise an error if one is not in the model's vocabulary."""
        spec = self.prompt_encoder.spec
        size = spec.architecture.vocab_size
        for token in ids:
            if type(token) is not int or not 0 <= token < size:
                raise UspaceError(
                    f"{answer.where} has the token id {token!r:.20}, but the vocabulary of "
                    f"{spec.name} ends at {size - 1}. Name the weights that generated it."
                )
        return list(ids)

    def _check_match(self, answers: dict[Job, ItemCompletion]) -> None:
        """Raise an error if the replayed jobs contradict their source, and warn if in doubt."""
        gaps_by_job = {}
        for job, answer in answers.items():
            gaps = _logprob_gaps(job, answer.completion)
            if len(gaps):
                gaps_by_job[job] = gaps
        self._gaps.extend(gaps_by_job.values())

        length_mismatch = self._describe_length_mismatch(answers)
        if gaps_by_job:
            self._check_gaps(gaps_by_job, answers, length_mismatch)
        elif not all(answer.completion.prompt_ids for answer in answers.values()):
            self.log.warning(
                "No log-probabilities came with these answers, so nothing shows whether the "
                "weights and template of the replay are the right ones."
            )
        if length_mismatch:
            self.log.warning(
                "The server counts other numbers of tokens in the prompts than the replay. Unless "
                "it only estimates them, it has another chat template. Compare its prompt with "
                "that of `uspace check`."
            )

    def _check_gaps(
        self, gaps: dict[Job, Floats32], answers: dict[Job, ItemCompletion], length_mismatch: str
    ) -> None:
        """Raise an error if the group's mean gap, or its worst answer's, is too large."""
        group_gap = np.concatenate(list(gaps.values())).mean()
        # Another prompt length is no proof of another prompt, since some proxies estimate it. So
        # it only tightens the limit.
        group_limit = MAX_ROUNDING_GAP if length_mismatch else MAX_GROUP_GAP
        # Rank the answers by their mean gap, but divide by at least `MIN_ANSWER_TOKENS`, so that a
        # very short answer does not rank worst by chance.
        worst = max(gaps, key=lambda job: gaps[job].sum() / max(len(gaps[job]), MIN_ANSWER_TOKENS))
        worst_gap = gaps[worst].mean()
        has_outlier = worst_gap > MAX_ANSWER_GAP and len(gaps[worst]) >= MIN_ANSWER_TOKENS
        if group_gap > group_limit or has_outlier:
            raise UspaceError(
                f"The replay on {self.prompt_encoder.spec.name} does not give the server's "
                f"log-probabilities: they differ by {group_gap:.2f} on average, and by "
                f"{worst_gap:.2f} on {answers[worst].where}. {length_mismatch}So the server has "
                "other or quantised weights, has another chat template, or scales its values by "
                f"the temperature. {_OTHER_TEMPLATE}, or go without the replay. No reply is lost."
            )

    def _describe_length_mismatch(self, answers: dict[Job, ItemCompletion]) -> str:
        """Return an example sentence if most prompts' lengths differ from the server's, or ""."""
        slack = DATE_TOKENS if self.prompt_encoder.chat.is_dated else 0
        mismatches = []
        for job, answer in answers.items():
            server_length = answer.completion.prompt_length
            # A prompt that came with its ids has already been compared token by token.
            if not server_length or answer.completion.prompt_ids:
                continue
            if abs(server_length - len(job.prompt_ids)) > slack:
                mismatches.append(
                    f"The server counts {server_length} tokens in the prompt of {answer.where}, "
                    f"and the replay {len(job.prompt_ids)}. "
                )
        return mismatches[0] if len(mismatches) > len(answers) / 2 else ""


def _first_difference(left: Sequence[int], right: Sequence[int]) -> int:
    """Return the first index at which two sequences differ, or 0 if one begins the other."""
    for index in range(min(len(left), len(right))):
        if left[index] != right[index]:
            return index
    return 0


def _logprob_gaps(job: Job, completion: Completion) -> Floats32:
    """Return the gaps on those of the first tokens for which both sides have a log-probability."""
    source = np.array(completion.logprob or (), np.float32)
    replayed = job.logprob[:COMPARED_TOKENS]
    if completion.token_ids is None and completion.pieces and len(source):
        # We tokenised the text again, and may have divided it differently. So a token is compared
        # only with a source token that has the same text at the same offset.
        source_by_place = dict(zip(_with_offsets(completion.pieces), source, strict=True))
        replayed_pieces = [job.rules.piece(token) for token in job.tokens[: len(replayed)]]
        aligned = []
        for offset, piece in _with_offsets(replayed_pieces):
            # A piece that is not all ASCII may stand for several tokens, with the last one's value.
            is_comparable = piece.isascii() and (offset, piece) in source_by_place
            aligned.append(source_by_place[offset, piece] if is_comparable else np.nan)
        source = np.array(aligned, np.float32)
    count = min(len(source), len(replayed))
    gaps = np.abs(source[:count] - replayed[:count])
    return gaps[~np.isnan(gaps)]


def _with_offsets(pieces: Sequence[str]) -> list[tuple[int, str]]:
    """Pair each token's text with the number of ASCII characters before it.

    Only ASCII is counted, so that a character which is split over tokens shifts no offset.
    """
    pairs = []
    offset = 0
    for piece in pieces:
        pairs.append((offset, piece))
        offset += sum(character.isascii() for character in piece)
    return pairs
