"""Getting a benchmark's file, from its pinned public source or a local folder, and its rows."""

import hashlib
import http.client
import os
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from lm_eval_uspace.data.user_files import open_bytes, read_records
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, cache_dir, write_atomically

GITHUB = "https://raw.githubusercontent.com"
TIMEOUT_SECONDS = 10
LOCAL_SUFFIXES = (".jsonl.gz", ".jsonl", ".parquet")


@dataclass(frozen=True)
class Download:
    """A benchmark's file at a pinned revision."""

    host: str
    """`hub` or `github`."""
    repo: str
    revision: str
    file: str
    sha256: str | None = None

    def __str__(self) -> str:
        return f"{self.host}:{self.repo}@{self.revision}/{self.file}"


def fetch(name: str, source: Download) -> Path:
    """The file in the cache, downloaded if need be. With a cached copy no request is made."""
    try:
        return _from_hub(source) if source.host == "hub" else _from_github(source)
    except UspaceError:
        raise
    except Exception as error:  # The hub's client raises those of whichever HTTP library it has.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UspaceError(
            f"Cannot fetch {source} ({cause}). Check the connection, or set USPACE_DATA_DIR to a "
            f"folder that holds a copy named {_local_names(name)}. The task uspace_demo needs no "
            "download of questions."
        ) from error


def find_local(name: str, source: Download, folder: Path) -> Path:
    """Under our name for it, or as a download of the source leaves it."""
    repo = Path(source.repo)
    paths = [folder / f"{name}{suffix}" for suffix in LOCAL_SUFFIXES]
    paths += [folder / within / source.file for within in ("", repo.name, repo)]
    for path in [*paths, folder / Path(source.file).name]:
        if path.is_file():
            return path
    problem = (
        f"has no {_local_names(name)}, and no {source.file}"
        if folder.is_dir()
        else "is not a folder"
    )
    raise UspaceError(
        f"{folder} {problem}. Point USPACE_DATA_DIR (or data_dir) at the folder with the "
        "benchmark files, or unset it to download them."
    )


def read_rows(path: Path) -> list[Json]:
    try:
        if path.suffix != ".parquet":
            return [row for _, row in read_records(path)]
        from pyarrow.parquet import ParquetFile

        return list(ParquetFile(path).read().to_pylist())
    except (OSError, ValueError) as error:
        raise UspaceError(
            f"Cannot read the benchmark ({error}). Replace {path} with a sound copy, or delete it "
            "if it was downloaded."
        ) from error


def file_sha256(path: Path) -> str:
    """Of the content, so that a gzipped copy has the original's hash."""
    with open_bytes(path) as file:
        return hashlib.sha256(file.read()).hexdigest()


def _local_names(name: str) -> str:
    return " or ".join(name + suffix for suffix in LOCAL_SUFFIXES)


def _from_hub(source: Download) -> Path:
    import huggingface_hub as hub

    where: Json = {"repo_type": "dataset", "revision": source.revision}
    cached = hub.try_to_load_from_cache(source.repo, source.file, **where)
    if isinstance(cached, str):
        return Path(cached)
    # The download would retry an unreachable host for a long time. This asks once.
    url = hub.hf_hub_url(source.repo, source.file, **where)
    hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
    return Path(hub.hf_hub_download(source.repo, source.file, **where))


def _from_github(source: Download) -> Path:
    path = cache_dir() / "questions" / source.revision / source.file
    if path.is_file() and file_sha256(path) == source.sha256:
        return path
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise http.client.NotConnected("HF_HUB_OFFLINE is set")
    url = f"{GITHUB}/{source.repo}/{source.revision}/{source.file}"
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        data = response.read()
    if (found := hashlib.sha256(data).hexdigest()) != source.sha256:
        raise ValueError(f"its SHA-256 should be {source.sha256}, but what came has {found}")
    write_atomically(path, data)
    return path
