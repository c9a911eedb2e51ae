"""Ask a local model the follow-up questions that baselines need, like "Is this answer true?"."""

from collections.abc import Sequence

from lm_eval_uspace.data.prompts import Turn
from lm_eval_uspace.model.chat import ChatFormatter
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.self_test import choose_decoding_mode
from lm_eval_uspace.model.follow_up_questions import encode_without_thinking, response_logprobs
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.store.settings import (
    Sampling,
    Setup,
    ThinkingMarker,
)
from lm_eval_uspace.utils.formatting import drop_cut_word


class LocalFollowUpAnswerer:
    """Implements the protocol `FollowUpAnswerer` for a model with local weights.

    The protocol is shared with the class that asks a server. Two details matter only for a server:

    - This class ignores the argument `normally_thinks`, because the marker already shows that: a
      local model that does not think has None as its marker.
    - A result of None means that a request failed. This class never returns None.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str, *, normally_thinks: bool
    ) -> list[float | str | None]:
        """Return, for each question, the log-probability that the response begins with `word`.

        The prompt makes the model skip its thinking. A question that does not fit the model's
        context gets "too_long" in place of a number.
        """
        chat, marker = self._chat(setup)
        tokens_by_index = {}  # Only the questions that fit the context get an entry.
        for index, question in enumerate(questions):
            prompt, word_tokens = encode_without_thinking(chat, marker, [question], word)
            if self.recorder.fits_context(len(prompt) + len(word_tokens)):
                tokens_by_index[index] = (prompt, word_tokens)
        # Compute the log-probability of each word after its prompt, in a teacher-forced pass.
        logprobs = response_logprobs(self.recorder.forced_runner, list(tokens_by_index.values()))
        logprob_by_index = dict(zip(tokens_by_index, logprobs, strict=True))
        return [logprob_by_index.get(index, "too_long") for index in range(len(questions))]

    def short_responses(
        self,
        setup: Setup,
        conversations: Sequence[Sequence[Turn]],
        budget: int,
        *,
        normally_thinks: bool,
    ) -> list[str | None]:
        """Return the model's greedy response to each conversation, without thinking.

        A conversation lists the user's and the model's turns, alternating. A response that reaches
        `budget` tokens loses its last word, which may be incomplete. The response is "" if the
        prompt and the budget together do not fit the model's context.
        """
        chat, marker = self._chat(setup)
        stop_tokens = self.recorder.prompt_encoder(setup).generation.stop_tokens
        # The prompts make the model skip its thinking, so no marker is expected in the response.
        # White space is kept, since it shows `drop_cut_word` that the last word is complete.
        rules = StopRules(chat.tokenizer, stop_tokens, marker=None, keeps_whitespace=True)
        jobs = []
        for turns in conversations:
            # The second result holds the tokens of the optional `word`, which is not passed here.
            prompt, _ = encode_without_thinking(chat, marker, turns)
            jobs.append(Job(prompt, rules, budget))
        # A job that does not fit is never run. It keeps no tokens, so `job.answer()` is "".
        fitting_jobs = [
            job for job in jobs if self.recorder.fits_context(len(job.prompt_ids) + budget)
        ]
        if fitting_jobs:
            runner = self.recorder.runner
            choose_decoding_mode(runner)  # Sets `runner.mode`, which the decoder needs.
            greedy = Sampling(temperature=0.0)
            # `run` is a generator. Exhausting it writes the generated tokens into each job.
            list(Decoder(runner, fitting_jobs, greedy).run())
        return [drop_cut_word(job.answer(), is_cut=job.finish != "stop").strip() for job in jobs]

    def _chat(self, setup: Setup) -> tuple[ChatFormatter, ThinkingMarker | None]:
        """Return the formatter and the marker with which to ask a follow-up question."""
        encoder = self.recorder.prompt_encoder(setup)
        if encoder.has_ready_made_prompts:
            # A built-in task supplies finished prompts, so its encoder applies no chat template.
            # A follow-up question needs the template, so use the model's default formatter.
            default_chat, default_marker = self.recorder.spec.chat()
            return default_chat, default_marker
        return encoder.chat, encoder.marker
