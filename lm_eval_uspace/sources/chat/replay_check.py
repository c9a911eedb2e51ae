"""Check that a replay has the same weights and prompts as the source of its answers.

The source is a server, or a file of saved completions. It may have given two things with each
answer, which are compared with the replay's: the prompt's token count, and the log-probabilities of
the answer's first tokens.

A *gap* is the absolute difference between the source's log-probability for a token and the
replay's. A *piece* is the text of one token. A *group* is a set of answers that are replayed
together.
"""

from collections.abc import Sequence

import numpy as np

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.prompt_encoder import PromptEncoder
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.replay_jobs import TEMPLATE_ADVICE
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.store.trace import Floats32
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError

# How many of an answer's first tokens are compared. A wrong chat template mostly affects the first
# tokens, and a mean over thousands of tokens would hide that effect.
COMPARED_TOKENS = 32
# The limits on the mean gap of a group, and of a single answer. For scale, we measured about 0.01
# with the right weights in bfloat16, and about 0.5 with other weights (docs/reference/servers.md).
MAX_GROUP_GAP = 0.08
MAX_ANSWER_GAP = 0.5
# `MAX_ANSWER_GAP` applies only to an answer with at least this many compared tokens.
MIN_ANSWER_TOKENS = 8
# The largest mean gap that floating-point rounding explains. A wrong system prompt gave about 0.04.
# This stricter limit decides `logprobs_match`. It causes an error only if the prompts' lengths
# differ too.
MAX_ROUNDING_GAP = 0.02
# Some chat templates write today's date. Two dates can differ in length by this many tokens.
DATE_TOKENS = 3


class ReplayChecker:
    """Compares each group of replayed answers with what their source gave."""

    def __init__(self, prompt_encoder: PromptEncoder) -> None:
        self.prompt_encoder = prompt_encoder
        self.log = OnceLogger(__name__)
        # The gaps of all answers so far.
        self._gaps: list[Floats32] = []

    def logprobs_match(self) -> bool:
        """Return whether rounding explains the mean gap so far. False if nothing was compared."""
        if not self._gaps:
            return False
        return bool(np.concatenate(self._gaps).mean() <= MAX_ROUNDING_GAP)

    def check_group(self, answers: dict[Job, ItemCompletion]) -> None:
        """Raise an error if the replayed jobs contradict their source, and warn if in doubt."""
        gaps_by_job = {}
        for job, answer in answers.items():
            gaps = _logprob_gaps(job, answer.completion)
            if len(gaps):
                gaps_by_job[job] = gaps
        self._gaps.extend(gaps_by_job.values())

        # If the source gave a prompt's token ids, they were checked when the job was built. That
        # confirms the chat template, though not the weights.
        are_prompts_verified = all(answer.completion.prompt_ids for answer in answers.values())
        length_mismatch = self._describe_length_mismatch(answers)
        if gaps_by_job:
            self._check_gaps(gaps_by_job, answers, length_mismatch)
        elif not are_prompts_verified:
            self.log.warning(
                "No log-probabilities came with these answers, so nothing shows whether the "
                "weights and template of the replay are the right ones."
            )
        if length_mismatch:
            self.log.warning(
                "The server and the replay count different numbers of prompt tokens. Unless the "
                "server only estimates its counts, it uses a different chat template. Compare its "
                "prompt with that of `uspace check`."
            )

    def _check_gaps(
        self, gaps: dict[Job, Floats32], answers: dict[Job, ItemCompletion], length_mismatch: str
    ) -> None:
        """Raise an error if the group's mean gap, or its worst answer's, is too large."""
        group_gap = np.concatenate(list(gaps.values())).mean()
        # A mismatch in length suggests that the prompts differ, so the limit becomes stricter. The
        # mismatch alone is not an error, because some proxy servers only estimate the length.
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
                f"the temperature. {TEMPLATE_ADVICE}, or go without the replay. No answer is lost."
            )

    def _describe_length_mismatch(self, answers: dict[Job, ItemCompletion]) -> str:
        """Return a sentence about one prompt whose length differs from the server's count.

        A different chat template would affect most prompts, so the result is "" unless more than
        half of the group's prompts have such a mismatch. The sentence ends with a space, so that it
        can be inserted into a longer message.
        """
        slack = DATE_TOKENS if self.prompt_encoder.chat.writes_date else 0
        mismatches = []
        for job, answer in answers.items():
            server_length = answer.completion.prompt_length
            # Skip a prompt if the source gave no count, or if its token ids were already checked.
            if not server_length or answer.completion.prompt_ids:
                continue
            if abs(server_length - len(job.prompt_ids)) > slack:
                mismatches.append(
                    f"The server counts {server_length} tokens in the prompt of {answer.where}, "
                    f"and the replay {len(job.prompt_ids)}. "
                )
        return mismatches[0] if len(mismatches) > len(answers) / 2 else ""


def _logprob_gaps(job: Job, completion: Completion) -> Floats32:
    """Return the gaps of an answer's first tokens, skipping any that cannot be compared."""
    source_logprobs = np.array(completion.logprob or (), np.float32)  # Empty if none were given.
    replay_logprobs = job.logprob[:COMPARED_TOKENS]
    if completion.token_ids is None and completion.pieces and len(source_logprobs):
        # The source gave no token ids, so we tokenised its text and may have split it differently.
        # A token is compared only with a source token that has the same text at the same offset.
        source_by_place = dict(zip(_with_offsets(completion.pieces), source_logprobs, strict=True))
        decode_token = job.rules.piece  # A function from a token's id to its text.
        replayed_pieces = [decode_token(token) for token in job.tokens[: len(replay_logprobs)]]
        aligned = []
        for offset, piece in _with_offsets(replayed_pieces):
            # A non-ASCII character may span several tokens. The source's piece for it then has the
            # log-probability of only the last of these tokens, so we skip such pieces.
            is_comparable = piece.isascii() and (offset, piece) in source_by_place
            aligned.append(source_by_place[offset, piece] if is_comparable else np.nan)
        source_logprobs = np.array(aligned, np.float32)
    count = min(len(source_logprobs), len(replay_logprobs))
    gaps = np.abs(source_logprobs[:count] - replay_logprobs[:count])
    return gaps[~np.isnan(gaps)]


def _with_offsets(pieces: Sequence[str]) -> list[tuple[int, str]]:
    """Pair each token's text with the number of ASCII characters before it.

    The source and the replay may decode a non-ASCII character differently if it spans several
    tokens. Counting only ASCII characters keeps their offsets equal.
    """
    pairs = []
    offset = 0
    for piece in pieces:
        pairs.append((offset, piece))
        offset += sum(character.isascii() for character in piece)
    return pairs
