"""The engine, which runs a loaded model to generate tokens and to compute their signals.

It works on token ids and tensors, and has two entry points. Both take a `ModelRunner` (runner.py),
which wraps the model, and a list of `Job`s (job.py), one for each answer.

- `Decoder` (decode.py) generates. A `Scheduler` (scheduler.py) decides which jobs run, and a batch
  (batch.py) holds their key-value cache. That cache is either padded to the longest row (cache.py),
  or kept in *pages* of a few tokens each, which need no padding (pages.py).
- `replay` (replay.py) computes the signals of tokens that exist already, by teacher-forced passes
  (forced.py). The baselines and studies use those passes too.

The other modules support these two entry points:

- signals.py chooses each token from the logits, and computes its signals.
- steering.py shifts the hidden state along a direction of the basis, if the run uses steering.
- attention.py speeds up attention while decoding, and packing.py speeds up linear layers on a CPU.
- self_test.py checks that optimisations such as batching and pages give the same numbers as a plain
  forward pass, before the engine uses them on a model.
"""
