"""Find and read the files that were given to `uspace import`, and merge their answers.

Every file is read and checked before anything is imported. Four formats are recognised: lm-eval's
logged samples, the U-Space authors' trace files, tables of answers, and a server's saved
completions. The completions can be the output file of a provider's batch API. The user may then
also give the batch's input file, which has the requests.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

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

# Matches names such as `out.jsonl` and `a.json.gz`. `[^.]` excludes hidden files. `(?<!\.meta)`
# excludes the `*.meta.json` file that accompanies each of the authors' trace files.
_JSON_FILE = re.compile(r"[^.].*(?<!\.meta)\.jsonl?(\.gz)?", re.IGNORECASE)

_FileType = Literal["empty", "batch input", "traces", "table", "replies"]
"""What a file holds. A "replies" file has a server's saved completions."""


@dataclass(frozen=True)
class ImportOptions:
    """What the command says about the files that it imports."""

    task: str | None
    """The task that `--tasks` names, if any."""
    metadata: Json
    """The value of `--metadata`, which selects a task's items and grading rule."""
    seed: int
    """The seed for files that do not state their own."""
    rating: str | None
    """The field that holds each answer's rating, if any."""
    stored_systems: Sequence[str]
    """The system instructions of the runs that were imported earlier.

    A system message that few requests share can be mistaken for a part of their questions. These
    are known to be instructions, so importing a few more answers later adds them to the right run.
    """


def find_answers(
    paths: Sequence[Path], options: ImportOptions, spool: Spool, grade_repeats: RepeatsGrader
) -> list[SavedAnswers]:
    """Read all saved answers in these files and folders.

    Args:
        paths: The files and folders that the user named.
        options: The command's flags.
        spool: A temporary file that holds the answers, since they may not fit in memory.
        grade_repeats: Grades each answer separately in the log of an lm-eval task that sets
            `repeats`, and so has several answers to each question.

    Returns:
        One group for each run, task and seed, with at most one answer for each item. If a request
        has several sampled answers, the first ones form one group, the second ones another, etc.
    """
    groups: list[SavedAnswers] = []
    other_files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UspaceError(f"There is no {path}. Name a file of generations, or their folder.")
        logs = find_log_files(path)
        if logs:  # In a folder that has lm-eval's logs, no other file is imported.
            # Logs name their own tasks, so here `--tasks` only selects among them.
            for group in read_samples(logs, options.seed, spool, grade_repeats):
                if options.task is None or group.task.name == options.task:
                    groups.append(group)
        else:
            other_files += _files_in(path)
    groups += _read_files(other_files, options, spool)

    # Answers that were requested with different settings, such as two temperatures, are split into
    # different runs. Then the groups that belong to the same cell are joined.
    merged = merge_groups(split_by_request(groups, options.stored_systems))
    if not merged:
        raise UspaceError(
            f"There is no answer to import in {', '.join(map(str, paths))}. "
            f"{SUPPORTED_FORMATS_HINT}"
        )
    for group in merged:
        group.task = replace(group.task, grading=options.metadata.get("grading"))
    return merged


def _read_files(files: list[Path], options: ImportOptions, spool: Spool) -> list[SavedAnswers]:
    """Read the files that are not lm-eval's logs."""

    @cache
    def load_task(name: str) -> TaskItems:
        return TaskItems.load(name, metadata=options.metadata)

    def new_collector(file: Path) -> AnswerCollector:
        task = load_task(options.task) if options.task else NO_TASK  # A placeholder without items.
        return AnswerCollector(file, task, options.seed, spool)

    file_types = {file: _file_type(file) for file in files}
    batch_input_files = [file for file in file_types if file_types[file] == "batch input"]
    batch_inputs = BatchInputs(batch_input_files, spool)
    ratings = RatingReader(options.rating)
    groups = []
    # Empty files and batch inputs hold no answers, so this loop skips them.
    for file, file_type in file_types.items():
        if file_type == "traces":
            groups.append(read_traces(file, read_records(file), options.task, load_task, spool))
        elif file_type == "table":
            groups += read_imported_table(new_collector(file), ratings)
        elif file_type == "replies":
            collector = new_collector(file)
            read_completions(collector, batch_inputs, ratings)
            groups += collector.groups
    ratings.check()  # This raises if `--rating` found no ratings, or ambiguous ones.

    # A request in a batch's input file may have no completion in any output file. Record it as a
    # request that gave no answer.
    collectors = {file: new_collector(file) for file in batch_input_files}
    for file, request_id, request in batch_inputs.unanswered():
        # If `--tasks` names a task, requests whose id matches none of its items are skipped.
        if options.task and request_id not in load_task(options.task).by_id:
            continue
        where = f"request {request_id} of the batch's input"
        # `choices` lists the request's answers, and None stands for one that never arrived.
        line = SavedLine(where, choices=[None], item_id=request_id, request=request, is_batch=True)
        collectors[file].add(line)
    for collector in collectors.values():
        groups += collector.groups
    return groups


def _file_type(file: Path) -> _FileType:
    """Return what a file holds, as its first record shows. Refuse the logs of some other tools."""
    # An `.eval` log is a zip archive, so `table_format` would mistake it for an Excel workbook.
    if file.suffix == ".eval":
        raise UspaceError(
            f"{file} is a log of inspect_ai, which is not read. {SUPPORTED_FORMATS_HINT}"
        )
    # The content reveals JSON under any name, such as `out.txt`. The name covers a JSON file that
    # is empty or malformed, which would otherwise be read as CSV.
    has_json_content = table_format(file) == "json"
    has_json_name = bool(_JSON_FILE.fullmatch(file.name))
    if not (has_json_content or has_json_name):
        return "table"  # Such as a CSV or Excel file.
    _location, record = next(read_records(file), ("", None))
    if record is None:
        return "empty"
    refuse_unsupported_log(file, record, SUPPORTED_FORMATS_HINT)
    if is_batch_input(record):
        return "batch input"
    if "gen_ids" in record:  # The generated token ids, as the U-Space authors' code names them.
        return "traces"
    return "table" if _is_table_row(record) else "replies"


def _is_table_row(record: Json) -> bool:
    """Return whether a JSON file's first record is part of a table, and not a completion."""
    columns = {name.strip().lower(): value for name, value in record.items()}
    if "response" not in columns:
        return False
    # Two formats of saved completions have a `response` too: a batch's output, and a service's log.
    is_batch_output = "custom_id" in columns
    is_logged_error = bool(columns.get("error"))
    if is_batch_output or is_logged_error:
        return False
    response = columns["response"]
    if isinstance(response, dict):
        # An object is a completion, unless the file is a table from pandas' `to_json`. Pandas
        # saves every column as an object, as in {"id": {"0": ...}, "response": {"0": ...}}.
        return isinstance(columns.get("id"), dict)
    # After a time-out, a service's log has the request and a null `response`.
    is_logged_timeout = response is None and "request" in columns
    return not is_logged_timeout


def _files_in(path: Path) -> list[Path]:
    """Return the JSON files anywhere in a folder, or just the path itself if it is a file.

    A CSV or Excel table is therefore imported only if the user names the file itself.
    """
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("*") if _JSON_FILE.fullmatch(file.name))
