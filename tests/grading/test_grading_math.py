import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import psutil
import pytest
from places import TESTS

from lm_eval_uspace import UspaceError, grade
from lm_eval_uspace.grading.rules import Verdict, same_prediction
from lm_eval_uspace.matching import math_process

RULES = ("paper", "careful")
TOWER = "9^{9^{9^{9}}}"


def judged(answer, gold, rule="careful"):
    return grade("omni_math", rf"So $\boxed{{{answer}}}$.", gold=gold, rule=rule)


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ("2", r"\[ 2^{n+1} - 2(n+1) \]", False),
        (r"\frac{n(n-1)}{2}", "\\[\n\\frac{n^2-n}{2}\n\\]", True),
        ("2018", r"\[ \boxed{2018} \]", True),
        ("12", "The maximum is 12.", True),
        ("12", "There are 12 ways", True),
        ("57", r"\(57\) is the largest value of \(b_4\).", True),
        ("3", "The maximum is 12 when $n=3$.", False),
        ("3, 2", "The roots are $2$ and $3$.", True),
        (r"\frac{5}{32}", r"\frac{5}{2^{5}", True),
        ("2", r"\dfrac {n^2} 4 + \dfrac n 2", False),
        (r"\frac{n^2+2n}{4}", r"\dfrac {n^2} 4 + \dfrac n 2", True),
        (r"\frac{1}{36}", r"\frac{1}{3!^{2}}", True),
        (r"1-\sqrt2, 1+\sqrt2", r"1 \pm \sqrt{2}", True),
        (r"1+\sqrt2", r"1 \pm \sqrt{2}", False),
        ("0.0000001", "0.0000002", False),
        ("1+2^{-300}", "1+2^{-301}", False),
        ("(1, 2^{-300})", "(1, 2^{-301})", False),
        ("x = 2^{-300}", "2^{-301}", False),
        ("2^{-300}", r"\frac{1}{2^{300}}", True),
        ("0.333333", r"\frac13", True),
        ("0.00001", "1E-05", True),
        (r"\sqrt2+\sqrt3", r"\sqrt{5+2\sqrt6}", True),
        (r"\$1,000", "1000", True),
        (r"5 \text{ cm}", "5", True),
        (r"\frac{1}{2}ab", r"\frac{1}{2}", False),
        ("2", "2m", False),
        (r"50\%", "0.5", True),
    ],
)
def test_the_careful_rule_compares_values(answer, gold, expected):
    verdict = judged(answer, gold)
    assert verdict.correct == expected
    assert verdict.problem is None


def test_the_careful_rule_takes_the_last_box_and_gives_no_credit_for_a_hedge():
    def correct(text):
        return grade("omni_math", text, gold="2", rule="careful").correct

    assert correct(r"$\boxed{1}$, or rather $\boxed{2}$, as asked within \boxed{}.")
    assert correct(r"$\boxed{1}$ or $\boxed{2}$") is False


def test_an_unclear_gold_is_a_counted_problem_and_no_guess():
    assert judged("3", "The maximum is 12 when n is 3.") == Verdict("3", False, "error")


def test_an_exception_in_the_comparison_is_wrong_and_counted():
    assert judged("1", r"\frac{1}{0}", "paper") == Verdict("1", False, "error")


def test_an_alias_is_another_right_value():
    assert grade("omni_math", r"\boxed{3}", gold="2", aliases=["3"], rule="paper").correct


def test_random_fractions_are_graded_as_exact_arithmetic_grades_them():
    generator = random.Random(0)
    outcomes = set()
    for _ in range(25):
        a, b, c, d = (generator.randint(1, 3) for _ in range(4))
        expected = Fraction(a, b) == Fraction(c, d)
        outcomes.add(expected)
        for rule in RULES:
            assert judged(f"{7 * a}/{7 * b}", rf"\frac{{{c}}}{{{d}}}", rule).correct is expected
        tiny = rf"\frac{{{a}}}{{{b} \cdot 10^{{40}}}}", rf"\frac{{{c}}}{{{d}}} \cdot 10^{{-40}}"
        assert judged(*tiny).correct is expected
    assert outcomes == {True, False}


