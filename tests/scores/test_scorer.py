"""`@scorer`, plugins, and the versions of users' formulas."""

import importlib
import math
import sys
import textwrap

import numpy as np
import plugins
import pytest
from made_runs import make_cell, make_run, make_trace

from lm_eval_uspace import UspaceError, score, scorer
from lm_eval_uspace.cli import main
from lm_eval_uspace.scores.plugins import load_formula
from lm_eval_uspace.scores.registry import all_scores, user_formulas
from lm_eval_uspace.store.stored_scores import stored_scores

FIRST = """
from lm_eval_uspace import scorer

@scorer(label="First entropy")
def first(trace):
    '''The entropy at the first token.'''
    return trace.entropy[0]
"""


@pytest.fixture
def trace():
    return make_trace(np.random.default_rng(0), "q", wrong=True)


def test_a_decorated_function_is_a_score_until_it_is_defined_again(trace):
    @scorer
    def mine(trace):
        return trace.entropy[0]

    assert score(trace)["mine"] == trace.entropy[0]
    assert mine(trace) == trace.entropy[0]

    @scorer(label="Mine, again")
    def mine(trace):
        """The last entropy.

        More than the definition.
        """
        return trace.entropy[-1]

    assert score(trace)["mine"] == trace.entropy[-1]
    assert all_scores()["mine"].title == "Mine, again"
    assert all_scores()["mine"].meaning == "The last entropy."


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("@scorer\ndef ulens(trace): ...", "ulens is taken"),
        ("@scorer\ndef Length(trace): ...", "Length is taken"),
        ("@scorer\ndef tokur(trace): ...", "tokur is taken"),
        ("@scorer\ndef correct(trace): ...", "correct is taken"),
        ("@scorer\ndef two(trace, other): ...", "takes one trace"),
        ("@scorer(needs=('top_k',))\ndef mine(trace): ...", "Choose from topk, states"),
        ("@scorer(label=3)\ndef mine(trace): ...", "must be a text"),
        ("@scorer('Mine')\ndef mine(trace): ...", "only keywords"),
        ("scorer(lambda trace: 1)", "cannot name a score"),
    ],
)
def test_a_score_that_cannot_be_used_is_refused_where_it_is_defined(code, message):
    with pytest.raises(UspaceError, match=message):
        exec(code, {"scorer": scorer})
    assert not user_formulas()


def test_a_failing_formula_costs_only_its_own_value(trace, caplog):
    before = score(trace)
    bodies = {
        "raises": "return 1 / 0",
        "exits": "raise SystemExit(3)",
        "gives_text": "return '3'",
        "gives_array": "return trace.entropy",
        "forgets_needs": "return trace.topk_logprobs[0, 0]",
        "gives_none": "return None",
        "overflows": "return 1e999",
        "overwrites": "trace.entropy[:] = 0; return True",
    }
    for name, body in bodies.items():
        exec(f"@scorer\ndef {name}(trace): {body}", {"scorer": scorer})
    score(trace)
    scores = score(trace)
    assert {name: scores[name] for name in before} == before
    assert scores.keys() - before.keys() == {"gives_none", "overflows", "overwrites"}
    assert math.isnan(scores["gives_none"])
    assert math.isnan(scores["overflows"])
    assert scores["overwrites"] == 1
    assert "ZeroDivisionError" in scores.absent["raises"]
    assert "ndarray, and not one number" in scores.absent["gives_array"]
    assert 'needs=("topk",)' in scores.absent["forgets_needs"]
    assert caplog.text.count("The score raises ") == 1


def test_an_entry_point_names_a_function_or_a_module(trace, tmp_path, monkeypatch):
    code = FIRST + "def plain(trace): return 7"
    points = {"everything": "good", "my-seven": "good:plain"}
    plugins.install(monkeypatch, tmp_path, "good", code, points)
    assert score(trace)["first"] == trace.entropy[0]
    assert score(trace)["my_seven"] == 7
    assert all_scores()["first"].source == "From good 1.0"
    plugins.uninstall(tmp_path)
    assert "first" not in score(trace)


def test_a_program_may_import_a_plugin_before_it_is_loaded(trace, tmp_path, monkeypatch, caplog):
    plugins.install(monkeypatch, tmp_path, "early", FIRST, {"first": "early:first"})
    importlib.import_module("early")
    assert score(trace)["first"] == trace.entropy[0]
    assert not caplog.text


def test_a_broken_plugin_is_reported_and_stops_nothing_else(trace, tmp_path, monkeypatch, caplog):
    before = score(trace)
    clashing = FIRST + "@scorer\ndef ulens(trace): return 0\ndef other(trace): return 0\nX = 3"
    packages = {
        "a_fails": ("import no_such_module", {"lost": "a_fails:lost"}),
        "b_exits": ("raise SystemExit", {"gone": "b_exits:gone"}),
        "c_clashes": (clashing, {"all": "c_clashes", "x": "c_clashes:X", "y": "c_clashes:absent"}),
        "d_repeats": ("def first(trace): return 0", {"first": "d_repeats:first"}),
        "e_empty": ("", {"nothing": "e_empty"}),
    }
    for name, (code, points) in packages.items():
        plugins.install(monkeypatch, tmp_path, name, code, points)
    assert score(trace) == {**before, "first": trace.entropy[0]}
    assert "lost of the package a_fails 1.0 is left out" in caplog.text
    assert "no_such_module" in caplog.text
    assert "gone of the package b_exits 1.0 is left out" in caplog.text
    assert "ulens of c_clashes 1.0 is left out: its name is taken" in caplog.text
    assert "no function x that takes one trace" in caplog.text
    assert "c_clashes:absent raised AttributeError" in caplog.text
    assert "first of d_repeats 1.0 is left out" in caplog.text
    assert "e_empty has no function under @scorer" in caplog.text


