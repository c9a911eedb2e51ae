"""Downloads, from a loopback server that stands in for the hub and for GitHub."""

import hashlib
import io
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest
from data.test_draw import ROWS
from huggingface_hub import constants

from lm_eval_uspace import UspaceError
from lm_eval_uspace.data import downloads as sources
from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS
from lm_eval_uspace.data.loading import load_items

PATHS = {
    "mmlu_pro": "/datasets/TIGER-Lab/MMLU-Pro/resolve/b189ec765aa7ed75c8acfea42df31fdae71f97be"
    "/data/test-00000-of-00001.parquet",
    "supergpqa": "/datasets/m-a-p/SuperGPQA/resolve/4430d4458112c7d4497fdcf94d7cc223313d6acf"
    "/SuperGPQA-all.jsonl",
    "triviaqa": "/datasets/mandarjoshi/trivia_qa/resolve/0f7faf33a3908546c6fd5b73a660e0f8ff173c2f"
    "/rc.nocontext/validation-00000-of-00001.parquet",
    "omni_math": "/KbsdJames/omni-math-rule/4793415ef37d31c9cdb4e5b82dbe172f76f8cf08"
    "/omni_math_rule.jsonl",
}


def content(name):
    if PATHS[name].endswith(".jsonl"):
        return json.dumps(ROWS[name]).encode()
    saved = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROWS[name]]), saved)
    return saved.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.add(self.path)
        data = self.server.files.get(self.path, b"")
        self.send_response(200 if data else 404)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("X-Repo-Commit", self.path.partition("/resolve/")[2][:40])
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.asked = {PATHS[name]: content(name) for name in PATHS}, set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(sources, "GITHUB", address)
    monkeypatch.setenv("USPACE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("USPACE_DATA_DIR", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    omni = PAPER_BENCHMARKS["omni_math"]
    source = replace(omni.source, sha256=hashlib.sha256(content("omni_math")).hexdigest())
    monkeypatch.setitem(PAPER_BENCHMARKS, "omni_math", replace(omni, source=source))
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", PATHS)
def test_only_the_pinned_file_is_fetched_and_then_works_offline(server, name):
    (item,), item_set = first = load_items(name, items="all")
    assert item.question in ROWS[name].values()
    assert PAPER_BENCHMARKS[name].source.revision in item_set.source
    assert server.asked == {PATHS[name]}
    stop(server)
    assert load_items(name, items="all") == first


@pytest.mark.parametrize("name", ["triviaqa", "omni_math"])
def test_an_unreachable_source_names_the_way_round_it(server, name):
    stop(server)
    with pytest.raises(UspaceError, match=f"Cannot fetch.*USPACE_DATA_DIR.*{name}.jsonl.gz"):
        load_items(name)


def test_a_download_with_another_hash_is_refused_and_not_kept(server, tmp_path):
    server.files[PATHS["omni_math"]] += b"\n"
    with pytest.raises(UspaceError, match="its SHA-256 should be"):
        load_items("omni_math", items="all")
    assert not list(tmp_path.rglob("*.jsonl"))


def test_a_damaged_cached_copy_is_fetched_again(server, tmp_path):
    first = load_items("omni_math", items="all")
    next(tmp_path.rglob("*.jsonl")).write_text("{}")
    assert load_items("omni_math", items="all") == first


def test_offline_mode_makes_no_request(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(UspaceError, match="HF_HUB_OFFLINE is set"):
        load_items("omni_math")
    assert not server.asked


@pytest.mark.parametrize("name", PAPER_BENCHMARKS)
def test_a_local_copy_may_keep_the_name_that_its_download_gave_it(tmp_path, name):
    source = PAPER_BENCHMARKS[name].source
    clone = source.repo.partition("/")[2]
    for number, within in enumerate(
        (source.file, f"{clone}/{source.file}", source.file.split("/")[-1])
    ):
        path = tmp_path / str(number) / within
        path.parent.mkdir(parents=True)
        path.touch()
        assert sources.find_local(name, source, tmp_path / str(number)) == path
