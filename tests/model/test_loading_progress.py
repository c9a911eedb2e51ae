"""In a log, loading a model and fitting its lens take a line for each step."""

import transformers as hf

from lm_eval_uspace.model.lens.fit import read_corpus
from lm_eval_uspace.sources.recorder import Recorder


def test_no_bar_is_redrawn_in_a_log(random_thinker, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("USPACE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(hf.utils.logging, "_tqdm_active", True)
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(read_corpus(None)[0])
    capsys.readouterr()
    Recorder(random_thinker, corpus=str(corpus)).make_basis()
    log = capsys.readouterr().err
    assert "\r" not in log
    for label in ("Loading weights", "Lens, word norms", "Lens, contrasts"):
        assert log.count(label) == 1