def test_the_environment_variable_installs_a_files_score(trace, tmp_path, monkeypatch, caplog):
    (tmp_path / "mine.py").write_text(FIRST + "@scorer\ndef unasked(trace): return 0")
    monkeypatch.setenv("USPACE_SCORES", f"{tmp_path}/absent.py:x, {tmp_path}/mine.py:first")
    assert list(user_formulas()) == ["first"]
    assert "absent.py" in caplog.text


def test_an_installed_score_is_added_by_name_with_its_version(tmp_path, monkeypatch):
    plugins.install(monkeypatch, tmp_path / "site", "good", FIRST, {"first": "good:first"})
    cell = make_cell(make_run(tmp_path / "runs"), 3)
    assert main(["score", str(tmp_path / "runs"), "--add", "first"]) == 0
    (stored,) = stored_scores(cell)
    assert stored.formula_version == user_formulas()["first"].version
    assert stored.settings["source"] == "good 1.0"
    assert stored.records()["q1"]["values"] == {"first": cell.read("q1").entropy[0]}


FORMULA = """
import functools
import numpy as np
import helpers

WINDOW = 10
WEIGHTS = np.ones(3)
TABLE = {"a": [1, 2]}

class Smoother:
    def apply(self, x):
        return x * 2

@functools.cache
def scale(n):
    return n if n < 2 else scale(n - 1)

def unrelated():
    return 4

def mine(trace, power=2):
    '''Old words.'''
    parts = [value ** power for value in trace.entropy[:WINDOW]]  # A comment.
    offset = WEIGHTS[0] + TABLE["a"][0] + helpers.shift(Smoother().apply(1))
    return np.mean(parts) * scale(3) + offset
"""
HELPERS = "def shift(x):\n    return x + 5\ndef spare():\n    return 6\n"


def version_after(tmp_path, monkeypatch, old, new):
    """Return the version of `mine`, in a folder of its own, once `old` is replaced by `new`."""
    folder = tmp_path / str(len(list(tmp_path.iterdir())))
    folder.mkdir()
    assert old in FORMULA + HELPERS
    (folder / "mine.py").write_text(FORMULA.replace(old, new))
    (folder / "helpers.py").write_text(HELPERS.replace(old, new))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "helpers", raising=False)
    return load_formula(f"{folder}/mine.py:mine").version


@pytest.mark.parametrize(
    ("old", "new", "is_other_formula"),
    [
        ("np.mean", "np.max", True),
        ("WINDOW = 10", "WINDOW = 11", True),
        ("np.ones", "np.zeros", True),
        ("[1, 2]", "[3, 2]", True),
        ("x * 2", "x * 3", True),
        ("n < 2", "n < 3", True),
        ("power=2", "power=3", True),
        ("x + 5", "x - 5", True),
        ("Old words", "New words", False),
        ("# A comment.", "\n\n", False),
        ("(trace, power", "(trace: object, power", False),
        ("return 4", "return 5", False),
        ("return 6", "return 7", False),
    ],
)
def test_the_version_follows_what_the_values_depend_on(
    tmp_path, monkeypatch, old, new, is_other_formula
):
    original = version_after(tmp_path, monkeypatch, old, old)
    assert (version_after(tmp_path, monkeypatch, old, new) != original) == is_other_formula


def test_the_version_is_the_same_on_every_python(tmp_path):
    (tmp_path / "mine.py").write_text(FIRST)
    assert load_formula(f"{tmp_path}/mine.py:first").version == "7c2ae8973d16"


def test_a_formulas_own_state_is_no_new_version_but_a_new_constant_is(trace):
    code = """
    seen, loaded, WINDOW = [], None, 3

    @scorer
    def mine(trace):
        global loaded
        loaded = 2
        seen.append(trace.item_id)
        return WINDOW * loaded
    """
    notebook = {"scorer": scorer}
    exec(textwrap.dedent(code), notebook)
    versions = [score(trace).versions["mine"] for _ in range(2)]
    assert versions[0] == versions[1]
    notebook["WINDOW"] = 4
    assert score(trace).versions["mine"] != versions[0]


def test_a_release_of_a_plugin_is_a_new_version_only_with_new_code_or_data(tmp_path, monkeypatch):
    versions = []
    for release, data in (("1.0", "a"), ("1.1", "a"), ("2.0", "b")):
        folder = tmp_path / release
        plugins.install(monkeypatch, folder, "good", FIRST, {"first": "good:first"}, release, data)
        versions.append(user_formulas()["first"].version)
        plugins.uninstall(folder)
    assert versions[0] == versions[1]
    assert versions[1] != versions[2]
