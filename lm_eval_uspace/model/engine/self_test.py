"""Self-tests that find the fastest way to run a model that still gives the right numbers.

The engine's fast paths assume things about a model's cache, masks and positions that not every
architecture honours. So each path is tried once on a few short questions before it is used:

- `choose_decoding_mode` tries decoding in batches, then one row at a time, then without a cache.
- `choose_page_size` tries keeping the cache in pages of a few tokens, which need no padding.
- `choose_forced_pass_mode` tries teacher-forced passes in batches.

A trial records the signals of the model's own greedy answers, and compares them with a plain
forward pass that has no cache and no mask. Their difference is called the *gap*. Rounding alone
causes some gap, so a gap counts as a failure only if it is several times the rounding noise, which
is measured on the same model and tokens. The outcomes are stored on the `ModelRunner`.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lm_eval_uspace.model.architecture import block_output
from lm_eval_uspace.model.engine.cache import can_join_rows
from lm_eval_uspace.model.engine.decode import LONGEST_PADDED, Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.pages import PAGE_TOKENS
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import DecodingMode, ModelRunner
from lm_eval_uspace.model.engine.signals import token_signals
from lm_eval_uspace.model.memory import is_out_of_memory
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.store.trace import Floats32
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

# The decoding modes, fastest first, each with its description for messages.
MODES: dict[DecodingMode, str] = {
    "batched": "in batches",
    "alone": "one row at a time",
    "uncached": "one row at a time and without a cache, which is very slow on long traces",
}
# The only benefit of pages is that they avoid padding. A row is never shorter than its prompt. So
# if the mean prompt length is at least this fraction of the longest possible row, there is little
# padding, and pages are not used. This is common with few-shot prompts.
FULL_ENOUGH = 0.5


class TrialQuestion(NamedTuple):
    """A question to try the engine on, with limits on its prompt and its answer, in tokens."""

    text: str
    max_prompt: int
    budget: int


# All trial prompts begin alike, so that the code for a shared prefix is tried too.
INSTRUCTION = "Answer this question in a sentence or two. "
# These three questions run in a batch of two rows, so the third takes over the first one's row
# while the second is still running. The first prompt is long, so about half of the second row is
# padding. With less padding, the error of a model that wrongly attends to padding would be lost in
# bfloat16's rounding noise.
DECODING_QUESTIONS = (
    TrialQuestion(
        "A long river rises in Burgundy, flows north-west through Troyes, Paris and Rouen, passes "
        "under more than thirty bridges in the capital alone, and reaches the English Channel at "
        "the port of Le Havre. What is it called?",
        max_prompt=72,
        budget=7,
    ),
    TrialQuestion("Why is the sky blue?", max_prompt=36, budget=9),
    TrialQuestion("Who wrote Hamlet?", max_prompt=32, budget=5),
)
# The questions for the trial of teacher-forced passes, in which the model *reads* given tokens.
# Their prompts are cut to the same length, so that they share a batch. The first answer is one
# token shorter, so its row is padded.
READING_QUESTIONS = (
    TrialQuestion("What is the capital city of France?", max_prompt=36, budget=5),
    TrialQuestion("Who was the first king of Poland?", max_prompt=36, budget=6),
)
# A prompt that exceeds `max_prompt` keeps this many tokens of its start, and its end. The dropped
# middle is usually part of a system prompt, which would only make the trial slow.
KEPT_START = 12
# The number of tokens in a page during a trial. It is small, so that short rows span several pages.
TRIAL_PAGE = 8
# A trial's answers end only at their budget.
NEVER_STOP = StopRules(tokenizer=None, stop_tokens=[], marker=None)

# A gap up to this size always passes. It covers the rounding of float32, even on a GPU that
# multiplies in TF32, a format with fewer digits.
HARMLESS_GAP = 0.01
# A larger gap passes if it is within this many times the model's rounding noise.
NOISE_MULTIPLE = 4

# Runs one of the engine's paths on the trial's questions, and returns jobs with their signals.
Trial = Callable[[ModelRunner], list[Job]]


def choose_decoding_mode(runner: ModelRunner) -> None:
    """Set `runner.mode` to the fastest decoding mode that works, unless it is set already.

    A warning is logged if the model cannot decode in batches.

    Raises:
        UspaceError: If no mode reproduces the model's plain forward pass.
    """
    if runner.mode:
        return
    problems: list[str] = []  # Why each mode failed, starting with "batched".
    for mode, description in MODES.items():
        runner.mode = mode  # The trial takes whichever path this attribute names.
        try:
            problem = _find_problem(runner, _decoding_trial, batched=mode == "batched")
        finally:
            runner.mode = None  # Ctrl-C must not leave an untried mode in place.
        if problem is None:
            runner.mode = mode
            if problems:
                message = "Batched decoding does not work for this model (%s). It runs %s."
                logger.warning(message, problems[0], description)
            return
        problems.append(problem)
    raise UspaceError(
        f"Decoding does not reproduce this model's own forward pass ({problems[-1]}). If it "
        "runs in float16, set dtype=bfloat16 or dtype=float32."
    )


def choose_page_size(runner: ModelRunner, jobs: Sequence[Job]) -> int:
    """Return the number of tokens per cache page for these jobs, or 0 to use padding instead.

    Call `choose_decoding_mode` first. The trial of pages runs at most once per model, and only if
    pages could save memory.
    """
    longest_row = max(len(job.prompt_ids) + job.budget for job in jobs)
    mean_prompt = np.mean([len(job.prompt_ids) for job in jobs])
    # Rows of up to `LONGEST_PADDED` tokens are too short for their padding to matter.
    has_little_padding = longest_row <= LONGEST_PADDED or mean_prompt >= FULL_ENOUGH * longest_row
    if runner.mode != "batched" or has_little_padding:
        return 0
    # Only layers that cache every token use pages. Sliding-window layers, for example, do not.
    page_bytes_by_device = runner.page_bytes(tokens=1)  # Empty if no layer uses pages.
    has_paged_layers = len(page_bytes_by_device) > 0
    if not has_paged_layers:
        return 0
    if runner.supports_paging is None:  # Pages have not been tried on this model yet.
        # Pages need our own attention function, which replaces only the implementation "sdpa".
        if runner.model.config.get_text_config()._attn_implementation == "sdpa":
            problem = _find_problem(runner, partial(_decoding_trial, page=TRIAL_PAGE), batched=True)
        else:
            problem = "it does not use attn_implementation=sdpa"
        runner.supports_paging = problem is None
        if problem:
            logger.info(
                "The paged cache does not work for this model (%s), so rows are padded to the "
                "longest.",
                problem,
            )
    return PAGE_TOKENS if runner.supports_paging else 0


def choose_forced_pass_mode(runner: ModelRunner) -> None:
    """Set `runner.can_batch_forced_passes`, unless it is set already.

    If it is set to False, each row is read alone, in a single forward pass without a cache.
    """
    if runner.can_batch_forced_passes is not None:
        return
    runner.can_batch_forced_passes = True  # The trial takes whichever path this attribute names.
    try:
        problem = _find_problem(runner, _reading_trial, batched=True)
    finally:
        runner.can_batch_forced_passes = None  # Ctrl-C must not leave an untried value in place.
    runner.can_batch_forced_passes = problem is None
    if problem:
        logger.warning("This model cannot be read in batches (%s), only a row at a time.", problem)


def _decoding_trial(runner: ModelRunner, page: int = 0) -> list[Job]:
    """Answer `DECODING_QUESTIONS` greedily in two rows. `page` is the page size, or 0 for none."""
    jobs = [_trial_job(runner, question) for question in DECODING_QUESTIONS]
    greedy = Sampling()
    return list(Decoder(runner, jobs, greedy, rows=2, page=page).run())


def _reading_trial(runner: ModelRunner) -> list[Job]:
    """Run one teacher-forced batch over the model's greedy answers to `READING_QUESTIONS`."""
    jobs = [_trial_job(runner, question) for question in READING_QUESTIONS]
    shortest = min(len(job.prompt_ids) for job in jobs)
    for job in jobs:
        job.prompt_ids = _shorten(job.prompt_ids, shortest)
    prompts = torch.tensor([job.prompt_ids for job in jobs])
    answers = _greedy_tokens(runner, prompts, count=max(job.budget for job in jobs))
    for job, answer in zip(jobs, answers.tolist(), strict=True):
        job.push_all(answer)  # Tokens past the job's budget are dropped.
    return list(replay(runner, jobs))


