"""Ask a model a follow-up question that it answers at once, without thinking first.

Baselines use this to ask, for example, whether an answer is true. A reasoning model writes its
thinking in a *thinking block*, such as "<think>...</think>". We end the prompt with an empty one,
so that the model's next token is already the response.
"""

from collections.abc import Sequence

from lm_eval_uspace.data.prompts import Turn, chat_messages
from lm_eval_uspace.model.chat import ChatFormatter, Tokenizer
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.thinking import missing_opener
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import ThinkingMarker

PLAIN_CUE = "\nReply:"
"""The text that ends the prompt if the model has no chat template, to ask for a response."""
EMPTY_BLOCK = {"</think>": ("\n\n", "\n\n"), "<channel|>": ("thought\n", "")}
r"""Maps a marker to two texts: the content of an empty thinking block, and what follows it.

For example, Qwen3's empty block is "<think>\n\n</think>\n\n", and Gemma's is
"<|channel>thought\n<channel|>". For any other marker, both texts are empty.
"""


def encode_without_thinking(
    chat: ChatFormatter, marker: ThinkingMarker | None, turns: Sequence[Turn], word: str = ""
) -> tuple[list[int], list[int]]:
    """Encode a conversation as a prompt after which the model responds without thinking.

    Args:
        chat: The formatter of the model's prompts.
        marker: What ends the model's thinking, or None if it does not think.
        turns: The conversation's messages, in order. For Magistral models and for models without
            a chat template, their texts are joined into one user message.
        word: A response whose probability is wanted, such as "True". Leave it empty if only the
            prompt is needed.

    Returns:
        The tokens of the prompt, and those of `word` as it would follow the prompt.
    """
    tokenizer = chat.tokenizer
    # The Magistral and plain formats use `joined_turns`. It omits the system instruction, because
    # `chat.encode` and `chat.render` add that themselves.
    messages = chat_messages(system=None, turns=turns)
    joined_turns = "\n".join(message["content"] for message in messages)
    # The prompt of Mistral's Magistral models always ends by opening a thinking block. Appending
    # the marker closes that block and leaves it empty. This prompt is built from tokens rather
    # than from text, so the word is encoded alone.
    if chat.format == "magistral":
        prompt = chat.encode(joined_turns) + _marker_tokens(tokenizer, marker)
        return prompt, tokenizer.encode(word, add_special_tokens=False)

    is_plain = chat.format == "plain"  # The model has no chat template.
    if is_plain:
        text = chat.render(joined_turns + PLAIN_CUE)
        word = f" {word}"  # As in "Reply: True".
    else:  # `apply_template` adds no system instruction, so the messages must include it.
        text = chat.apply_template(chat_messages(chat.system, turns))
    if marker:
        text = _with_empty_thinking(text, chat, marker)
    # Only plain text needs special tokens such as BOS added. A chat template writes them itself.
    prompt = tokenizer.encode(text, add_special_tokens=is_plain)
    # A word's tokens can depend on the text before it, so it is encoded together with the prompt.
    prompt_and_word = tokenizer.encode(text + word, add_special_tokens=is_plain)
    if prompt_and_word[: len(prompt)] == prompt:
        return prompt, prompt_and_word[len(prompt) :]
    # The word merged with the prompt's last token, so it has to be encoded alone.
    return prompt, tokenizer.encode(word, add_special_tokens=False)


def _marker_tokens(tokenizer: Tokenizer, marker: ThinkingMarker | None) -> list[int]:
    if marker is None:
        return []
    if marker.token is not None:  # The marker is a single token.
        return [marker.token]
    return tokenizer.encode(marker.text, add_special_tokens=False)


def _with_empty_thinking(prompt: str, chat: ChatFormatter, marker: ThinkingMarker) -> str:
    """Append an empty thinking block to the prompt, or complete the block that it has opened."""
    content, after_marker = EMPTY_BLOCK.get(marker.text, ("", ""))
    # Add the text that opens the block, such as <think>, unless the chat template writes it.
    opened = prompt + missing_opener(chat, marker)
    if content:
        # The chat template may already have written `content`, or a newline as in "<think>\n".
        # Remove that text, so that `content` is not repeated below.
        opened = opened.removesuffix(content).rstrip("\n")
    return opened + content + marker.text + after_marker


def response_logprobs(
    runner: ModelRunner, prompts_and_responses: Sequence[tuple[list[int], list[int]]]
) -> list[float]:
    """Return the log-probability of each response after its prompt, both given as tokens.

    Raises:
        MemoryError: If a prompt does not fit in the device's memory.
    """
    # No token may end a response early. The tokens are never decoded, so no tokenizer is needed.
    never_stop = StopRules(tokenizer=None, stop_tokens=[], marker=None)
    jobs = []
    for prompt, response in prompts_and_responses:
        # `replay` needs finished jobs. This job finishes because the response uses up its budget.
        budget = len(response)
        job = Job(prompt, never_stop, budget)
        job.push_all(response)  # Append the tokens as if the model had generated them.
        jobs.append(job)
    # The replay fills in each job's log-probabilities, and skips a job that runs out of memory.
    replayed = list(replay(runner, jobs))
    if len(replayed) < len(jobs):
        raise MemoryError("the prompt does not fit")
    # The tokens' log-probabilities are float32. `dtype=float` sums them in float64.
    return [float(job.logprob.sum(dtype=float)) for job in jobs]
