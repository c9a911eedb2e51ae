"""The engine, which runs a loaded model to generate tokens and to compute their signals.

It works on token ids and tensors, and has two entry points. Both take a `ModelRunner` (runner.py),
which wraps the model, and a list of `Job`s (job.py), one for each answer.

- `Decoder` (decode.py) generates. A `Scheduler` (scheduler.py) decides which jobs run, and a batch
  (batch.py) holds their key-value cache. That cache is either padded to the longest row (cache.py),
  or kept in *pages* of a few tokens each, which need no padding (pages.py).
- `replay` (replay.py) computes the signals of tokens that exist already, by teacher-forced passes
  (forced.py). The baselines and studies use those passes too.

signals.py turns logits into tokens and signals, and steering.py changes the hidden state on
request. attention.py and packing.py make a forward pass faster. self_test.py checks each fast path
against a plain forward pass before it is used.
"""
