# The public replication of the U-Space paper on Qwen3.5-4B.
# docs/guides/replication.md has its results.
# Revision, sampling, budget, block and lens come from the model's profile.
model: uspace-hf
model_args:
  pretrained: Qwen/Qwen3.5-4B
tasks:
  - uspace
seed: 42
metadata:
  grading: paper
