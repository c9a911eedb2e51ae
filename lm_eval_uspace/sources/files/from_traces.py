"""Read the trace files that the U-Space authors' own code writes, for `uspace import`.

The files hold token ids but no signals, so the answers are always replayed. The layout is:

    traces/<model>/<dataset>_s<seed>.jsonl.gz     a record for each item
    traces/<model>/<dataset>_s<seed>.meta.json    the model, the budget and the sampling
    uspace/<model>.npz                            the authors' basis, if it was copied too
"""

import re
from array import array
from collections.abc import Callable
from pathlib import Path

from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.data.user_files import LocatedRecords, read_records
from lm_eval_uspace.model.sampling import SAMPLING_KEYS
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.saved import SavedAnswers, SpooledAnswer
from lm_eval_uspace.store.settings import AUTHORS_IMPORT
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.spool import Spool

# Matches a name such as `triviaqa_s42.jsonl.gz`, with or without `.gz`. In this example, `stem` is
# `triviaqa_s42`, `dataset` is `triviaqa`, and `seed` is 42.
_FILE_NAME = re.compile(r"(?P<stem>(?P<dataset>.+)_s(?P<seed>\d+))\.jsonl(\.gz)?")
# Maps the authors' name for each dataset (`benchmark.key`) to the name of our task.
_TASKS = {benchmark.key: f"uspace_{name}" for name, benchmark in PAPER_BENCHMARKS.items()}


def read_traces(
    path: Path,
    lines: LocatedRecords,
    requested_task: str | None,
    load_task: Callable[[str], TaskItems],
    spool: Spool,
) -> SavedAnswers:
    """Read one trace file.

    Args:
        path: The file, whose name gives the task and the seed.
        lines: Its records, each with its location for error messages.
        requested_task: The task that `--tasks` names, if any. It must agree with the file's name.
        load_task: Loads a task's items by the task's name.
        spool: A temporary file that holds the answers, since they may not fit in memory.
    """
    name_parts = _FILE_NAME.fullmatch(path.name)
    if not name_parts:
        raise UspaceError(
            f"{path} holds token ids, so its task and seed are read from its name. Rename it to "
            "<dataset>_s<seed>.jsonl.gz."
        )
    # A dataset that is not one of the paper's takes its task from `--tasks`.
    task = _TASKS.get(name_parts["dataset"]) or requested_task
    remedy = "Give its task with --tasks, and import each task's files in a separate command."
    if not task:
        raise UspaceError(
            f"{path} is not named after a known dataset ({', '.join(_TASKS)}). {remedy}"
        )
    if requested_task is not None and requested_task != task:
        raise UspaceError(f"The name of {path} says that its task is {task}. {remedy}")
    meta = _read_meta(path.with_name(f"{name_parts['stem']}.meta.json"))
    saved = SavedAnswers(
        kind=AUTHORS_IMPORT,  # The format of the imported file.
        model=meta["hf"],  # The model's name on the Hugging Face hub.
        task=load_task(task),
        seed=int(name_parts["seed"]),
        model_args=_model_args(meta, path),
        gen_kwargs=_gen_kwargs(meta),
    )
    for where, record in lines:
        try:
            # An array of C integers is compact, and rejects any value that is not an integer.
            prompt_ids = array("i", record["prompt_ids"])
            token_ids = array("i", record["gen_ids"])
            item_id = str(record["id"])
            is_truncated = record["finish"] == "length"
        except (KeyError, TypeError, OverflowError) as error:
            raise UspaceError(
                f"{where} needs id, finish, and lists of token ids in prompt_ids and gen_ids "
                f"({error!r}). Copy the file again."
            ) from error
        completion = Completion(
            content="",  # The text is decoded from `token_ids` during the replay.
            finish="length" if is_truncated else "stop",
            length=len(token_ids),
            token_ids=token_ids,
            prompt_ids=prompt_ids,
        )
        item = saved.task.item(item_id, where)
        answer = ItemCompletion(item, completion, where)
        saved.answers.append(SpooledAnswer.from_answer(answer, spool))
    return saved


def _model_args(meta: Json, path: Path) -> Json:
    """Return the model arguments for the replay, with the authors' basis if its file exists."""
    model_args = {
        "pretrained": meta["hf"],
        "revision": meta.get("revision"),
        "chat_template_args": meta.get("chat_kwargs") or None,  # An empty dict means unset.
    }
    model_folder = path.absolute().parent
    # From `traces/<model>/` up two folders, and then to `uspace/<model>.npz`.
    basis_file = model_folder.parent.parent / "uspace" / f"{model_folder.name}.npz"
    if basis_file.is_file():
        # Despite its name, the option `lens` also accepts a file that holds a basis.
        model_args["lens"] = str(basis_file)
    return model_args


def _gen_kwargs(meta: Json) -> Json:
    """Return the sampling and the budget, as `--gen_kwargs` would give them."""
    sampling = meta.get("sampling") or {}
    if sampling.get("temperature") == 0:  # Greedy decoding, which ignores the other options.
        gen_kwargs = {"temperature": 0}
    else:
        gen_kwargs = {name: value for name, value in sampling.items() if name in SAMPLING_KEYS}
    return gen_kwargs | {"max_gen_toks": meta["budget"]}


def _read_meta(path: Path) -> Json:
    """Read a `.meta.json` file, and check the types of its main fields."""
    purpose = "This file records the traces' model, budget and sampling."
    remedy = "Copy it from the folder in which the traces were generated."
    if not path.is_file():
        raise UspaceError(f"There is no {path}. {purpose} {remedy}")
    # The file has a single record. A file without one gives {}, which fails the check below.
    meta = next((record for _, record in read_records(path)), {})
    optional_dict = (dict, type(None))
    allowed_types = {
        "hf": (str,),
        "budget": (int,),
        "sampling": optional_dict,
        "chat_kwargs": optional_dict,
    }
    for name, types in allowed_types.items():
        # Unlike `isinstance`, comparing the exact type rejects True as a budget.
        if type(meta.get(name)) not in types:
            raise UspaceError(f"{path} has no valid `{name}`. {purpose} {remedy}")
    return meta
