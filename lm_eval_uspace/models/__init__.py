"""What a model is, as far as that can be told without its weights."""

from lm_eval_uspace.internals import OF_TASKS, require

require(OF_TASKS)
