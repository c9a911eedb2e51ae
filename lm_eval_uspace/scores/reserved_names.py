"""The names that a user's score cannot take, because tables and logs use them for other things.

Most of the names come from `analysis/` and `harness/`. Those packages depend on `scores/`, so the
names are repeated here instead of being imported. A test checks that the copies match.

The sets below unpack tuples, as in `*("a", "b")`. This only stops the code formatter from putting
each name on a separate line.
"""

from lm_eval_uspace.store.trace import DOUBT_KINDS, MISSING, STATUSES

LM_EVAL_NAMES = {
    # The rows that our tasks add to lm-eval's table.
    *("answers", "status", "acc", "acc_paper", "acc_all", "forced", "grader_failed"),
    # The statuses that an answer can have. `STATUSES` omits the first two.
    *(MISSING, "ungraded", *STATUSES),
    # The keys of a sample that lm-eval logs under --log_samples.
    *("doc", "doc_id", "doc_hash", "target", "target_hash", "prompt_hash", "arguments"),
    *("resps", "filtered_resps", "filter", "metrics"),
}
"""The names that mean something other than a score in lm-eval's table or its logged samples."""
RESERVED_NAMES = {
    # The answer table's columns that are not scores.
    *("model", "task", "seed", "id", "matched_id", "status", "why_ungraded", "correct", "error"),
    *("question", "question_key", "answer", "gold", "prediction", "trace"),
    *("forced", "task_correct", "length_unit"),
    # The answer table's column for each of the four categories of doubt, such as "share_ambiguity".
    *(f"share_{kind}" for kind in DOUBT_KINDS),
    # The scores that a report adds.
    *("combined", "combined_transfer", "probe", "probe_transfer", "disagreement"),
    *LM_EVAL_NAMES,
}
"""All reserved names. The names of built-in scores are checked separately, in `registry.py`."""
