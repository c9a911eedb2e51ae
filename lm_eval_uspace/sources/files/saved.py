"""Define `SavedAnswers`, the common form into which `uspace import` reads every file format.

The files can be too large for memory. So the answers are kept in a temporary file, the *spool*, and
only a small `SpooledAnswer` for each answer stays in memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from lm_eval_uspace.data.draw import sample_seed
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.logs import LoggedItem
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.system_messages import SystemMessageUse, place_system_message
from lm_eval_uspace.store.request_settings import RequestSettings
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.spool import Spool, Spooled

IMPORT_RECORD_KIND = "imported"
"""The kind of artifact in which a cell records which saved answer each trace was made from."""
SUPPORTED_FORMATS_HINT = (
    "`uspace import` reads replies of /v1/chat/completions, /v1/completions and /v1/responses, a "
    "batch's output, the samples_*.jsonl of lm-eval's --log_samples, and the U-Space authors' "
    "trace files. From any other tool, make a table with the columns `id`, `response` and "
    "optionally `logprobs`: docs/guides/other-tools.md has recipes for vLLM, lighteval and "
    "inspect_ai."
)
"""The end of an error message about a file that cannot be read."""
ITEM_BYTES_AT_ONCE = 16 * 2**20
"""The approximate size of one list of items from `item_batches`."""
_ITEM_OVERHEAD_BYTES = 1000
"""Roughly the memory that an item and its request take apart from their texts."""
_CONTENT_HASH_DIGITS = 16


@dataclass(frozen=True, slots=True)
class SpooledAnswer:
    """One saved answer in the spool, with the few facts that are needed without reading it."""

    item_id: str
    stored: Spooled[ItemCompletion]
    content_hash: str
    """A hash of the question and the answer. Two answers with the same hash are duplicates."""
    item_bytes: int
    """Roughly the memory that the answer's item takes."""
    is_void: bool
    """Whether the completion holds no answer, as after a refusal. A real answer replaces it."""
    has_request: bool
    """Whether the files include the request that this answer replies to."""
    vouches_for_zeros: bool | None
    """Evidence on whether log-probabilities of 0 from this answer's server can be believed.

    True if the answer shows that the server sends real log-probabilities, False if it shows that
    the server sends zeros as placeholders, and None if it shows neither.
    """
    has_chosen_id: bool = True
    """True if the user or the task chose `item_id`, and False if a server chose it.

    A server may give the same id to different questions.
    """
    has_raw_prompt: bool = False
    """Whether the request went to /v1/completions, which applies no chat template to its prompt."""
    label: bool | None = None
    """Whether the answer is right according to a rating in its file, or None if it has none."""

    @classmethod
    def from_answer(cls, answer: ItemCompletion, spool: Spool) -> "SpooledAnswer":
        """Put an answer into the spool."""
        content_hash = digest([answer.item.identity, answer_key(answer)])
        # `answer.messages` is the request's conversation, or None if that was just the prompt.
        texts = [answer.item.prompt, *(message["content"] for message in answer.messages or ())]
        return cls(
            item_id=answer.item.id,
            stored=spool.put(answer),
            content_hash=content_hash[:_CONTENT_HASH_DIGITS],
            item_bytes=_ITEM_OVERHEAD_BYTES + sum(len(text) for text in texts),
            is_void=answer.completion.is_void,
            has_request=answer.request is not None,
            vouches_for_zeros=answer.completion.vouches_for_zeros,
        )


