# The authors' small setting. Revision, sampling, budget, block and lens come from the profile.
model: uspace-hf
model_args:
  pretrained: Qwen/Qwen3.5-4B
tasks:
  - uspace
seed: 41
