# The paper's setting, for one of its three models and seeds. docs/guides/cluster.md runs all.
# Revision, sampling, budget, block and lens come from the model's profile.
model: uspace-vllm
model_args:
  pretrained: Qwen/Qwen3.5-27B
tasks:
  - uspace
seed: 41
metadata:
  grading: paper
