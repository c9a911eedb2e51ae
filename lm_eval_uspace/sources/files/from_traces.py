"""The authors' trace files: traces/<model>/<dataset>_s<seed>.jsonl.gz, with a .meta.json each."""

import re
from array import array
from collections.abc import Callable
from pathlib import Path

from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.data.user_files import Records, read_records
from lm_eval_uspace.model.sampling import SAMPLING_KEYS
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.saved import SavedAnswers
from lm_eval_uspace.store.settings import TRACES
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

_NAME = re.compile(r"(?P<stem>(?P<key>.+)_s(?P<seed>\d+))\.jsonl(\.gz)?")
_TASKS = {benchmark.key: f"uspace_{name}" for name, benchmark in PAPER_BENCHMARKS.items()}


def read_traces(
    path: Path, lines: Records, only: str | None, load_task: Callable[[str], TaskItems]
) -> SavedAnswers:
    if not (named := _NAME.fullmatch(path.name)):
        raise UspaceError(f"{path} holds token ids. Name it <dataset>_s<seed>.jsonl.gz.")
    task = _TASKS.get(named["key"]) or only
    if not task or only not in (None, task):
        raise UspaceError(
            f"By its name {path} is of {task or 'none of ' + ', '.join(_TASKS)}. Give its task "
            "with --tasks, and import the files of other tasks apart."
        )
    meta = _meta(path.with_name(f"{named['stem']}.meta.json"))
    saved = SavedAnswers(TRACES, meta["hf"], load_task(task), int(named["seed"]))
    saved.model_args = {"pretrained": meta["hf"], "revision": meta.get("revision")}
    saved.model_args["chat_template_args"] = meta.get("chat_kwargs") or None
    folder = path.absolute().parent
    if (basis := folder.parent.parent / "uspace" / f"{folder.name}.npz").is_file():
        saved.model_args["lens"] = str(basis)
    sampling = {k: v for k, v in (meta.get("sampling") or {}).items() if k in SAMPLING_KEYS}
    saved.gen_kwargs = {"temperature": 0} if sampling.get("temperature") == 0 else sampling
    saved.gen_kwargs["max_gen_toks"] = meta["budget"]
    for where, record in lines:
        try:
            prompt, tokens = (array("i", record[name]) for name in ("prompt_ids", "gen_ids"))
            item_id, is_cut = str(record["id"]), record["finish"] == "length"
        except (KeyError, TypeError, OverflowError) as error:
            raise UspaceError(
                f"{where} needs id, finish, and lists of token ids in prompt_ids and gen_ids "
                f"({error!r}). Copy the file again."
            ) from error
        completion = Completion(
            "", "length" if is_cut else "stop", len(tokens), token_ids=tokens, prompt_ids=prompt
        )
        saved.answers.append(ItemCompletion(saved.task.item(item_id, where), completion, where))
    return saved


def _meta(path: Path) -> Json:
    fix = "It says which model, budget and sampling the traces beside it have"
    if not path.is_file():
        raise UspaceError(f"There is no {path}. {fix}: copy it too.")
    meta = next((record for _, record in read_records(path)), {})
    optional = (dict, type(None))
    kinds = {"hf": (str,), "budget": (int,), "sampling": optional, "chat_kwargs": optional}
    if wrong := [name for name, kind in kinds.items() if type(meta.get(name)) not in kind]:
        raise UspaceError(f"{path} has no valid `{wrong[0]}`. {fix}: copy it again.")
    return meta
