"""The engine, which runs a loaded model to generate tokens and to compute their signals.

It works on token ids and tensors, and has two entry points. Both take a `ModelRunner` (runner.py),
which wraps the model, and a list of `Job`s (job.py), one for each answer.

- `Decoder` (decode.py) generates tokens. A `Scheduler` (scheduler.py) decides which jobs run, and a
  batch (batch.py) holds their key-value cache. The cache is either padded to the longest row
  (cache.py), or split into *pages* of a few tokens each, which need no padding (pages.py).
- `replay` (replay.py) computes the signals of tokens that were generated earlier. It feeds them to
  the model in teacher-forced passes (forced.py), which the baselines and studies use too.

The other modules support these two entry points:

- signals.py chooses each token from the logits, and computes its signals.
- steering.py shifts the hidden state along a direction of the basis, if the run uses steering.
- attention.py speeds up attention while decoding, and packing.py speeds up linear layers on a CPU.
- self_test.py checks each optimisation, such as batching or pages, before the engine uses it on a
  model. The optimisation must give the same numbers as a plain forward pass.
"""
