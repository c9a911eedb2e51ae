# The paper's four tasks. As there, each counts the same, however many of its items were scored.
group: uspace
task:
  - uspace_mmlu_pro
  - uspace_omni_math
  - uspace_supergpqa
  - uspace_triviaqa
aggregate_metric_list:
  - {metric: auroc, weight_by_size: false}
  - {metric: auroc_lc, weight_by_size: false}
  - {metric: auroc_bal, weight_by_size: false}
  - {metric: acc, weight_by_size: false}
  - {metric: acc_paper, weight_by_size: false}
  - {metric: acc_all, weight_by_size: false}
  - {metric: scored, weight_by_size: false}
metadata:
  version: 1.0
