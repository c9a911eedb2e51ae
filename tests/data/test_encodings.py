"""Unicode is read as it is. Any other encoding is read only when it is named."""

import json

import pytest
from driving import command
from made_runs import Report
from stub_server import Stub

from lm_eval_uspace import UspaceError, load_runs
from lm_eval_uspace.data.loading import load_items

TEXT = "question,answer\r\nCapital of Peru?,Lima\r\nCapital of Russia?,Москва\r\n"


def golds(path, **options):
    return {item.gold for item in load_items("custom", file=path, **options)[0]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_needs_no_name(encoding, tmp_path):
    (tmp_path / "q.csv").write_bytes(TEXT.encode(encoding))
    assert golds(tmp_path / "q.csv") == {"Lima", "Москва"}


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (TEXT.encode("cp1251"), 3),
        (TEXT.replace("\n", "").encode("cp1251"), 3),
        (TEXT.encode("utf-8-sig") + "Colombia?,Bogotá\nWho?,O".encode() + b"\x92Neill\n", 5),
    ],
)
def test_other_bytes_are_refused_with_their_line(data, line, tmp_path):
    (tmp_path / "q.csv").write_bytes(data)
    with pytest.raises(UspaceError, match=f"q.csv, line {line}: .*`encoding`"):
        golds(tmp_path / "q.csv")


def test_a_named_encoding_reads_questions_and_tables(tmp_path):
    path = tmp_path / "q.csv"
    path.write_bytes(TEXT.encode("cp1251"))
    with Stub() as stub:
        words = ["--model_args", f"base_url={stub.url},model=m,run_dir={tmp_path / 'runs'}"]
        words += ["--metadata", json.dumps({"file": str(path), "encoding": "windows-1251"})]
        command("--model", "uspace-api", "--tasks", "uspace_custom", *words)
    assert {t.item.gold for t in load_runs(tmp_path / "runs")[0].traces()} == {"Lima", "Москва"}
    with pytest.raises(UspaceError, match="no encoding 'cp9999'"):
        golds(path, encoding="cp9999")

    path.write_bytes("task,correct,length\nМосква,1,5\nМосква,0,6\n".encode("cp1251"))
    with pytest.raises(UspaceError, match="line 2: .*--encoding"):
        Report(tmp_path / "out", path)
    assert (
        len(Report(tmp_path / "out", path, "--encoding", "cp1251").rows("items", task="Москва"))
        == 2
    )
