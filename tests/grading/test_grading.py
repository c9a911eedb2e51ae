import gzip
import json
import random
import string

import pytest
from places import TESTS
from reference_data import reference_file
from verdicts import graded

from lm_eval_uspace import UspaceError, grade
from lm_eval_uspace.data.prompts import choice_item, short_item
from lm_eval_uspace.grading.rules import Verdict, same_prediction

RULES = ("paper", "careful")
CASES = [
    json.loads(line)
    for path in sorted(TESTS.glob("fixtures/grading_cases*.jsonl"))
    for line in path.read_text(encoding="utf-8").splitlines()
]


def letter(text, rule="careful", n_options=10):
    return grade("mmlu_pro", text, gold="A", n_options=n_options, rule=rule).prediction


def matches(text, gold, rule="careful"):
    return grade("triviaqa", text, gold=gold, rule=rule).correct


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "rule"),
    [
        pytest.param(case, rule, id=f"{rule}-{case['benchmark']}-{case['kind']}")
        for case in CASES
        for rule in RULES
        if case[rule]
    ],
)
def test_each_rule_gives_the_listed_verdict(case, rule):
    arguments = {
        key: case[key] for key in ("gold", "aliases", "n_options", "question") if key in case
    }
    verdict = grade(case["benchmark"], case["answer_text"], rule=rule, **arguments)
    no_value = rule == "careful" and case["kind"] == "stray_number"
    assert verdict.correct == (None if no_value else case[rule]["correct"])
    assert verdict.problem is None
    assert verdict.reason
    if "pred" in case[rule]:
        assert verdict.prediction == case[rule]["pred"]


def test_the_paper_rule_reads_real_answers_as_the_authors_code_does():
    with gzip.open(reference_file("mmlu_pro_answers.jsonl.gz")) as file:
        rows = [json.loads(line) for line in file]
    assert len(rows) == 3000
    read = [letter(row["text"], "paper", row["n_options"]) for row in rows]
    assert read == [row["paper_pred"] for row in rows]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the answer is b", "B"),
        ("The answer is (c).", "C"),
        ("**Final Answer:** E", "E"),
        ("**Answer**: *D*", "D"),
        ("### Answer\n\nG", "G"),
        ("The correct answer is:\n\n**B. Paris**", "B"),
        (r"The answer is $\boxed{\text{(H)}}$.", "H"),
        (r"\[ \boxed{\textbf{F}} \]", "F"),
        (r"The answer is \(B\).", "B"),
        ("The answer is （D）。", "D"),
        ('{"answer": "C"}', "C"),
        ("<answer>J</answer>", "J"),
        ("The answer is option B, I think.", "B"),
        ("The answer is I.", "I"),
        ("The answer is A because it is lighter.", "A"),
        ("The answer is (B), and (C) is wrong.", "B"),
        ("The answer is (B). The wrong answer is (C).", "B"),
        ("The answer is (A), (i) and (ii) only.", "A"),
        ("At first the answer is (A), but the correct option is (D).", "D"),
        ("C is the correct answer.", "C"),
        ("I'd go with E.", "E"),
        ("B", "B"),
        ("B. Paris", "B"),
        ("So it must be **G**, at 40 J.", "G"),
        ("Option A is wrong. That leaves option C.", "C"),
        ("The answer is B cells, option (D).", "D"),
        ("The answer is (C).\nAll answers:\nA. 25 N\nB. 12 N", "C"),
        ('The answer is (E), in the form "the answer is (X)".', "E"),
        ("The answer is a prime number.", None),
        ("Answer: A longer lever.", None),
        ("Answer: I do not know.", None),
        ("Answer: I'm not sure.", None),
        ("The answer is I and II only.", None),
        ("The answer is C-14 dating.", None),
        ("The answer is E = mc^2.", None),
        ("The answer is 5 A.", None),
        ("The answer is, e.g., unknown.", None),
        ("Energy is measured in joules (J).", None),
        ("Vitamin C helps.", None),
        ("The answer is not (B).", None),
        ("It is not option B.", None),
        ("The answer is either B or C.", None),
        ("The answer is (A, C).", None),
        (r"$\boxed{B}$ or $\boxed{C}$", None),
        (r"$\boxed{a^2}$", None),
        ("(a) The mass is 2 kg.\n(b) The speed is 3 m/s.", None),
        ("A. too big\nB. too small\nC. perhaps", None),
    ],
)
def test_the_careful_rule_reads_a_letter_only_where_one_is_chosen(text, expected):
    assert letter(text) == expected


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("It is in Romania.", "Oman", False),
        ("I ran to go home.", "Iran", False),
        ("It is the U.S.A.", "USA", True),
        ("Spiderman did.", "Spider-Man", True),
        ("It was Rolls Royce.", "Rolls-Royce", True),
        ("Marks and Spencer", "Marks & Spencer", True),
        ("It was Lincoln's idea.", "Lincoln", True),
        ("It is Lodz.", "Łódź", True),
        ("STRASSE", "Straße", True),
        ("It is **Paris**—the capital.", "paris", True),
        ("Beatles", "The Beatles", True),
        ("They are cherries.", "cherry", True),
        ("It is vitamin C.", "Vitamin A", False),
        ("It is vitamin A.", "Vitamin A", True),
        ("It's oxygen.", "S", False),
        ("It is C#.", "C++", False),
        ("It is C++.", "C++", True),
        ("About 1,000 of them.", "1000", True),
        ("About 1,000 of them.", "1", False),
        ("It is 2.50.", "2.5", True),
        ("It is 2.5.", "2 5", True),
        ("It is 2.5.", "5", False),
        ("It is 1/2.", "2", False),
        ("It is ½.", "1/2", True),
        ("It is -40.", "40", False),
        ("From 1914-1918.", "1918", True),
        ("The 100m race.", "100", True),
        ("It is 7.", "007", False),
        ("首都是北京。", "北京", True),
        ("The thing is a mystery.", "The The", False),
        ("...", "Paris", None),
    ],
)
def test_the_careful_rule_matches_whole_folded_words(text, gold, expected):
    assert matches(text, gold) is expected


