"""Read the ratings in a service's log, such as thumbs up and down, for `uspace import --rating`."""

import re

from lm_eval_uspace.data.tables.table import BLANK_SPELLINGS, parse_boolean
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

_GOOD_WORDS = "up upvote like liked good positive helpful right correct + +1 \N{THUMBS UP SIGN}"
_BAD_WORDS = (
    "down downvote dislike disliked bad negative unhelpful wrong incorrect -1 \N{THUMBS DOWN SIGN}"
)
_LABEL_BY_WORD = dict.fromkeys(_GOOD_WORDS.split(), True) | dict.fromkeys(_BAD_WORDS.split(), False)
# Matches the prefix "thumb" or "thumbs" with its separator, so that it can be removed. No branch
# matches "thumbs-1", whose dash could be a separator or a minus sign, so that rating is refused.
_THUMBS_PREFIX = re.compile(
    r"""
    ^thumbs?
    (?: [_ ]*  (?=\d)           # Before a digit: "thumbs_1" becomes "1".
      | [_ ]+  (?=-\d)          # Before a negative number: "thumbs -1" becomes "-1".
      | [-_ ]* (?=[^-_ \d]|$)   # Before other text, or at the end: "thumb-up" becomes "up".
    )
    """,
    re.VERBOSE,
)


class RatingReader:
    """Turns each record's rating into a label. Call `check` once all records have been read.

    Args:
        field: The field that holds the rating. A nested field is written with dots, as in
            `feedback.thumbs`. None if the files have no ratings.
    """

    def __init__(self, field: str | None) -> None:
        self.field = field
        self._where_by_word: dict[str, str] = {}  # The first location of each distinct rating.

    def label(self, record: Json, where: str) -> bool | None:
        """Return True for a good rating, False for a bad one, and None if the record has none.

        `where` is the record's location in the file, for error messages.
        """
        if self.field is None:
            return None
        rating = _field_value(record, self.field)
        word = str(rating).strip().lower().removesuffix(".0")  # "1.0" becomes "1".
        word = _THUMBS_PREFIX.sub("", word)
        # `BLANK_SPELLINGS` has "", "na", "null" and the like. A rating of None has become "none".
        if word in BLANK_SPELLINGS:
            return None
        # `parse_boolean` reads words such as true, no, 1 and 0, and gives None for any other.
        label = _LABEL_BY_WORD.get(word, parse_boolean(word))
        if label is None:
            quoted_rating = repr(rating)[:80]
            raise UspaceError(
                f"{where}: the rating {quoted_rating} is neither good nor bad. Write up or down, "
                "true or false, or 1 or 0, and null for no rating. Convert a scale such as stars "
                "first. Nothing was imported."
            )
        self._where_by_word.setdefault(word, where)
        return label

    def check(self) -> None:
        """Raise an error if `field` is set but held no rating, or if both 0 and -1 occurred."""
        if self.field is not None and not self._where_by_word:
            raise UspaceError(
                f"No completion or row has a rating in {self.field!r}. Give --rating the field's "
                "name, with dots for a nested one. Nothing was imported."
            )
        if "0" in self._where_by_word and "-1" in self._where_by_word:
            raise UspaceError(
                f"{self._where_by_word['0']}: the rating 0 could mean bad or not rated, since -1 "
                "occurs too. Write null for no rating. Nothing was imported."
            )


def _field_value(record: Json, field: str) -> object:
    """Return a field's value, or None if it is missing. The field "a.b" is `record["a"]["b"]`."""
    # First try the whole name as one key, since a table's column can have dots in its name. Also
    # try lower case, since column names are lower-cased when a table is read.
    for name in (field, field.lower()):
        if name in record:
            return record[name]
    outer_name, _, inner_field = field.partition(".")
    inner_record = record.get(outer_name)
    return _field_value(inner_record, inner_field) if isinstance(inner_record, dict) else None
