"""Time the ways to a trace with all its signals, side by side and alternating.

    python benchmarks/speed.py equal     # the same prompts, batch and token counts
    python benchmarks/speed.py triviaqa  # real items, each to its own end
    python benchmarks/speed.py vllm      # the same, against vLLM and our replay
    python benchmarks/speed.py replay --items 400  # batched, against a plain pass for each trace

It runs on a GPU if there is one. --random_weights needs only the model's config and tokenizer.
Loading is never timed, except that vLLM's start and exit are.
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from any_basis import any_basis
from lm_eval.api.instance import Instance
from lm_eval.utils import simple_parse_args_string
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.source import Source, open_source
from lm_eval_uspace.store.trace import Trace

Contender = Callable[[], int]
"""Does the whole job once, and returns how many tokens it generated."""


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        name = _random_copy(args.model, folder / "model") if args.random_weights else args.model
        self.model_args = {"pretrained": name, "dtype": args.dtype, "lens": any_basis(name, folder)}
        self.source = open_source("hf", **self.model_args, batch_size=args.batch)
        self.recorder = self.source.recorder
        self.equal = args.what == "equal"
        self.budget = args.tokens or (64 if self.equal else 128)
        asked = {"max_gen_toks": self.budget, "temperature": 0}
        self.setup = self.source.setup(asked)
        self.stock = self.recorder.loaded
        self.stock.tokenizer.padding_side = "left"
        if self.equal:
            self.setup = self.setup.with_generation(stop_tokens=[])
        self.prompt_encoder = self.recorder.prompt_encoder(self.setup)
        items, self.item_set = load_items(args.benchmark)
        self.items = items[: args.items or (args.batch if self.equal else None)]
        self.traces: list[Trace] = []
        self.prompts = [self.prompt_encoder.encode(item) for item in self.items]

    def uspace_hf(self) -> int:
        """Every signal, and each trace written to disk."""
        return self._record(self.source)

    def uspace_vllm(self) -> int:
        own = simple_parse_args_string(self.args.vllm_args)
        return self._record(
            open_source("vllm", **self.model_args, batch_size=self.args.batch, **own)
        )

    def stock_hf(self) -> int:
        """lm-eval's `hf` model, with no signal and no stop."""
        options = {"max_gen_toks": self.budget, "min_new_tokens": self.budget, "until": []}
        texts = [self.prompt_encoder.chat.render(item.prompt) for item in self.items]
        requests = [Instance("generate_until", {}, (text, options), 0) for text in texts]
        self.stock.generate_until(requests, disable_tqdm=True)
        return self.budget * len(requests)

    @torch.inference_mode()
    def generate_and_replay(self) -> int:
        """transformers' `generate` on prompts sorted by length, then one pass for each trace."""
        model, stops = self.stock.model, self.setup.generation.stop_tokens
        prompts, total = sorted(self.prompts, key=len, reverse=True), 0
        for start in range(0, len(prompts), self.args.batch):
            some = prompts[start : start + self.args.batch]
            batch = self.stock.tokenizer.pad({"input_ids": some}, return_tensors="pt")
            options = {"max_new_tokens": self.budget, "do_sample": False, "eos_token_id": stops}
            made = model.generate(**batch.to(model.device), **options)
            for prompt, row in zip(some, made[:, len(some[0]) :].tolist(), strict=True):
                end = next((i + 1 for i, token in enumerate(row) if token in stops), len(row))
                _plain_replay(model, prompt, row[:end])
                total += end
        return total

    def batched_replay(self) -> int:
        jobs = [
            Job(t.prompt_ids.tolist(), self.prompt_encoder.rules, self.budget) for t in self.traces
        ]
        for job, trace in zip(jobs, self.traces, strict=True):
            job.push_all(trace.token_ids.tolist())
        return sum(len(job.logprob) for job in self.recorder.replay(jobs))

    @torch.inference_mode()
    def plain_replay(self) -> int:
        model = self.stock.model
        pairs = [(trace.prompt_ids.tolist(), trace.token_ids.tolist()) for trace in self.traces]
        return sum(_plain_replay(model, *pair).shape[1] for pair in pairs)

    def _record(self, source: Source) -> int:
        run = open_run(Path(tempfile.mkdtemp(dir=self.folder)), source, source.settings(self.setup))
        cell = run.cell("benchmark", 0, self.item_set, "careful")
        fill(source, self.setup, run, {cell: self.items})
        self.traces = list(cell.traces())
        return sum(len(trace.token_ids) for trace in self.traces)


def _plain_replay(model: torch.nn.Module, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor([prompt + tokens], device=model.device)
    output = model(ids, output_hidden_states=True, use_cache=False, logits_to_keep=len(tokens) + 1)
    logprobs = output.logits[0, :-1].float().log_softmax(-1)
    chosen = logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0]
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    return torch.stack([chosen, entropy, logprobs.mean(-1), logprobs.topk(20)[0].mean(-1)]).cpu()


def _random_copy(name: str, folder: Path) -> str:
    config = AutoConfig.from_pretrained(name)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def race(contenders: dict[str, Contender], rounds: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    tokens = {}
    for _ in range(rounds):
        for name, contender in contenders.items():
            start = time.perf_counter()
            tokens[name] = contender()
            seconds[name].append(time.perf_counter() - start)
    ours = statistics.median(seconds["uspace-hf"])
    print("| contender | tokens | seconds, median (all rounds) | uspace-hf's share of that |")
    print("|---|---|---|---|")
    for name, times in seconds.items():
        median, each = statistics.median(times), ", ".join(f"{t:.1f}" for t in times)
        print(f"| {name} | {tokens[name]:,} | {median:.1f} ({each}) | {ours / median:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=("equal", "triviaqa", "vllm", "replay"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random_weights", action="store_true")
    parser.add_argument("--benchmark", default="triviaqa", help="where the prompts come from")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--items", type=int)
    parser.add_argument("--tokens", type=int, help="default: 64 if equal, else a budget of 128")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm_args", default="", help="vLLM's own --model_args")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        name, rival = {
            "equal": ("stock hf, no signals", bench.stock_hf),
            "triviaqa": ("generate, then replay", bench.generate_and_replay),
            "vllm": ("uspace-vllm", bench.uspace_vllm),
            "replay": ("a plain pass for each trace", bench.plain_replay),
        }[args.what]
        print(f"{args.model}, {args.dtype}, batch {args.batch}, {len(bench.items)} items, "
              f"{bench.stock.device}, {torch.get_num_threads()} threads")  # fmt: skip
        if args.what == "replay":
            bench.uspace_hf()
        ours = bench.batched_replay if args.what == "replay" else bench.uspace_hf
        race({"uspace-hf": ours, name: rival}, args.rounds)


if __name__ == "__main__":
    main()
