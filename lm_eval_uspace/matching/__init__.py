"""Extracting a letter, a phrase or a formula from an answer, and comparing it with a gold.

The grading rules in `grading/` are built from these modules:

- Multiple choice: `letters` finds the chosen option. It uses `letter_cues` (phrases such as "the
  answer is") and `cjk_letters` (such phrases in Chinese, Japanese and Korean).
- Finding a gold in a short answer: `phrases`, which uses `phrase_search` and `words`. Other
  spellings come from `names`, `number_words`, `dates`, `korean` and `cjk_numbers`.
- Deciding whether an answer asserts the gold or only mentions it: `stance` (denials and hedges),
  `alternatives` (questions that offer a choice), `polar` (yes-or-no questions) and `passages`
  (text that was copied from the prompt).
- Maths: `math_process` starts a separate process, `math_worker`, which runs `math_rules`. The rules
  find the final expression with `latex`, or with `unboxed` if the answer has no LaTeX box.
  `spelling` rewrites the expression for the parser, `domains` splits off conditions such as
  "where c > 0", and `math_readings` checks for details that the parser would miss.
- The judge: `overlap` chooses which golds the judge is shown, and `yes_no` reads its response.
"""
