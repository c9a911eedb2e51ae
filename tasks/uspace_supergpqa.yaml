# The paper's 1,000 hard items of SuperGPQA (M-A-P 2025).
task: uspace_supergpqa
class: !function lm_eval_uspace.harness.task.UspaceTask
include: _common_yaml
dataset_kwargs:
  benchmark: supergpqa
