"""Time `uspace-hf` against another way to do the same work.

    python benchmarks/speed.py equal     # lm-eval's `hf`: the same prompts, batch and token counts
    python benchmarks/speed.py triviaqa  # transformers' `generate`, then a pass over each answer
    python benchmarks/speed.py vllm      # `uspace-vllm`
    python benchmarks/speed.py replay    # a pass over each answer, against only our replay

The two contenders take turns for several rounds, so that a drift in the machine's speed affects
both. A GPU is used if there is one. Loading is never timed, except for vLLM's start and exit.
Our engine's self-tests run once, and count in its first round.
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from lm_eval.api.instance import Instance
from lm_eval.utils import simple_parse_args_string
from markdown_table import print_header, print_row
from recording import record, save_arbitrary_basis
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.sources.local import LocalSource
from lm_eval_uspace.sources.source import DEFAULT_MODEL, Source, open_source
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json

Contender = Callable[[], int]
"""A function that does all the work once, and returns the number of tokens in the answers."""
OUR_NAME = "uspace-hf"
EQUAL_TOKENS = 64
"""The default length of every answer under `equal`."""
BUDGET = 128
"""The default for the most tokens of an answer that may end by itself."""
TOP_CANDIDATES = 20


class Workload:
    """A loaded model and its prompts. Each public method is a `Contender` that works on them."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        model = args.model
        if args.random_weights:
            model = save_random_copy(args.model, folder / "model")
        self.batch_size = args.batch
        self.vllm_args = simple_parse_args_string(args.vllm_args)
        self.model_args = {
            "pretrained": model,
            "dtype": args.dtype,
            "lens": save_arbitrary_basis(model, folder),
            "batch_size": args.batch,
        }
        self.source = LocalSource(**self.model_args)
        # The recorder loads the weights through lm-eval's `hf` model, which the rivals use too.
        self.hf = self.source.recorder.loaded
        self.hf.tokenizer.padding_side = "left"

        is_equal = args.rival == "equal"
        self.budget = args.tokens or (EQUAL_TOKENS if is_equal else BUDGET)
        self.setup = self.source.setup({"max_gen_toks": self.budget, "temperature": 0})
        item_count = args.items
        if is_equal:  # One batch of answers, each of which runs to the end of its budget.
            self.setup = self.setup.with_generation(stop_tokens=[])
            item_count = args.items or args.batch
        all_items, self.item_set = load_items(args.benchmark)
        self.items = all_items[:item_count]
        self.encoder = self.source.recorder.prompt_encoder(self.setup)
        self.prompts = [self.encoder.encode(item) for item in self.items]
        self.traces: list[Trace] = []  # The latest recording, which the replays read.

    def uspace_hf(self) -> int:
        """Generate with every signal, and write each trace to disk."""
        return self._record(self.source)

    def uspace_vllm(self) -> int:
        """Generate with vLLM, replay for every signal, and write each trace to disk."""
        return self._record(open_source("vllm", **self.model_args, **self.vllm_args))

    def lm_eval_hf(self) -> int:
        """Generate the whole budget with lm-eval's `hf` model, which records no signal."""
        options: Json = {"max_gen_toks": self.budget, "min_new_tokens": self.budget, "until": []}
        requests = []
        for item in self.items:
            text = self.encoder.chat.render(item.prompt)
            requests.append(Instance("generate_until", doc={}, arguments=(text, options), idx=0))
        self.hf.generate_until(requests, disable_tqdm=True)
        return self.budget * len(requests)

    @torch.inference_mode()
    def generate_then_plain_pass(self) -> int:
        """Call transformers' `generate` on prompts sorted by length, then read each answer."""
        model = self.hf.model
        stop_tokens = self.setup.generation.stop_tokens
        sorted_prompts = sorted(self.prompts, key=len, reverse=True)
        token_count = 0
        for first in range(0, len(sorted_prompts), self.batch_size):
            prompts = sorted_prompts[first : first + self.batch_size]
            inputs = self.hf.tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
            sequences = model.generate(
                **inputs.to(model.device),
                max_new_tokens=self.budget,
                do_sample=False,
                eos_token_id=stop_tokens,
            )
            padded_answers = sequences[:, inputs["input_ids"].shape[1] :].tolist()
            for prompt, padded_answer in zip(prompts, padded_answers, strict=True):
                answer = cut_after_stop(padded_answer, stop_tokens)
                plain_pass(model, prompt, answer)
                token_count += len(answer)
        return token_count

    def batched_replay(self) -> int:
        """Compute the signals of the recorded answers again, by our replay."""
        jobs = []
        for trace in self.traces:
            job = Job(trace.prompt_ids.tolist(), self.encoder.rules, self.budget)
            job.push_all(trace.token_ids.tolist())
            jobs.append(job)
        return sum(len(job.logprob) for job in self.source.recorder.replay(jobs))

    @torch.inference_mode()
    def plain_replay(self) -> int:
        """Compute the signals of the recorded answers again, by one forward pass for each."""
        for trace in self.traces:
            plain_pass(self.hf.model, trace.prompt_ids.tolist(), trace.token_ids.tolist())
        return sum(len(trace.token_ids) for trace in self.traces)

    def _record(self, source: Source) -> int:
        self.traces = record(source, self.setup, self.items, self.item_set)
        return sum(len(trace.token_ids) for trace in self.traces)


