"""Recover the tokens of an answer from a server or a file, as a job that the engine can replay.

A source gives the token ids, the tokens' texts or only the whole text, and the most exact of these
is used. The *listed* tokens are those that a server sent with a log-probability, and `pieces` are
their texts.
"""

from collections.abc import Sequence

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.prompt_encoder import PromptEncoder
from lm_eval_uspace.model.thinking import closing_text, missing_opener
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.store.settings import ThinkingMarker
from lm_eval_uspace.utils.errors import UspaceError

# An allowance for the tokens of an empty thinking, such as `<think></think>`, and the stop token.
MARKER_TOKENS = 12
# A model may have generated a text in more tokens than encoding that text gives. We allow 10% more.
RETOKENISING_SLACK = 1.1
# How many tokens of two differing prompts an error message shows.
_SHOWN_TOKENS = 16
TEMPLATE_ADVICE = (
    "Give the weights, thinking, chat_template_args and --system_instruction that it was "
    "generated with"
)


class ReplayJobBuilder:
    """Builds the replay jobs for answers that were asked under one setup.

    Args:
        recorder: Holds the model that will replay the answers.
        prompt_encoder: Encodes prompts under that setup.
        reader: Splits a completion into its thinking and its answer.
    """

    def __init__(
        self, recorder: Recorder, prompt_encoder: PromptEncoder, reader: CompletionReader
    ) -> None:
        self.recorder = recorder
        self.prompt_encoder = prompt_encoder
        self.reader = reader
        self.rules = prompt_encoder.rules  # The stop rules, which say when a generation ends.
        self._tokenizer = prompt_encoder.rules.tokenizer
        self._decode = prompt_encoder.rules.decode  # Token ids to text, with special tokens.

    def build(self, answer: ItemCompletion) -> Job:
        """Build a replay job for a finished answer, so that its signals can be computed.

        Raises:
            UspaceError: If the answer cannot be replayed on these weights.
        """
        completion = answer.completion
        model = self.prompt_encoder.spec.name
        has_thinking = self.reader.split(completion).thinks
        # `reasoning` is "" if the server reported thinking without sending its text.
        has_visible_thinking = has_thinking and completion.reasoning != ""
        if has_visible_thinking and not self.prompt_encoder.marker:
            raise UspaceError(
                f"{answer.where} has thinking, but {model} is replayed as a model without any. "
                "Add thinking=True,think_end_token=TEXT to --model_args."
            )
        prompt = self._prompt_ids(answer)
        tokens = self._generated_ids(answer)
        if not self.recorder.fits_context(len(prompt) + len(tokens)):
            raise UspaceError(
                f"{answer.where} has {len(prompt) + len(tokens):,} tokens, which exceed the "
                f"context of {model}. If the server had a longer one, set max_length."
            )

        # A job that reaches its budget is marked as truncated. So the budget of an answer that was
        # not truncated must be larger than its length.
        is_truncated = completion.finish == "length"
        budget = len(tokens) if is_truncated else len(tokens) + 1
        job = Job(prompt, self.rules, budget, answer.stops)
        # This sets `job.finish` if the tokens reach a stop token, a stop string or the budget.
        job.push_all(tokens)
        # If they reach none of these, the source must have left out the stop token, because it
        # reported the answer as finished. `_generated_ids` does not always restore that token: for
        # example, it never changes ids that the source gave.
        job.lacks_stop_token = not job.finish
        if job.lacks_stop_token:
            job.finish = "stop"
        return job

    def _prompt_ids(self, answer: ItemCompletion) -> list[int]:
        """Return the prompt's token ids, after checking ours against any that the source gave."""
        source_ids = answer.completion.prompt_ids
        replay_ids = self.prompt_encoder.encode(answer.item, answer.messages)
        if source_ids is None or list(source_ids) == replay_ids:
            return replay_ids
        source_text = self._decode(self._validated_ids(source_ids, answer))
        # Some chat templates put today's date into the prompt. We use a fixed date, so our ids are
        # expected to differ. The source's ids are then used, if they contain the item's question.
        if self.prompt_encoder.chat.writes_date and answer.item.question.strip() in source_text:
            return list(source_ids)
        start = _first_difference(source_ids, replay_ids)
        source_part = self._decode(source_ids[start : start + _SHOWN_TOKENS])
        replay_part = self._decode(replay_ids[start : start + _SHOWN_TOKENS])
        raise UspaceError(
            f"{answer.where} answers another prompt, or one under another template: it has "
            f"{source_part!r} where the task has {replay_part!r}. {TEMPLATE_ADVICE}."
        )

    def _generated_ids(self, answer: ItemCompletion) -> list[int]:
        """Return the generated tokens: from the source's ids, its listed tokens or its text.

        The source's ids are used exactly as given. In the other two cases, a stop token is appended
        if the source seems to have omitted it.
        """
        completion = answer.completion
        if completion.token_ids is not None:
            return self._validated_ids(completion.token_ids, answer)

        pieces = completion.pieces
        if pieces and self._pieces_are_complete(completion, pieces):
            # Each piece is encoded separately, to keep the token boundaries that the server gave.
            tokens = []
            for piece in pieces:
                tokens += self._encode(piece)
            # Some tokenizers add a space to every text that they encode. If that has changed the
            # text, encode the joined pieces instead.
            if self._decode(tokens) != "".join(pieces):
                tokens = self._encode("".join(pieces))
            # The stop token is missing from `tokens` if the server listed it as an empty text, or
            # counted it in `completion.length` without listing it.
            needs_stop_token = not pieces[-1] or len(pieces) < completion.length
        else:
            tokens = self._encode(self._generated_text(answer))
            # The text does not show whether a stop token followed it. We assume that one did,
            # unless a built-in task wrote the whole prompt (`has_ready_made_prompts`). Such a
            # task's answer may have ended at a stop string instead.
            needs_stop_token = not self.prompt_encoder.has_ready_made_prompts

        ends_with_stop_token = bool(tokens) and tokens[-1] in self.rules.stop_tokens
        if completion.finish == "stop" and needs_stop_token and not ends_with_stop_token:
            tokens.append(self.prompt_encoder.stop_token)
        return tokens

    def _pieces_are_complete(self, completion: Completion, pieces: list[str]) -> bool:
        """Return whether the listed tokens' texts spell all that the model wrote."""
        listed_text = "".join(pieces)
        marker = self.prompt_encoder.marker
        # If there is both thinking and an answer, the model must have written the marker between.
        has_ended_thinking = completion.reasoning and completion.content
        if has_ended_thinking and marker and marker.text not in listed_text:
            return False
        # A non-ASCII character, such as an emoji, can span several tokens. Unless the server also
        # sent each token's bytes, that character is garbled in the pieces.
        text = completion.content + (completion.reasoning or "")
        non_ascii = {character for character in text if not character.isascii()}
        return non_ascii <= set(listed_text)

    def _generated_text(self, answer: ItemCompletion) -> str:
        """Reconstruct the text as the model wrote it, with its thinking and markers."""
        completion = answer.completion
        thinking = completion.reasoning  # The thinking that the server sent apart from the content.
        if thinking == "":  # The server reported such thinking, but sent no text for it.
            self._check_content_has_all_tokens(answer)

        # The content itself may hold the thinking. If the server has stripped `<think>` and
        # `</think>` or the like from it, `text_with_markers` puts them back.
        content_with_markers = self.reader.text_with_markers(completion)
        marker = self.prompt_encoder.marker  # None for a model that does not think.
        if thinking is None or not marker:
            return content_with_markers
        is_thinking_in_content = thinking == "" and marker.text in content_with_markers
        if is_thinking_in_content:
            return content_with_markers
        return self._join_thinking_and_content(thinking, completion.content, marker)

    def _check_content_has_all_tokens(self, answer: ItemCompletion) -> None:
        """Raise `UspaceError` if the server counted many more tokens than the content has.

        The surplus is thinking that the server has withheld.
        """
        n_content_tokens = len(self._encode(answer.completion.content))
        if answer.completion.length > RETOKENISING_SLACK * n_content_tokens + MARKER_TOKENS:
            raise UspaceError(
                f"{answer.where} came without its thinking, so it cannot be replayed. Have the "
                "server return the thinking, or do not pass weights for a replay."
            )

    def _join_thinking_and_content(
        self, thinking: str, content: str, marker: ThinkingMarker
    ) -> str:
        """Return the two parts as one text, such as "<think>thinking</think>content"."""
        chat = self.prompt_encoder.chat
        opener = missing_opener(chat, marker)  # Such as `<think>`, or "" if the prompt writes it.
        if not content:  # The thinking never ended.
            return opener + thinking
        # Servers usually strip the white space around the marker. Restore the usual white space on
        # each side where none is left.
        space_before, _, space_after = closing_text(chat, marker).partition(marker.text)
        if thinking != thinking.rstrip():
            space_before = ""
        if content != content.lstrip():
            space_after = ""
        return opener + thinking + space_before + marker.text + space_after + content

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _validated_ids(self, ids: Sequence[int], answer: ItemCompletion) -> list[int]:
        """Return the ids as a list, or raise an error if one is not in the model's vocabulary."""
        spec = self.prompt_encoder.spec
        size = spec.architecture.vocab_size
        for token in ids:
            if type(token) is not int or not 0 <= token < size:  # `isinstance` would accept True.
                raise UspaceError(
                    f"{answer.where} has the token id {token!r:.20}, but the vocabulary of "
                    f"{spec.name} ends at {size - 1}. Name the weights that generated it."
                )
        return list(ids)


def _first_difference(left: Sequence[int], right: Sequence[int]) -> int:
    """Return the first index at which two sequences differ.

    If one is a prefix of the other, the result is 0, so that a message shows both from the start.
    """
    for index in range(min(len(left), len(right))):
        if left[index] != right[index]:
            return index
    return 0