def plain_paper_letter(text, item_letters):
    """The paper's rule without regular expressions."""
    spots = [i for i, character in enumerate(text) if character in item_letters]
    padded = f" {text} "
    tiers = (
        [i for i in spots if text[:i].endswith(("answer is ", "answer is ("))],
        [i for i in spots if text[:i].rstrip().endswith(("Answer:", "answer:"))],
        [i for i in spots if not (padded[i].isalnum() or padded[i + 2].isalnum())],
    )
    return next((text[tier[-1]] for tier in tiers if tier), None)


def test_the_paper_rule_equals_a_plain_version_on_random_texts():
    generator = random.Random(0)
    pieces = ["answer is ", "answer: ", ".Answer:", "(", ")", " ", "\n", "so", ".", *"BCDHJKb"]
    for _ in range(2000):
        text = "".join(generator.choices(pieces, k=generator.randrange(12)))
        n = generator.randint(2, 10)
        assert letter(text, "paper", n) == plain_paper_letter(text, string.ascii_uppercase[:n])


def test_the_careful_rule_finds_a_stated_letter_among_random_distractions():
    generator = random.Random(1)
    cues = ["The answer is {}.", "Final answer: {}", "ANSWER: {}", r"So $\boxed{{{}}}$."]
    noise = ["I am sure.", "A car needs 40 J.", "It is 12 °C.", "Vitamin D helps.", "Take 5 A."]
    for _ in range(1000):
        chosen = generator.choice("ABCDEFGHIJ")
        dress = generator.choice(["{}", "({})", "**{}**", "**({})**", r"\text{{{}}}"])
        stated = generator.choice(cues).format(
            dress.format(generator.choice([chosen, chosen.lower()]))
        )
        text = "\n".join([*generator.sample(noise, 2), stated, *generator.sample(noise, 2)])
        assert letter(text) == chosen, text
        assert letter(" ".join(generator.sample(noise, 3))) is None


def test_a_random_gold_matches_as_a_word_and_only_the_paper_rule_finds_it_inside_one():
    generator = random.Random(2)
    accents = str.maketrans("eouc", "éöüç")
    for _ in range(500):
        gold = "".join(generator.choices("bcdeouklm", k=generator.randint(4, 9)))
        assert matches(f"It is “{gold.translate(accents).title()}”!", gold)
        assert matches(f"It is zz{gold}.", gold, "paper")
        assert matches(f"It is zz{gold}.", gold) is False


def test_no_random_text_breaks_a_rule():
    generator = random.Random(3)
    pieces = [*"aAbI()[]{}*_$\\.,:-'&½é\n 10", "answer is ", r"\boxed{", "option ", "the "]
    for _ in range(1500):
        text, gold = ("".join(generator.choices(pieces, k=generator.randint(1, 9))) for _ in "12")
        for rule in RULES:
            assert letter(text, rule, 4) in (None, *"ABCD")
            verdict = grade("triviaqa", text, gold=gold, rule=rule)
            assert (verdict.correct is None) == (verdict.prediction is None)


def test_an_item_is_graded_by_its_own_options_and_aliases():
    item = choice_item("1", "Which?", "B", ["x", "y"], "maths")
    assert graded(item, "the answer is (B)") == Verdict("B", True)
    assert graded(item, "the answer is (C)") == Verdict(None, None)
    without_value = short_item("2", "Who?", "", ["mark twain"])
    assert graded(without_value, "Mark Twain.").correct
    assert graded(without_value, "Dickens.").correct is False


def test_letters_are_the_same_prediction_only_if_equal():
    assert same_prediction("choice", "A", "A")
    assert not same_prediction("choice", "A", "B")


@pytest.mark.parametrize(
    ("benchmark", "arguments", "message"),
    [
        ("mmlu", {"gold": "A"}, "no benchmark 'mmlu'"),
        ("mmlu_pro", {"gold": "A"}, "needs n_options"),
        ("mmlu_pro", {"gold": "E", "n_options": 4}, "A to D"),
        ("mmlu_pro", {"gold": "AB", "n_options": 4}, "A to D"),
        ("triviaqa", {"gold": "x", "rule": "strict"}, "paper, careful, judge"),
        ("triviaqa", {"gold": "x", "aliases": "abc"}, "must be a list"),
        ("triviaqa", {"gold": ""}, "nothing to grade against"),
        ("omni_math", {"gold": 12}, "must be text"),
    ],
)
def test_bad_arguments_are_refused(benchmark, arguments, message):
    with pytest.raises(UspaceError, match=message):
        grade(benchmark, "text", **arguments)
