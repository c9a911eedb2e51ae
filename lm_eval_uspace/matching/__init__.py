"""Extracting a letter, a phrase or a formula from an answer, and comparing it with a gold.

The grading rules in `grading/` are built from these modules:

- Multiple choice: `letters`, which uses `letter_cues`.
- Short answers: `phrases`, which uses `phrase_search`, `words`, `names` and `number_words`.
- Maths: `math_process` runs `math_rules` in `math_worker`. Those rules find the expression with
  `latex` and `unboxed`, and prepare it with `spelling`, `domains` and `math_readings`.
- The judge: `overlap` and `yes_no`.
"""
