"""Read a table of generations, the generic format in which `uspace import` takes any tool's output.

Each row is one generation. The table must have the columns `id` and `response`, and may have the
others:

    id              the id of the item that the row answers
    response        all that the model wrote: any thinking, and the answer
    logprobs        a list with the log-probability of each generated token
    length          the number of generated tokens, by default the number of `logprobs`
    finish_reason   why the generation ended, in OpenAI's terms, by default "stop"
    seed            a number that distinguishes several answers to the same item
    model           the model's name
    question        what was asked

`--rating` can name one more column, whose ratings become the answers' labels.

Each row is rewritten as a chat server's JSON, so that the same code checks tables and servers.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lm_eval_uspace.data.tables.reading import MissingColumnError
from lm_eval_uspace.data.tables.streaming import stream_rows
from lm_eval_uspace.data.tables.table import BLANK_SPELLINGS, ColumnSpec, Row, Value
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.logprobs import TOP as N_TOP_TOKENS
from lm_eval_uspace.sources.chat.parsing import read_choices
from lm_eval_uspace.sources.files.collector import AnswerCollector, SavedLine
from lm_eval_uspace.sources.files.ratings import RatingReader
from lm_eval_uspace.sources.files.saved import SUPPORTED_FORMATS_HINT, SavedAnswers
from lm_eval_uspace.store.settings import TEXT_IMPORT
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import printable

_COLUMN_BY_ALTERNATIVE_NAME = {
    "finish reason": "finish_reason",
    "finish-reason": "finish_reason",
    "finishreason": "finish_reason",
    "log probs": "logprobs",
    "log-probs": "logprobs",
    "log_probs": "logprobs",
}
_REQUIRED_COLUMNS = [("id",), ("response",)]  # Each tuple has the accepted names of one column.
_COLUMNS = ColumnSpec(_REQUIRED_COLUMNS, _COLUMN_BY_ALTERNATIVE_NAME)

# What stands between and around the elements of a list that was saved as text.
_LIST_SYNTAX = re.compile(
    r"""
    (?: np\.float\d+\(      # NumPy's prefix: [np.float64(-0.1), np.float64(-0.2)]
      | ^c\(                # R's prefix: c(-0.1, -0.2)
      | [\s,;|()\[\]"']     # A separator, a bracket or a quote.
    )+
    """,
    re.VERBOSE,
)
_WHOLE_NUMBER = re.compile(
    r"(?P<digits>\d{1,18})"  # 18 digits always fit in 64 bits.
    # pandas and spreadsheets may save 7 as "7.0", "7,0" or "7.00". But "7.000" could mean 7000.
    r"(?:[.,]00?)?"
)
_UNKNOWN_TOKEN_TEXT = "token_id:unknown"
"""A table has no texts of tokens. The prefix `token_id:` tells `read_choices` not to expect any."""
_ROUNDING_TOLERANCE = 1e-3
"""A log-probability can lie this far above 0 through rounding."""


def read_imported_table(collector: AnswerCollector, ratings: RatingReader) -> list[SavedAnswers]:
    """Read a table, and return a `SavedAnswers` for each model and seed in it.

    Args:
        collector: Holds the table's path, and matches each row to its item.
        ratings: Turns a row's rating, such as a thumbs-up, into a label.
    """
    path = collector.file
    any_row_has_token_count = False
    for row in _read_rows(path):
        parsed_row = _parse_row(row.values, f"{path}, line {row.line}", ratings)
        (completion,) = parsed_row.choices
        if completion and _has_token_count(completion):
            any_row_has_token_count = True
        collector.add(parsed_row)
    if any_row_has_token_count:
        return collector.groups
    # A group's `kind` is its import format. Under `TEXT_IMPORT`, length is measured in characters.
    return [replace(answers, kind=TEXT_IMPORT) for answers in collector.groups]


def _read_rows(path: Path) -> Iterator[Row]:
    """Yield a table's rows, or raise an error if a required column is missing."""
    try:
        for row in stream_rows(path, _COLUMNS):
            # `stream_rows` checks only the table as a whole, and one JSON row can still lack a
            # column. Every row needs an `id`, but a missing `response` is read as an empty one.
            if "id" not in row.values:
                raise MissingColumnError
            yield row
    except MissingColumnError as error:
        raise UspaceError(
            f"{path} is not in a supported format, and is not a table with the columns `id` and "
            f"`response`. {SUPPORTED_FORMATS_HINT}"
        ) from error


def _has_token_count(completion: Completion) -> bool:
    return completion.length != 0  # A `Completion` stores an unknown length as 0.


def _parse_row(values: dict[str, Value], where: str, ratings: RatingReader) -> SavedLine:
    """Validate and parse one row. `where` names its file and line, for error messages."""
    try:
        item_id = _verbatim_text(values, "id").strip()
        if not item_id:
            raise ValueError("its `id` is blank")
        completion = _parse_completion(values)
        seed = _parse_whole_number(values, "seed")
        question = _verbatim_text(values, "question")
        model = printable(_cleaned_text(values, "model"))
    except ValueError as error:
        raise UspaceError(f"{where}: {error}. Nothing was imported.") from error
    if completion:
        completion = replace(completion, model=model)
    return SavedLine(
        where=where,
        choices=[completion],  # The answers to one request, of which a row has only one.
        item_id=item_id,
        question=question,
        model=model,
        seed=seed,
        label=ratings.label(values, where),
    )


def _parse_completion(values: dict[str, Value]) -> Completion | None:
    """Return a row's completion, or None if it is empty or has a finish reason such as "error".

    Raises:
        ValueError: If a value is malformed, or the number of tokens is too small for the text.
    """
    logprobs = _parse_logprobs(values.get("logprobs", ""))
    text = _verbatim_text(values, "response")
    finish_reason = _cleaned_text(values, "finish_reason") or "stop"
    n_tokens = _parse_whole_number(values, "length") or len(logprobs)

    (completion_or_error,) = read_choices(_as_server_json(text, logprobs, finish_reason, n_tokens))
    if not isinstance(completion_or_error, Completion):
        return None
    completion = completion_or_error
    # `read_choices` discards a token count that is far too small for the text.
    if n_tokens and not _has_token_count(completion):
        raise ValueError(
            f"its `response` is too long for {n_tokens:,} tokens. `logprobs` and `length` must "
            "cover all that the model wrote, with the thinking"
        )
    if not logprobs:
        return completion.without_logprobs(why="the table has no `logprobs` for the answer")
    if n_tokens != len(logprobs):
        return completion.without_logprobs(
            why="the answer's `length` is not the number of its `logprobs`"
        )
    return _explain_missing_signals(completion)


def _as_server_json(text: str, logprobs: list[float], finish_reason: str, n_tokens: int) -> Json:
    """Return the JSON in which a chat server would send this generation."""
    tokens = [{"token": _UNKNOWN_TOKEN_TEXT, "logprob": logprob} for logprob in logprobs]
    choice = {
        "message": {"content": text},
        "logprobs": {"content": tokens},
        "finish_reason": finish_reason,
    }
    return {"choices": [choice], "usage": {"completion_tokens": n_tokens}}


def _explain_missing_signals(completion: Completion) -> Completion:
    """Return a copy whose reasons for missing signals refer to the table, and not to a server."""
    reason_by_signal = dict(completion.lacks)
    reason_by_signal["top_logprob"] = (
        f"a table does not hold the {N_TOP_TOKENS} most likely tokens at each step"
    )
    # If `read_choices` rejected the whole list, for example as all zeros, keep its reason.
    # `Completion.has_bare_zeros` depends on the exact text of that reason.
    has_logprobs = completion.logprob is not None
    for signal in ("logprob", "first_logprob"):
        if has_logprobs and signal in reason_by_signal:
            # OpenAI writes -9999 for an unknown log-probability.
            reason_by_signal[signal] = "the answer's `logprobs` have a blank or -9999 among them"
    return replace(completion, lacks=reason_by_signal)


def _parse_logprobs(value: Value) -> list[float]:
    """Parse a list of log-probabilities, or a text such as "[-0.1, -0.2]"."""
    advice = "Give a list such as [-0.1, -0.25], with the log-probability of each generated token"
    elements = _split_list(value) if isinstance(value, str) else value
    if not isinstance(elements, list):
        raise ValueError(f"its `logprobs` are not a list. {advice}")

    logprobs = []
    for element in elements:
        text = str(element).replace("\N{MINUS SIGN}", "-")
        try:
            logprob = math.nan if _means_missing(text) else float(text)
        except ValueError:
            raise ValueError(
                f"{_short_repr(element)} in `logprobs` is not a number. {advice}"
            ) from None
        if logprob > _ROUNDING_TOLERANCE:
            raise ValueError(f"{element} in `logprobs` is above 0. {advice}")
        logprobs.append(logprob)
    return logprobs


def _split_list(text: str) -> list[str]:
    """Split "[-0.1, null]" into "-0.1" and "null". A text such as "NA" gives an empty list."""
    if _means_missing(text.strip()):
        return []
    return [element for element in _LIST_SYNTAX.split(text) if element]


def _parse_whole_number(values: dict[str, Value], column: str) -> int | None:
    """Return a row's non-negative integer in a column, or None if the value is missing."""
    text = _cleaned_text(values, column)
    if not text:
        return None
    match = _WHOLE_NUMBER.fullmatch(text)
    if not match:
        raise ValueError(
            f"{_short_repr(text)} in `{column}` is not a whole number such as 0 or 1234"
        )
    return int(match["digits"])


def _verbatim_text(values: dict[str, Value], column: str) -> str:
    """Return a row's text in a column, or "" if the row lacks the column."""
    value = values.get(column, "")
    if not isinstance(value, str):  # It is a list or a dict, since numbers are read as text.
        raise ValueError(f"its `{column}` is not a text. Give each answer a row of its own")
    return value


def _cleaned_text(values: dict[str, Value], column: str) -> str:
    """Like `_verbatim_text`, but strip the text, and turn a word such as "NA" into ""."""
    text = _verbatim_text(values, column).strip()
    return "" if _means_missing(text) else text


def _means_missing(text: str) -> bool:
    """Return whether a text stands for a missing value, as "", "NA" and "null" do."""
    return text.lower() in BLANK_SPELLINGS


def _short_repr(value: object) -> str:
    return repr(value)[:60]