@dataclass
class SavedAnswers:
    """One model's answers to one task, which go into one cell of one run."""

    kind: str
    """The kind of file that the answers came from, as a constant from `store/settings.py`:

    - `AUTHORS_IMPORT`: the trace files of the U-Space authors.
    - `COMPLETION_IMPORT`: a server's completions, or a table of answers with token counts.
    - `TEXT_IMPORT`: a table of answers without token counts.
    - `LM_EVAL_LOG_IMPORT`: the logs that lm-eval writes with `--log_samples`.
    """
    model: str
    """The model's name, or "" if the file does not name it, as for failed requests."""
    task: TaskItems
    """The task. Its `items` are loaded only for our own tasks, and are empty for any other."""
    seed: int
    sample: int = 0
    """The number of the repetition, counted from 0, if the files answer a question repeatedly."""
    file: Path | None = None
    """The file that the completions were read from. None once several files have been merged."""
    answers: list[SpooledAnswer] = field(default_factory=list)
    """The requests with a completion, including those that were truncated or refused."""
    failed: list[SpooledAnswer] = field(default_factory=list)
    """The requests without a completion, as after a timeout or a rate-limit error.

    Each is spooled with a placeholder for its completion.
    """
    is_batch: bool = False
    """Whether the answers came from a batch API, whose failed requests may be in another file."""
    batch_ids: set[str] = field(default_factory=set)
    """The id of every item that has an answer or a failed request, in any sample of this seed.

    The import uses these item ids to detect requests that a batch API has lost.
    """
    request: RequestSettings | None = None
    """The settings that all the requests share, or None if the files hold no requests."""
    system_message_use: SystemMessageUse = SystemMessageUse()
    """Whether the system messages are the run's instruction (the default), or hold passages."""
    trusts_zeros: bool = False
    """Whether to believe log-probabilities that are all 0. Some servers send 0 as a placeholder."""
    model_args: Json = field(default_factory=dict)
    """The model arguments that the files state. The user's `--model_args` override them."""
    gen_kwargs: Json = field(default_factory=dict)
    """The sampling, budget and stop strings that the files state."""
    results: Json = field(default_factory=dict)
    """The contents of lm-eval's results file. Empty unless lm-eval's logs were read."""
    logged: dict[str, LoggedItem] = field(default_factory=dict)
    """Each item's log entry by id, with the task's verdicts. Empty for other kinds of file."""

    @property
    def cell_seed(self) -> int:
        """The seed that the answers are stored under, which differs for each sample.

        With the seed 7, the samples 0, 1 and 2 are stored under the seeds 7, 70001 and 70002.
        """
        return sample_seed(self.seed, self.sample)

    def read(self, spooled: SpooledAnswer) -> ItemCompletion:
        """Read one of the answers, or of the failed requests, back from the spool."""
        answer = spooled.stored.read()
        # If a server used an id twice, merging the files gave one of the items a new id. Only
        # `spooled.item_id` has the new id, since the spool is not rewritten.
        answer = replace(answer, item=replace(answer.item, id=spooled.item_id))
        if self.trusts_zeros:
            answer = replace(answer, completion=answer.completion.with_zeros_trusted())
        # The item came either from the task, or from the request's own messages. In the second case
        # it includes the system message, which is taken out if it is the run's instruction.
        item_is_from_task = bool(self.task.items)
        return place_system_message(answer, self.system_message_use, has_task=item_is_from_task)

    def item_batches(self, answers: Iterable[SpooledAnswer]) -> Iterator[list[Item]]:
        """Yield the items of these answers, in lists that each fit in memory."""
        items = []
        n_bytes = 0
        for spooled in answers:
            items.append(self.read(spooled).item)
            n_bytes += spooled.item_bytes
            if n_bytes > ITEM_BYTES_AT_ONCE:
                yield items
                items = []
                n_bytes = 0
        if items:
            yield items


def answer_key(answer: ItemCompletion) -> str:
    """Return a hash that tells two answers to one item apart.

    Run folders store this hash. If its parts changed, answers imported earlier would look new.
    """
    completion = answer.completion
    token_ids = list(completion.token_ids or ())
    # Log-probabilities that are all 0 may be a server's placeholders. One import may keep them, and
    # another may set them to None (see `trusts_zeros`). We always hash possible placeholders as
    # None, so that the answer has the same hash in both imports.
    are_zero_or_absent = not any(completion.logprob or ())
    # `first_top` lists the likeliest candidates for the first token, including the generated one.
    lists_no_alternative = len(completion.first_top) <= 1
    may_be_placeholders = are_zero_or_absent and lists_no_alternative
    parts = [
        completion.content,
        completion.reasoning,
        completion.finish,
        token_ids,
        None if may_be_placeholders else completion.logprob,
    ]
    if completion.problem:  # A reason not to grade the answer, such as a prompt that was cut.
        parts.append(completion.problem)
    return digest(parts)
