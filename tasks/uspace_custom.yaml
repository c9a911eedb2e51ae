# Your own questions: --metadata '{"file": "questions.csv"}'
task: uspace_custom
class: !function lm_eval_uspace.harness.task.UspaceTask
include: _common_yaml
dataset_kwargs:
  benchmark: custom
