# The paper's 1,000 items of MMLU-Pro (Wang et al. 2024).
task: uspace_mmlu_pro
class: !function lm_eval_uspace.harness.task.UspaceTask
include: _common_yaml
dataset_kwargs:
  benchmark: mmlu_pro
