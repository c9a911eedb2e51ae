# Bundled, model-written short questions, for a first run without a data set.
task: uspace_demo
class: !function lm_eval_uspace.harness.task.UspaceTask
include: _common_yaml
dataset_kwargs:
  benchmark: demo
