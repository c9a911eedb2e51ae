"""What lm-eval calls: registration, the models, the task, filters and aggregations."""

from lm_eval_uspace.model.internals import OF_TASKS, require

require(OF_TASKS)