def _trial_job(runner: ModelRunner, question: TrialQuestion) -> Job:
    """Build the job for a question, with its prompt in the model's own format."""
    prompt = runner.encode_prompt(INSTRUCTION + question.text)
    return Job(_shorten(prompt, question.max_prompt), NEVER_STOP, question.budget)


def _shorten(prompt: list[int], max_length: int) -> list[int]:
    """Cut a prompt to `max_length` by dropping tokens after its first `KEPT_START`."""
    excess = max(0, len(prompt) - max_length)
    return prompt[:KEPT_START] + prompt[KEPT_START + excess :]


@torch.inference_mode()
def _greedy_tokens(runner: ModelRunner, prompts: Tensor, count: int) -> Tensor:
    """Continue prompts [rows, length] by `count` greedy tokens, and return only the new ones."""
    cache = runner.new_cache()
    rows = prompts
    n_cached = 0
    with runner.packed_weights.activated():  # This speeds up the linear layers on a CPU.
        for _ in range(count):
            # `keep=1` returns only the last position's logits, as [rows, 1, vocabulary].
            logits, _states = runner.extend(cache, rows[:, n_cached:], start=n_cached, keep=1)
            n_cached = rows.shape[1]
            rows = torch.cat([rows, logits.argmax(-1).cpu()], dim=1)
    return rows[:, -count:]


