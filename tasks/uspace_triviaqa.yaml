# The paper's 1,000 items of TriviaQA (Joshi et al. 2017).
task: uspace_triviaqa
class: !function lm_eval_uspace.harness.task.UspaceTask
include: _common_yaml
dataset_kwargs:
  benchmark: triviaqa
