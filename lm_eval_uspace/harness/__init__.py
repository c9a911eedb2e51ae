"""Our integration with lm-eval: the models, tasks and hooks that lm-eval calls.

`startup.py` registers them with lm-eval. `task.py` has the class of our tasks, and `model.py` and
`local_model.py` have the models. The `builtin_*.py` modules store the traces and verdicts of
lm-eval's built-in tasks.

Importing this package checks that the installed lm-eval still has the internal names that our
tasks rely on, so that an incompatible version gives a clear error.
"""

from lm_eval_uspace.model.internals import LM_EVAL_NAMES_FOR_TASKS, require_lm_eval_names

require_lm_eval_names(LM_EVAL_NAMES_FOR_TASKS)