def cut_after_stop(tokens: list[int], stop_tokens: list[int]) -> list[int]:
    """Drop the padding that `generate` puts after an answer's first stop token."""
    for position, token in enumerate(tokens):
        if token in stop_tokens:
            return tokens[: position + 1]
    return tokens


def plain_pass(model: PreTrainedModel, prompt: list[int], answer: list[int]) -> torch.Tensor:
    """Compute an answer's four signals per token, as [4, tokens], by one ordinary forward pass."""
    ids = torch.tensor([prompt + answer], device=model.device)
    # The hidden states are asked for because the lens would need them.
    output = model(ids, output_hidden_states=True, use_cache=False, logits_to_keep=len(answer) + 1)
    # The logits at each position predict the next token, so the last position's are not needed.
    logprobs = output.logits[0, :-1].float().log_softmax(-1)
    chosen = logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0]
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    top_mean = logprobs.topk(TOP_CANDIDATES).values.mean(-1)
    return torch.stack([chosen, entropy, logprobs.mean(-1), top_mean]).cpu()


def save_random_copy(model: str, folder: Path) -> str:
    """Save a model of the same shape with random weights, and return its path."""
    config = AutoConfig.from_pretrained(model)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def race(contenders: dict[str, Contender], rounds: int) -> None:
    """Time the contenders in turns, and print a row for each."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    token_counts = {}
    for _ in range(rounds):
        for name, contender in contenders.items():
            start = time.perf_counter()
            token_counts[name] = contender()
            seconds[name].append(time.perf_counter() - start)

    our_median = statistics.median(seconds[OUR_NAME])
    print_header("contender", "tokens", "seconds: median (all rounds)", "our share of that time")
    for name, times in seconds.items():
        median = statistics.median(times)
        all_rounds = ", ".join(f"{round_seconds:.1f}" for round_seconds in times)
        our_share = f"{our_median / median:.2f}"
        print_row(name, f"{token_counts[name]:,}", f"{median:.1f} ({all_rounds})", our_share)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rival", choices=("equal", "triviaqa", "vllm", "replay"))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--random_weights", action="store_true", help="download only the config and the tokenizer"
    )
    parser.add_argument("--benchmark", default="triviaqa", help="where the prompts come from")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--items", type=int, help="default: one batch under equal, else all")
    parser.add_argument(
        "--tokens", type=int, help=f"default: {EQUAL_TOKENS} under equal, else at most {BUDGET}"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm_args", default="", help="vLLM's own --model_args")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(args, Path(folder))
        print(
            f"{args.model}, {args.dtype}, batch {args.batch}, {len(workload.items)} items, "
            f"{workload.hf.device}, {torch.get_num_threads()} threads"
        )
        contenders: dict[str, Contender] = {OUR_NAME: workload.uspace_hf}
        if args.rival == "equal":
            contenders["lm-eval's hf, with no signals"] = workload.lm_eval_hf
        elif args.rival == "triviaqa":
            contenders["generate, then a plain pass"] = workload.generate_then_plain_pass
        elif args.rival == "vllm":
            contenders["uspace-vllm"] = workload.uspace_vllm
        else:
            workload.uspace_hf()  # This records the answers to replay, and is not timed.
            contenders[OUR_NAME] = workload.batched_replay
            contenders["a plain pass for each answer"] = workload.plain_replay
        race(contenders, args.rounds)


if __name__ == "__main__":
    main()
