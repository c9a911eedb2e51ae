# The paper's 1,000 items of Omni-MATH (Gao et al. 2024).
task: uspace_omni_math
class: !function lm_eval_uspace.harness.task.UspaceTask
include: _common_yaml
dataset_kwargs:
  benchmark: omni_math
