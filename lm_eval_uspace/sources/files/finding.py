"""Read the files that were given to `uspace import`, and sort their answers into cells.

The files are either lm-eval's logs, which are recognised by their names, or have one of the formats
in `_Format`. Every file is read and checked before anything is imported.

A *group* is a `SavedAnswers`: a set of answers that go into the same cell. A *batch* is a file of
requests that was sent to a provider's batch API, which returns the completions in another file.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from lm_eval_uspace.data.logs import find_log_files, refuse_unsupported_log
from lm_eval_uspace.data.tables.streaming import table_format
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.data.user_files import read_records
from lm_eval_uspace.sources.files.batches import split_by_request
from lm_eval_uspace.sources.files.collector import NO_TASK, AnswerCollector, SavedLine
from lm_eval_uspace.sources.files.from_completions import read_completions
from lm_eval_uspace.sources.files.from_samples import RepeatsGrader, read_samples
from lm_eval_uspace.sources.files.from_table import read_imported_table
from lm_eval_uspace.sources.files.from_traces import read_traces
from lm_eval_uspace.sources.files.merging import merge_groups
from lm_eval_uspace.sources.files.ratings import RatingReader
from lm_eval_uspace.sources.files.request_bodies import BatchInputs, is_batch_input
from lm_eval_uspace.sources.files.saved import SUPPORTED_FORMATS_HINT, SavedAnswers
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.spool import Spool

# Matches names such as `out.jsonl` and `a.json.gz`.
_JSON_DATA_FILE_NAME = re.compile(
    r"[^.].*"  # A name that starts with a dot is a hidden file.
    r"(?<!\.meta)"  # A `*.meta.json` describes one of the authors' trace files, and has no answers.
    r"\.jsonl?(\.gz)?",
    re.IGNORECASE,
)


class _Format(Enum):
    """What a file holds, if it is not one of lm-eval's logs."""

    COMPLETIONS = auto()
    """A server's saved completions, such as the output of a batch."""
    BATCH_INPUT = auto()
    """The requests of a batch."""
    TABLE = auto()
    """A table with the columns `id` and `response`."""
    AUTHORS_TRACES = auto()
    """Generations that were saved by the U-Space authors' code."""
    EMPTY = auto()


@dataclass(frozen=True)
class ImportOptions:
    """What an import needs to know besides the files themselves."""

    task: str | None
    """The name of the task that is given in `--tasks`, if any."""
    metadata: Json
    """The value of `--metadata`, which selects a task's items and grading rule."""
    seed: int
    """The seed for files that do not state their own."""
    rating: str | None
    """The value of `--rating`: the name of the field that holds each answer's rating, if any."""
    stored_systems: Sequence[str]
    """The `system` setting, such as "Be brief.", of each run that was imported earlier.

    A new request's system message that equals one of these is taken as the run's instruction.
    It could otherwise be mistaken for a passage that belongs to one question.
    """


def find_answers(
    paths: Sequence[Path], options: ImportOptions, spool: Spool, grade_repeats: RepeatsGrader
) -> list[SavedAnswers]:
    """Read all saved answers in these files and folders, and return one group for each cell.

    A group has at most one answer for each item. If a request asked for several answers, each of
    them goes into a cell with a different seed.

    Args:
        paths: The files and folders that the user named.
        options: The task, the seed and the other options of the import.
        spool: A temporary file that holds the answers, since they may not fit in memory.
        grade_repeats: Grades the answers in an lm-eval log that has several for each question.
    """
    groups: list[SavedAnswers] = []
    non_log_files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UspaceError(f"There is no {path}. Name a file of generations, or their folder.")
        lm_eval_logs = find_log_files(path)
        if lm_eval_logs:
            groups += _read_lm_eval_logs(lm_eval_logs, options, spool, grade_repeats)
        elif path.is_dir():
            non_log_files += _json_data_files_in(path)
        else:
            non_log_files.append(path)
    groups += _NonLogReader(options, spool).read(non_log_files)

    # One file can hold several runs, as when its requests have two temperatures. One cell can also
    # be spread over several files.
    single_run_groups = split_by_request(groups, options.stored_systems)
    cell_groups = merge_groups(single_run_groups)
    if not cell_groups:
        raise UspaceError(
            f"There is no answer to import in {', '.join(map(str, paths))}. "
            f"{SUPPORTED_FORMATS_HINT}"
        )
    # The grading rule in `--metadata` applies to every task, including those from lm-eval's logs.
    grading_rule = options.metadata.get("grading")
    for group in cell_groups:
        group.task = replace(group.task, grading=grading_rule)
    return cell_groups


def _json_data_files_in(folder: Path) -> list[Path]:
    """Return the JSON data files in a folder and its subfolders."""
    return sorted(file for file in folder.rglob("*") if _JSON_DATA_FILE_NAME.fullmatch(file.name))


def _read_lm_eval_logs(
    logs: list[Path], options: ImportOptions, spool: Spool, grade_repeats: RepeatsGrader
) -> list[SavedAnswers]:
    """Read the files that lm-eval's `--log_samples` wrote. `--tasks` selects among their tasks."""
    groups = read_samples(logs, options.seed, spool, grade_repeats)
    return [group for group in groups if options.task is None or group.task.name == options.task]