def _find_problem(runner: ModelRunner, trial: Trial, *, batched: bool) -> str | None:
    """Run a trial, and return why it failed, or None if it agrees with a plain forward pass.

    Args:
        batched: Whether the trial runs batches, for which the rows' caches must be concatenated.
    """
    steering = runner.steering
    runner.steering = None  # The plain pass is not steered, so the trial must not be either.
    try:
        # `cache_name` names the model's cache argument. It is None if we found no such argument.
        if batched and not (runner.cache_name and can_join_rows(runner.new_cache())):
            return "its cache is of an unknown kind"
        jobs = trial(runner)
        if any(job.finish == "non_finite" for job in jobs):
            return "its logits are not finite"
        return _compare_with_plain_pass(runner, jobs)
    except Exception as error:  # An unknown architecture can fail in any way.
        # A problem for the user to fix, or a lack of memory, is not a fault of the path on trial.
        if isinstance(error, UspaceError) or is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {error}"
    finally:
        runner.steering = steering


def _compare_with_plain_pass(runner: ModelRunner, jobs: list[Job]) -> str | None:
    """Return how the jobs' signals differ from a plain pass, or None if rounding explains it."""
    expected = [_plain_signals(runner, job) for job in jobs]
    gap = _gap(expected, [job.signal_array for job in jobs])
    if gap <= HARMLESS_GAP:
        return None
    # Measure the noise by repeating the plain pass with different rounding. On a CPU, the engine
    # uses the faster linear layers of `packed_weights`, so their rounding is included too.
    with _other_rounding(runner), runner.packed_weights.activated():
        noise = _gap(expected, [_plain_signals(runner, job) for job in jobs])
    if gap <= NOISE_MULTIPLE * noise:
        return None
    # The noise is measured on only a few tokens, so by chance it can come out too small. A gap
    # therefore also passes if it is no larger than one rounding step of the logits.
    if gap <= _logit_rounding_step(runner, jobs[0]):
        return None
    return f"log-probabilities differ by {gap:.2g}, and by {noise:.2g} from rounding alone"


def _gap(first: list[Floats32], second: list[Floats32]) -> float:
    """Measure how much two lists of signals differ. Each has a [tokens, 4] array for each job.

    The four signals are the token's log-probability, the entropy, and the mean log-probabilities of
    the whole vocabulary and of the likeliest tokens.

    A token's gap is the largest absolute difference among the four. A job's gap is the median over
    its tokens, since rounding alone can give a single token a large gap, for example by routing it
    to another expert in a mixture of experts. The result is the gap of the worst job, since a fault
    may affect only one row, such as the padded one.
    """
    job_gaps = []
    for first_signals, second_signals in zip(first, second, strict=True):
        token_gaps = np.abs(first_signals - second_signals).max(axis=1)
        job_gaps.append(np.median(token_gaps))
    return float(np.max(job_gaps))


def _logit_rounding_step(runner: ModelRunner, job: Job) -> float:
    """Return the distance from a typical top logit to the next number of the model's dtype.

    In bfloat16 that is 0.016 for a logit of 3, and 0.125 for a logit of 20.
    """
    top_logits = _plain_logits(runner, job).amax(dim=-1)
    typical = top_logits.abs().median().to("cpu", runner.model.dtype)
    next_larger = torch.nextafter(typical, 2 * typical)  # The second argument sets the direction.
    return float(next_larger - typical)


@torch.inference_mode()
def _plain_signals(runner: ModelRunner, job: Job) -> Floats32:
    """Compute a job's [tokens, 4] signals by one forward pass with no cache and no mask."""
    logits = _plain_logits(runner, job)
    tokens = torch.tensor(job.tokens, device=logits.device)
    return token_signals(logits, tokens).cpu().numpy()


@torch.inference_mode()
def _plain_logits(runner: ModelRunner, job: Job) -> Tensor:
    """Compute the [tokens, vocabulary] logits that predict a job's answer, without the engine."""
    ids = torch.tensor([job.cached_ids])  # The prompt, then the answer without its last token.
    # Each position predicts the next token, so the last `len(job.tokens)` positions predict the
    # answer. `keep` returns only their logits.
    return runner.forward(ids, keep=len(job.tokens), use_cache=False).logits[0]


@contextmanager
def _other_rounding(runner: ModelRunner) -> Iterator[None]:
    """Make the model round differently, as it would with other kernels or in another batch.

    Each value of each block's output is changed at random by about one rounding error. Running
    the model with another batch shape would be simpler, but some devices round the same way for
    every shape.
    """
    epsilon = torch.finfo(runner.model.dtype).eps
    generator = torch.Generator().manual_seed(0)

    def jitter(_block: nn.Module, _inputs: object, output: Any) -> object:
        states = block_output(output)
        factors = torch.empty(states.shape, device="cpu")
        factors.uniform_(1 - epsilon / 2, 1 + epsilon / 2, generator=generator)
        jittered = (states * factors.to(states.device)).to(states.dtype)
        # A block returns either its hidden states, or a tuple that starts with them.
        return jittered if isinstance(output, Tensor) else (jittered, *output[1:])

    with ExitStack() as hooks:
        for block in runner.architecture.blocks:
            hooks.enter_context(block.register_forward_hook(jitter))
        yield
