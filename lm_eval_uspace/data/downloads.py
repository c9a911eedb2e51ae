"""Find a benchmark's file and read its rows.

`loading.py` calls `find_local` if the user has named a folder of benchmark files. Otherwise it
calls `fetch`, which downloads a pinned revision from the Hugging Face Hub or from GitHub.
"""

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
"""The endings that a local copy may have after the benchmark's name, as in triviaqa.jsonl."""


@dataclass(frozen=True)
class PinnedFile:
    """A benchmark's file at a pinned revision."""

    host: str
    """`hub` or `github`."""
    repo: str
    revision: str
    file: str
    """The file's path within the repository."""
    sha256: str | None = None
    """The hash that a download from GitHub must have. None for a file on the Hub."""

    def __str__(self) -> str:
        return f"{self.host}:{self.repo}@{self.revision}/{self.file}"


def fetch(name: str, pinned: PinnedFile) -> Path:
    """Return the path of a benchmark's file in the cache, after downloading it if need be.

    `name` is the benchmark's name, which is used only in the error message.
    """
    try:
        return _from_hub(pinned) if pinned.host == "hub" else _from_github(pinned)
    except UspaceError:  # It already has a message for the user.
        raise
    except Exception as error:  # Broad, as the Hub's client passes on its HTTP library's errors.
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line if first_line else type(error).__name__
        raise UspaceError(
            f"Cannot fetch {pinned} ({cause}). Check the connection, or set USPACE_DATA_DIR to a "
            f"folder that holds a copy named {_local_names(name)}. The task uspace_demo needs no "
            "download of questions."
        ) from error


def find_local(name: str, pinned: PinnedFile, folder: Path) -> Path:
    """Return the path of a benchmark's file in a local folder.

    For the benchmark `name` with the file data/test.parquet in the repository owner/repo, these
    paths within the folder are tried in order:

    - name.jsonl.gz, name.jsonl and name.parquet
    - data/test.parquet
    - repo/data/test.parquet
    - owner/repo/data/test.parquet
    - test.parquet
    """
    repo = Path(pinned.repo)
    candidates = [folder / f"{name}{suffix}" for suffix in LOCAL_SUFFIXES]
    candidates += [
        folder / pinned.file,
        folder / repo.name / pinned.file,
        folder / repo / pinned.file,
        folder / Path(pinned.file).name,
    ]
    for path in candidates:
        if path.is_file():
            return path

    if folder.is_dir():
        problem = f"has no {_local_names(name)}, and no {pinned.file}"
    else:
        problem = "is not a folder"
    raise UspaceError(
        f"{folder} {problem}. Point USPACE_DATA_DIR (or data_dir) at the folder with the "
        "benchmark files, or unset it to download them."
    )


def read_rows(path: Path) -> list[Json]:
    """Return the rows of a benchmark's Parquet or JSONL file."""
    try:
        if path.suffix != ".parquet":
            return [row for _location, row in read_records(path)]
        from pyarrow.parquet import ParquetFile  # Imported here, since it is slow to load.

        return list(ParquetFile(path).read().to_pylist())
    except (OSError, ValueError) as error:
        raise UspaceError(
            f"Cannot read the benchmark ({error}). Replace {path} with an undamaged copy. If it "
            "was downloaded automatically, delete it so that it is downloaded again."
        ) from error


def file_sha256(path: Path) -> str:
    """Return the hash of a file's unpacked content, so that a gzipped copy has the same hash."""
    with open_bytes(path) as file:
        return hashlib.sha256(file.read()).hexdigest()


def _local_names(name: str) -> str:
    return " or ".join(name + suffix for suffix in LOCAL_SUFFIXES)


def _from_hub(pinned: PinnedFile) -> Path:
    """Return the file's path in the Hugging Face cache, after downloading it if need be."""
    import huggingface_hub as hub  # Imported here, since it is slow to load.

    repo_options: Json = {"repo_type": "dataset", "revision": pinned.revision}
    cached = hub.try_to_load_from_cache(pinned.repo, pinned.file, **repo_options)
    if isinstance(cached, str):  # Any other result means that the file is not cached.
        return Path(cached)
    # `hf_hub_download` retries an unreachable host for a long time. So first request the file's
    # metadata, only to fail quickly if the host cannot be reached.
    url = hub.hf_hub_url(pinned.repo, pinned.file, **repo_options)
    hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
    return Path(hub.hf_hub_download(pinned.repo, pinned.file, **repo_options))


def _from_github(pinned: PinnedFile) -> Path:
    """Return the file's path in our own cache, after downloading and checking it if need be.

    The errors raised here are not `UspaceError`s, so `fetch` catches them. It inserts their short
    messages into "Cannot fetch <file> (...)", and adds advice.
    """
    path = cache_dir() / "questions" / pinned.revision / pinned.file
    if path.is_file() and file_sha256(path) == pinned.sha256:
        return path
    # HF_HUB_OFFLINE forbids downloads from the Hub, and we apply it to GitHub too.
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise http.client.NotConnected("HF_HUB_OFFLINE is set")
    url = f"{GITHUB}/{pinned.repo}/{pinned.revision}/{pinned.file}"
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        data = response.read()
    sha256 = hashlib.sha256(data).hexdigest()
    if sha256 != pinned.sha256:
        raise ValueError(f"its SHA-256 should be {pinned.sha256}, but the download has {sha256}")
    write_atomically(path, data)
    return path
