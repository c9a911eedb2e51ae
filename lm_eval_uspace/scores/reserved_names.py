"""The names that a user's score cannot take, because tables and logs use them for other things.

Most are defined in parts of the package that `scores/` may not import. A test keeps them in step.
"""

from lm_eval_uspace.store.trace import CATEGORIES, MISSING, STATUSES

LM_EVAL_NAMES = {
    *("answers", "status", "acc", "acc_paper", "acc_all", "forced", "grader_failed"),
    *(MISSING, *STATUSES),
    *("doc", "doc_id", "doc_hash", "target", "target_hash", "prompt_hash", "arguments"),
    *("resps", "filtered_resps", "filter", "metrics"),
}
"""The names that mean something other than a score in lm-eval's table or its logged samples."""
RESERVED_NAMES = {
    # The other columns of a table of answers.
    *("model", "task", "seed", "id", "matched_id", "status", "why_ungraded", "correct", "error"),
    *("question", "question_key", "answer", "gold", "prediction", "trace"),
    *("forced", "task_correct", "length_unit", *(f"share_{kind}" for kind in CATEGORIES)),
    # The scores that a report adds.
    *("combined", "combined_transfer", "probe", "probe_transfer", "disagreement"),
    *LM_EVAL_NAMES,
}
"""The names that a user's score cannot have, besides those of our scores."""
