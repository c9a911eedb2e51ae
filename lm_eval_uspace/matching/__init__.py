"""Extracting a letter, a phrase or a formula from an answer, and comparing it with a gold.

The grading rules in `grading/` are built from these modules:

- Multiple choice: `letters`, which uses `letter_cues` and `cjk_letters`.
- Finding a gold in a short answer: `phrases`, which uses `phrase_search` and `words`. Other
  spellings come from `names`, `number_words`, `dates`, `korean` and `cjk_numbers`.
- Telling what the answer means by it: `stance` (denials and hedges), `alternatives` ("A or B?"),
  `polar` (yes or no) and `passages`.
- Maths: `math_process` runs `math_rules` in `math_worker`. Those rules find the expression with
  `latex` and `unboxed`, and prepare it with `spelling`, `domains` and `math_readings`.
- The judge: `overlap` and `yes_no`.
"""
