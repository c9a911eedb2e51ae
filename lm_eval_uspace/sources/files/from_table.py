"""Read a table of answers, the generic format in which `uspace import` takes any tool's output.

Each row is one answer. Only `id` and `response` are required:

    id              the id of the item that the row answers
    response        all that the model wrote, with any thinking
    logprobs        a list with the log-probability of each generated token
    length          the number of generated tokens, where there are no `logprobs` to count
    finish_reason   why the generation ended, such as `stop` or `length`
    seed            a number that distinguishes several answers to the same item
    model           the model's name
    question        what was asked

A row is rewritten as a chat completion, so that it goes through the same checks as a server's.
"""

import math
import re
from dataclasses import replace

from lm_eval_uspace.data.tables.reading import MissingColumnError
from lm_eval_uspace.data.tables.streaming import stream_rows
from lm_eval_uspace.data.tables.table import BLANK_SPELLINGS, ColumnSpec, Row, Value
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.logprobs import TOP
from lm_eval_uspace.sources.chat.parsing import read_choices
from lm_eval_uspace.sources.files.collector import AnswerCollector, SavedLine
from lm_eval_uspace.sources.files.ratings import RatingReader
from lm_eval_uspace.sources.files.saved import SUPPORTED_FORMATS_HINT, SavedAnswers
from lm_eval_uspace.store.settings import TEXT_IMPORT
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import printable

_OTHER_SPELLINGS = {
    **dict.fromkeys(("finish reason", "finish-reason", "finishreason"), "finish_reason"),
    **dict.fromkeys(("log probs", "log-probs", "log_probs"), "logprobs"),
}
"""Maps other spellings to our column names. Without this, such a column would be ignored."""
# Each tuple lists the accepted names of one required column.
_COLUMNS = ColumnSpec(required=[("id",), ("response",)], our_name_by_file_name=_OTHER_SPELLINGS)
# Matches everything but the numbers in a list that Python, NumPy, JSON or R wrote as text, such as
# "[np.float64(-0.1), -0.2]" or "c(-0.1, -0.2)". It also matches quotes, `;` and `|`.
_LIST_PUNCTUATION = re.compile(r"""(?:np\.float\d+\(|^c\(|[\s,;|()\[\]"'])+""")
# A whole number of up to 18 digits, which fits in 64 bits. pandas saves 7 as "7.0" in a column with
# blanks, and a spreadsheet may write "7,0" or "7.00". "7.000" could mean 7000, and is not matched.
_WHOLE_NUMBER = re.compile(r"(\d{1,18})(?:[.,]00?)?")
_UNNAMED_TOKEN = "token_id:unknown"
"""A placeholder for each token's text, which a table does not give.

vLLM can write `token_id:123` in place of a token's text. `read_choices`, which parses a server's
completion, therefore treats any token that starts with `token_id:` as having no text.
"""
_ROUNDING_TOLERANCE = 1e-3
"""A log-probability can lie this far above 0 through rounding."""


def read_imported_table(collector: AnswerCollector, ratings: RatingReader) -> list[SavedAnswers]:
    """Read the table `collector.file`, and return its answers, grouped by model and seed.

    `ratings` reads a row's rating, such as a thumbs-up, which becomes the answer's label.
    """
    path = collector.file
    has_token_counts = False
    try:
        for row in stream_rows(path, _COLUMNS):
            line = _saved_line(row, f"{path}, line {row.line}", ratings)
            # A row has exactly one choice, which is None if the answer is empty or broke off.
            (completion,) = line.choices
            if completion and completion.length:  # `length` is 0 if the row gives no token count.
                has_token_counts = True
            collector.add(line)
    except MissingColumnError as error:
        raise UspaceError(
            f"{path} is not in a supported format, and is not a table with the columns `id` and "
            f"`response`. {SUPPORTED_FORMATS_HINT}"
        ) from error
    if has_token_counts:
        return collector.groups
    # No row has a number of tokens. Marking the import as `TEXT_IMPORT` makes the run measure
    # length in characters.
    return [replace(group, kind=TEXT_IMPORT) for group in collector.groups]


def _saved_line(row: Row, where: str, ratings: RatingReader) -> SavedLine:
    """Validate and parse one row. `where` names its file and line, for error messages."""
    values = row.values
    # A JSON file has no header, so `stream_rows` can yield a row without `id`. A row that lacks
    # only `response` is read as an empty answer.
    if "id" not in values:
        raise MissingColumnError
    try:
        item_id = _text(values, "id").strip()
        if not item_id:
            raise ValueError("its `id` is blank")
        completion = _completion(values)
        seed = _whole_number(values, "seed")
        question = _text(values, "question")
        model = printable(_optional_text(values, "model"))
    except ValueError as error:
        raise UspaceError(f"{where}: {error}. Nothing was imported.") from error
    return SavedLine(
        where=where,
        choices=[replace(completion, model=model) if completion else None],
        item_id=item_id,
        question=question,
        model=model,
        seed=seed,
        label=ratings.label(values, where),
    )