class _NonLogReader:
    """Reads the files that are not lm-eval's logs."""

    def __init__(self, options: ImportOptions, spool: Spool) -> None:
        self._options = options
        self._spool = spool
        self._task_by_name: dict[str, TaskItems] = {}
        self._rating_reader = RatingReader(options.rating)

    def read(self, files: list[Path]) -> list[SavedAnswers]:
        """Return the groups in these files. A file that is listed twice is read once."""
        format_by_file = {file: _detect_format(file) for file in files}
        batch_input_files = [
            file
            for file, file_format in format_by_file.items()
            if file_format is _Format.BATCH_INPUT
        ]
        batch_inputs = BatchInputs(batch_input_files, self._spool)

        groups = []
        for file, file_format in format_by_file.items():
            if file_format is _Format.COMPLETIONS:
                groups += self._read_completions(file, batch_inputs)
            elif file_format is _Format.TABLE:
                groups += read_imported_table(self._new_collector(file), self._rating_reader)
            elif file_format is _Format.AUTHORS_TRACES:
                groups.append(self._read_authors_traces(file))
        self._rating_reader.check()  # This raises if, for example, `--rating` found no rating.
        return groups + self._unanswered_requests(batch_input_files, batch_inputs)

    def _read_completions(self, file: Path, batch_inputs: BatchInputs) -> list[SavedAnswers]:
        collector = self._new_collector(file)
        read_completions(collector, batch_inputs, self._rating_reader)
        return collector.groups

    def _read_authors_traces(self, file: Path) -> SavedAnswers:
        records = read_records(file)
        return read_traces(file, records, self._options.task, self._load_task, self._spool)

    def _unanswered_requests(
        self, batch_input_files: list[Path], batch_inputs: BatchInputs
    ) -> list[SavedAnswers]:
        """Return groups that record the batch requests for which no file had a completion."""
        task_name = self._options.task
        collector_by_file = {file: self._new_collector(file) for file in batch_input_files}
        # In a batch, a request's id is the id of its item.
        for file, item_id, request in batch_inputs.unanswered():
            if task_name and item_id not in self._load_task(task_name).by_id:
                continue  # The collector would refuse the unknown id, and stop the import.
            unanswered = SavedLine(
                where=f"request {item_id} of the batch's input",
                choices=[None],  # One answer, which never arrived.
                item_id=item_id,
                request=request,
                is_batch=True,
            )
            collector_by_file[file].add(unanswered)
        return [group for collector in collector_by_file.values() for group in collector.groups]

    def _new_collector(self, file: Path) -> AnswerCollector:
        """Return a collector, which matches a file's answers to their items and groups them."""
        task_name = self._options.task
        task = self._load_task(task_name) if task_name else NO_TASK
        return AnswerCollector(file, task, self._options.seed, self._spool)

    def _load_task(self, name: str) -> TaskItems:
        if name not in self._task_by_name:
            self._task_by_name[name] = TaskItems.load(name, metadata=self._options.metadata)
        return self._task_by_name[name]


def _detect_format(file: Path) -> _Format:
    """Return a file's format.

    Raises:
        UspaceError: If the file is a known kind of evaluation log that we cannot read.
    """
    # An `.eval` file is a zip archive, and would otherwise be mistaken for an Excel workbook.
    if file.suffix == ".eval":
        raise UspaceError(
            f"{file} is a log of inspect_ai, which is not read. {SUPPORTED_FORMATS_HINT}"
        )
    if not _is_json(file):
        return _Format.TABLE  # Such as a CSV or Excel file.
    first_record = next((record for _where, record in read_records(file)), None)
    if first_record is None:
        return _Format.EMPTY
    refuse_unsupported_log(file, first_record, SUPPORTED_FORMATS_HINT)
    if is_batch_input(first_record):
        return _Format.BATCH_INPUT
    if "gen_ids" in first_record:  # The authors' name for the generated token ids.
        return _Format.AUTHORS_TRACES
    return _table_or_completions(first_record)


def _is_json(file: Path) -> bool:
    """Return whether a file starts like JSON, or has a name such as `out.jsonl`."""
    starts_like_json = table_format(file) == "json"
    # The name is checked too, or an empty or malformed JSON file would be read as CSV.
    return starts_like_json or bool(_JSON_DATA_FILE_NAME.fullmatch(file.name))


def _table_or_completions(first_record: Json) -> _Format:
    """Tell a JSON table from a file of completions. Both can have a field `response`."""
    fields = {name.strip().lower(): value for name, value in first_record.items()}
    if "response" not in fields:  # Every table has this column.
        return _Format.COMPLETIONS
    response = fields["response"]

    is_batch_output = "custom_id" in fields
    reports_error = bool(fields.get("error"))
    # A service logs a request that timed out as {"request": {...}, "response": null}.
    is_timed_out_request = response is None and "request" in fields
    if is_batch_output or reports_error or is_timed_out_request:
        return _Format.COMPLETIONS
    if not isinstance(response, dict):
        return _Format.TABLE
    # pandas' `to_json` saves a whole table as one record, with a dict for each column:
    # {"id": {"0": ...}, "response": {"0": ...}}. In any other record, `response` is a completion.
    is_pandas_table = isinstance(fields.get("id"), dict)
    return _Format.TABLE if is_pandas_table else _Format.COMPLETIONS
