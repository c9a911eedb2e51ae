"""Extracting a letter, a phrase or a formula from an answer, and comparing it with a gold.

The grading rules in `grading/` are built from these modules:

- Multiple choice: `letters`, which uses `letter_cues` and `cjk_letters`.
- Finding a gold in a short answer: `phrases`, which uses `phrase_search` and `words`. Other
  spellings come from `names`, `number_words`, `dates`, `korean` and `cjk_numbers`.
- Telling whether the answer stands by the gold: `stance` (denials and hedges), `alternatives`
  (questions that offer a choice), `polar` (yes or no) and `passages`.
- Maths: `math_process` runs `math_rules` in `math_worker`. Those rules find the expression with
  `latex` and `unboxed`, and prepare it with `spelling`, `domains` and `math_readings`.
- The judge: `overlap` chooses the golds to show it, and `yes_no` reads its response.
"""