def _completion(values: dict[str, Value]) -> Completion | None:
    """Return a row's completion, or None if the answer is empty or its request broke off."""
    logprobs = _logprobs(values.get("logprobs", ""))
    entries = [{"token": _UNNAMED_TOKEN, "logprob": logprob} for logprob in logprobs]
    choice: Json = {
        "message": {"content": _text(values, "response")},
        "logprobs": {"content": entries},
        "finish_reason": _optional_text(values, "finish_reason") or "stop",
    }
    n_tokens = _whole_number(values, "length") or len(logprobs)
    (outcome,) = read_choices({"choices": [choice], "usage": {"completion_tokens": n_tokens}})
    # For an empty or broken answer, `read_choices` returns an exception instead of raising it.
    if not isinstance(outcome, Completion):
        return None
    # `read_choices` rejects a token count that is far too small for the text, by setting it to 0.
    if n_tokens and not outcome.length:
        raise ValueError(
            f"its `response` is too long for {n_tokens:,} tokens. `logprobs` and `length` must "
            "cover all that the model wrote, with the thinking"
        )
    if not logprobs:
        return outcome.without_logprobs("the table has no `logprobs` for the answer")
    if n_tokens != len(logprobs):
        return outcome.without_logprobs("the answer's `length` is not the number of its `logprobs`")
    return _with_table_reasons(outcome)


def _with_table_reasons(completion: Completion) -> Completion:
    """Reword the reasons why signals are missing, so that they refer to a table and not a server.

    `completion.lacks` maps each missing signal to its reason.
    """
    lacks = dict(completion.lacks)
    lacks["top_logprob"] = f"a table does not hold the {TOP} most likely tokens at each step"
    if completion.logprob is None:
        # `read_choices` has discarded the log-probabilities as placeholders, such as all zeros.
        # Leave that reason unchanged, since `Completion.has_bare_zeros` checks its exact text.
        return replace(completion, lacks=lacks)
    why_incomplete = "the answer's `logprobs` have a blank or -9999 among them"
    if "logprob" in lacks:  # Some token's value is unknown.
        lacks["logprob"] = why_incomplete
    if "first_logprob" in lacks:  # The first token's value is unknown.
        lacks["first_logprob"] = why_incomplete
    return replace(completion, lacks=lacks)


def _logprobs(value: Value) -> list[float]:
    """Parse a list of log-probabilities, or a text like "[-0.1, -0.2]". A blank entry gives NaN."""
    if isinstance(value, str):
        # `BLANK_SPELLINGS` are the words for a missing value, such as "", "na" and "null".
        if value.strip().lower() in BLANK_SPELLINGS:
            return []
        value = [word for word in _LIST_PUNCTUATION.split(value) if word]
    advice = "Give a list such as [-0.1, -0.25], with the log-probability of each generated token"
    if not isinstance(value, list):
        raise ValueError(f"its `logprobs` are not a list. {advice}")

    logprobs = []
    for entry in value:
        text = str(entry).replace("\N{MINUS SIGN}", "-")
        try:
            logprob = math.nan if text.lower() in BLANK_SPELLINGS else float(text)
        except ValueError:  # The format ".60" shows only the first 60 characters.
            raise ValueError(f"{entry!r:.60} in `logprobs` is not a number. {advice}") from None
        if logprob > _ROUNDING_TOLERANCE:
            raise ValueError(f"{entry} in `logprobs` is above 0. {advice}")
        logprobs.append(logprob)
    return logprobs


def _text(values: dict[str, Value], column: str) -> str:
    """Return a row's text in a column, or "" if it lacks the column."""
    value = values.get(column, "")
    # `stream_rows` gives even numbers as text. Only a list or a dict is not a `str`.
    if not isinstance(value, str):
        raise ValueError(f"its `{column}` is not a text. Give each answer a row of its own")
    return value


def _optional_text(values: dict[str, Value], column: str) -> str:
    """Return a row's text in a column, or "" if that is a word for a missing value, such as NA."""
    text = _text(values, column).strip()
    return "" if text.lower() in BLANK_SPELLINGS else text


def _whole_number(values: dict[str, Value], column: str) -> int | None:
    """Return a row's whole number in a column, or None if it has none."""
    text = _optional_text(values, column)
    if not text:
        return None
    number = _WHOLE_NUMBER.fullmatch(text)
    if not number:
        raise ValueError(f"{text!r:.60} in `{column}` is not a whole number such as 0 or 1234")
    return int(number[1])
