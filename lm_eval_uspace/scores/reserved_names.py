"""The names that a user's score cannot take, because tables and logs use them for other things.

Most are defined in parts of the package that `scores/` may not import, so they are repeated here.
A test checks that these copies agree with the originals. In the sets below, `*(...)` only keeps
related names on one line.
"""

from lm_eval_uspace.store.trace import DOUBT_KINDS, MISSING, STATUSES

LM_EVAL_NAMES = {
    # The rows that our tasks add to lm-eval's table, and the statuses that an answer can have.
    *("answers", "status", "acc", "acc_paper", "acc_all", "forced", "grader_failed"),
    *(MISSING, "ungraded", *STATUSES),
    # The keys of a sample that lm-eval logs under --log_samples.
    *("doc", "doc_id", "doc_hash", "target", "target_hash", "prompt_hash", "arguments"),
    *("resps", "filtered_resps", "filter", "metrics"),
}
"""The names that mean something other than a score in lm-eval's table or its logged samples."""
RESERVED_NAMES = {
    # The answer table's columns that are not scores. `DOUBT_KINDS` are the four kinds of doubt.
    *("model", "task", "seed", "id", "matched_id", "status", "why_ungraded", "correct", "error"),
    *("question", "question_key", "answer", "gold", "prediction", "trace"),
    *("forced", "task_correct", "length_unit", *(f"share_{kind}" for kind in DOUBT_KINDS)),
    # The scores that a report adds.
    *("combined", "combined_transfer", "probe", "probe_transfer", "disagreement"),
    *LM_EVAL_NAMES,
}
"""The names that a user's score cannot have, besides those of our scores."""