def test_predictions_can_be_compared_with_each_other():
    texts = [r"$\boxed{\dfrac{2}{4}}$", "It is 0.5", "It is 50%", r"$\boxed{x = \frac12}$"]
    for rule in RULES:
        halves = [grade("omni_math", text, gold="1", rule=rule).prediction for text in texts]
        assert all(same_prediction("math", a, b) for a in halves for b in halves)
        assert not any(same_prediction("math", half, "50") for half in halves)


def test_threads_get_their_own_verdicts():
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda n: judged(n, "7", "paper"), range(16)))
    assert verdicts == [Verdict(str(n), n == 7) for n in range(16)]


@pytest.mark.slow
def test_a_tower_of_powers_times_out_and_grading_goes_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(math_process, "CPU_SECONDS", 0.5)
        with ThreadPoolExecutor(1) as pool:
            verdict = pool.submit(judged, TOWER, "7", "paper").result()
    assert verdict == Verdict(TOWER, False, "timeout")
    assert judged("7", "7") == Verdict("7", True)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has only the time bound")
def test_passing_the_memory_bound_is_counted(monkeypatch):
    judged("1", "1")
    in_use = psutil.Process(math_process._worker.process.pid).memory_info().rss
    monkeypatch.setattr(math_process, "MEMORY_BYTES", in_use + 2**23)
    assert judged("2^{2^{40}}", "7", "paper") == Verdict("2^{2^{40}}", False, "memory")


def test_an_answer_that_cannot_be_parsed_in_time_has_no_prediction(monkeypatch):
    monkeypatch.setattr(math_process, "CPU_SECONDS", 0.1)
    assert judged("(" * 3000 + "1" + ")" * 3000, "1", "paper") == Verdict(None, None, "timeout")


def test_a_worker_that_cannot_start_is_an_error_and_no_verdict(monkeypatch, tmp_path):
    (tmp_path / "math_verify.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(math_process, "_worker", math_process._Worker())
    with pytest.raises(UspaceError, match="could not start.*a broken install"):
        judged("1", "1")


@pytest.mark.slow
def test_a_worker_killed_from_outside_costs_no_verdict():
    judged("1", "1")
    math_process._worker.process.kill()
    assert judged("7", "7") == Verdict("7", True)


def test_a_script_needs_no_main_guard_and_leaves_no_worker_behind(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\n"
        "from lm_eval_uspace import grade\n"
        "from lm_eval_uspace.matching.math_process import _worker\n"
        "print(grade('omni_math', '4', gold='2^2').correct, _worker.process.pid, flush=True)\n"
        "os._exit(0)\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(TESTS.parent)}
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=environment)
    correct, pid = output.split()
    assert correct == b"True"
    assert has_ended(int(pid))


def has_ended(pid):
    """Where nothing reaps orphans, as in some containers, one that has ended stays a zombie."""
    try:
        worker = psutil.Process(pid)
        for _ in range(600):
            if worker.status() == psutil.STATUS_ZOMBIE or psutil.wait_procs([worker], 0.1)[0]:
                return True
    except psutil.NoSuchProcess:
        return True
    return False


@pytest.mark.parametrize(
    ("number_set", "same", "different"),
    [
        (r"\mathbb{R}^+_0", r"c \ge 0", "c > 0"),
        (r"\mathbb{R}^{+}_{0}", r"c \in \mathbb{R}_0^+", r"c \in \mathbb{R}^+"),
        (r"\mathbb{R}_+^0", r"c \ge 0", "c > 0"),
        (r"\mathbb{R}^-_0", r"c \le 0", r"c \ge 0"),
        (r"\mathbb{R}_0^-", r"c \le 0", "c < 0"),
        (r"\mathbb{R}_+^*", "c > 0", r"c \ne 0"),
        (r"\mathbb{R}_-^*", "c < 0", r"c \ne 0"),
        (r"\mathbb{Z}^+_0", r"c \in \mathbb{N}_0", r"c \in \mathbb{N}"),
        (r"\mathbb{N}^*", r"c \in \mathbb{Z}^+", r"c \in \mathbb{N}_0"),
    ],
)
def test_the_marks_on_a_number_set_give_one_bound_in_any_order(number_set, same, different):
    answer = rf"f(x)=cx, c \in {number_set}"
    assert judged(answer, f"f(x)=cx, {same}").correct is True
    assert judged(answer, f"f(x)=cx, {different}").correct is False
