"""What a model is, as far as that can be told without its weights."""

from lm_eval_uspace.model.internals import OF_TASKS, require

require(OF_TASKS)
