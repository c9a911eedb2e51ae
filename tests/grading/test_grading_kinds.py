"""Further model-written cases of the kinds of fault in data/grading_cases_field.jsonl."""

import json

import pytest
from places import TESTS

from lm_eval_uspace import grade


def maths(text, gold):
    return grade("omni_math", text, gold=gold, rule="careful").correct


@pytest.mark.slow
@pytest.mark.parametrize(
    ("boxed", "right", "wrong"),
    [
        (r"2\tbinom{5}{2}", "20", "12"),
        (r"\binom{4}{2}\binom{5}{2}", "60", "16"),
        (r"\binom{4}{2}\,3", "18", "9"),
        (r"3{5 \choose 2}", "30", "13"),
        (r"(3)(5)", "15", "8"),
        (r"6\left(\frac{1}{2}\right)", "3", r"\frac{13}{2}"),
        (r"2(3+4)", "14", "9"),
        (r"2\frac{1}{3}", r"\frac{7}{3}", r"\frac{2}{3}"),
        (r"\log_2(8)", "3", "8"),
        (r"1\,234\,567", "1234567", "802"),
        (r"7\ 000", "7000", "7"),
        (r"25\;400", "25400", "425"),
        (r"3{,}500", "3500", "3"),
        ("40\u202f320", "40320", "360"),
        (r"\Biggl[0, 3\Biggr)", "[0,3)", "[0,3]"),
        (r"\big\{1, 4\big\}", r"\{1,4\}", "4"),
        (r"S_{\text{max}} = 9", "9", "8"),
        (r"f_\min = -2", "-2", "2"),
        (r"\lambda_{\max}=\frac{1}{2}", "0.5", "2"),
        (r"4\text{i}", "4i", "4"),
        (r"\mathrm{e}^{2}", "e^2", "2"),
        (r"k \text{ is prime}", r"k \text{ is prime}", r"k \text{ is composite}"),
        (r"2.5\text{ billion dollars}", "2500000000", "2.5"),
        (r"3 \text{ or fewer}", r"3 \text{ or fewer}", "3"),
        (r"\text{at least } 4", r"\text{at least } 4", "4"),
        (r"12 \text{ students}", "12", "13"),
        (r"10 \text{ months}", "10", "1"),
        (r"3 \text{ prime numbers}", "3", "2"),
        (r"3 \text{ squared}", r"3 \text{ squared}", "3"),
        (r"3\,\text{squared}", r"3 \text{ squared}", "3"),
        (r"\frac{4}{2}\binom{4}{2}", "12", "8"),
        (r"3\,4", "3, 4", "7"),
        (r"1\ 2", "1, 2", "3"),
        (r"(1, 2)\ (3, 4)", "(1,2), (3,4)", "(1,2)"),
        (r"2\ 1/3", r"\frac{7}{3}", r"\frac{2}{3}"),
        ("2[3]", "6", "5"),
        ("(1,2) (3,4)", "(3,4), (1,2)", "(1,2)"),
        (r"2:4:7", "4:8:14", "2:7:4"),
        (r"3:30", "3:30", "1:10"),
        (r"101_{2}", "101_2", "101_3"),
        ("2π", r"2\pi", "2"),
        ("√(n+1)", r"\sqrt{n+1}", r"\sqrt{n}+1"),
        ("√12", r"2\sqrt{3}", "2"),
        ("10⁻³", "0.001", "10"),
        ("2^10", "1024", "0"),
        ("2^(n-1)", "2^{n-1}", "2^n-1"),
        ("3*sqrt(5)", r"3\sqrt{5}", "15"),
        ("2½", "2.5", "1"),
        ("-1 1/4", "-1.25", r"\frac{11}{4}"),
        (r"f(n) = n^2 \quad \forall n \in \mathbb{N}", "f(n)=n^2", "f(n)=n"),
        (r"f(x)=2x \text{ for every real } x", "f(x)=2x", "f(x)=x"),
        (r"1 \qquad \text{or} \qquad 5", "5, 1", "5"),
        (r"\begin{gathered} 2 \\ 9 \end{gathered}", "2, 9", "9"),
        (r"120", r"5! = 120", "5"),
        (r"\sqrt{2}", r"\sqrt{2} \approx 1.414", "2"),
        (r"12.25\%", "12.25", "12"),
        (r"-1 \le x < 4", "[-1, 4)", "(-1, 4)"),
        (r"x > 3", r"(3, \infty)", "3"),
        (r"2, 4, \cdots, 2n", r"2,4,\dots,2n", r"2,4,\dots,n"),
        (r"\begin{bmatrix} 1 \\ 2 \end{bmatrix}", "(1, 2)", "(2, 1)"),
    ],
)
def test_a_box_is_read_as_it_is_meant(boxed, right, wrong):
    text = rf"So it is $\boxed{{{boxed}}}$."
    assert maths(text, right) is True
    assert maths(text, wrong) is False


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"Thus $n_1=\boxed{4}$, $n_2=\boxed{7}$.", "4, 7", "7"),
        ("The probability is **7/36**.", r"\frac{7}{36}", "7"),
        ("The answer is n**2", "n^2", "2n"),
        ("The answer is 2**n.", "2^n", "2n"),
        ("The answer is **2n**.", "2n", "2^n"),
        ("The answer is **2**n**.", "2^n", "2n"),
        ("The answer is **2**x + 1.", "2x+1", "2^x+1"),
        ("The answer is **5**cm.", "5", "5^c"),
        ("**Answer: 3^4**", "81", "3"),
        ("We tried 8 and 9.\n\n**Final answer:** __15__ ways, in 2 groups.", "15", "2"),
        ("The side is 4√2 cm.", r"4\sqrt{2}", "4"),
        ("The sum comes to 2²⁰.", "2^{20}", "2"),
        ("The curve is y = x^2 - 5.", "y=x^2-5", "5"),
        ("The answer is [12].", "12", "1"),
        ("She pays $18 and keeps $4.", "4", "18"),
        ("In all she has 3 + 4 = 7 apples.", "7", "3"),
        ("It costs 1,250 dollars.", "1250", "250"),
        ("The answer is 5 million.", "5000000", "5"),
        ("So the point is (2, -3).", "(2,-3)", "-3"),
        ("The answer is 2 or 5.", "2, 5", "2"),
        (r"We find $\frac{3}{4}$ by Lemma 2.", "0.75", "2"),
        ("答案是42。", "42", "4"),
    ],
)
def test_an_answer_without_a_box_is_read_whole(text, right, wrong):
    assert maths(text, right) is True
    assert maths(text, wrong) is False


@pytest.mark.parametrize(
    "text", ["I am unable to get past 9.", "See equation 9.", "We got 9 terms, but I cannot go on."]
)
def test_a_stray_number_is_no_answer(text):
    assert maths(text, "9") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The answer is (B). Had the gas been ideal, the answer would be (C).", "B"),
        ("The answer is (B). Wait, that is off. The answer would be (C).", "C"),
        ("The cause is adverse possession (D).", "D"),
        ("The answer is 5 joules (J).", None),
        ("We need the force (F), which is unknown.", None),
        ("P(A) is unknown.", None),
        ("Neither (A) nor (B) fits; the answer is most probably going to be (E).", "E"),
        ("(A) is small.\n(B) is large.\n(C) is odd.\nSo the largest is (B).", "B"),
        (r"$\boxed{3 \times 4 = 12 \text{ (E)}}$", "E"),
        ("The answer is (B) Wages or (D) Rent.", None),
        ("The answer is (B) Wages and salaries.", "B"),
        ("The answer is (C), (D) and (E) being too large.", "C"),
        ("Die Antwort lautet (G).", "G"),
        ("La réponse est B.", "B"),
        ("答案：D", "D"),
        ("Ответ: (E)", "E"),
        (r"The answer is (A), as $\boxed{E \ge 3}$.", "A"),
        ("The answer isn't (A), it's (F).", "F"),
        ("The answer is not (A).", None),
    ],
)
def test_the_chosen_letter_is_found_or_none_is(text, expected):
    assert grade("mmlu_pro", text, gold="A", n_options=10, rule="careful").prediction == expected


@pytest.mark.parametrize(
    ("text", "gold", "right"),
    [
        ("It is a strawberry.", "Strawberries", True),
        ("It was Adam.", "Adams", False),
        ("It is a honey bee.", "Honeybee", True),
        ("He wanted to go.", "Togo", False),
        ("It has 12 sides.", "Twelve", True),
        ("There are twenty-one.", "21", True),
        ("There are twenty-seven.", "Seven", False),
        ("One hundred and eighty.", "180", True),
        ("Two hundred thousand three hundred and six.", "200306", True),
        ("Between one hundred and two hundred.", "10200", False),
        ("Between two thousand and three thousand.", "5000", False),
        ("Between two thousand five hundred and three thousand.", "2000", False),
        ("Two hundred thousand and two hundred and fifty thousand.", "200200", False),
        ("He is the one who won.", "1", False),
        ("Only one.", "1", True),
        ("It is \u201340.", "-40", True),
        ("It ran 1914\u20131918.", "1918", True),
        ("A note of B.", "A", False),
        ("It is a B.", "A", False),
    ],
)
def test_a_short_answer_may_be_spelt_otherwise(text, gold, right):
    assert grade("triviaqa", text, gold=gold, rule="careful").correct is right


@pytest.mark.parametrize(
    ("question", "text", "golds", "right"),
    [
        ("Who wrote Moby Dick?", "Moby Dick is by Poe.", ["Melville", "moby dick"], False),
        ("Who lies in Grant's Tomb?", "Lincoln lies in Grant's Tomb.", ["Grant"], False),
        ("Who lies in Grant's Tomb?", "Ulysses Grant.", ["Grant"], True),
        ("Is it iron, tin or lead?", "It is iron.", ["Fe", "iron"], True),
        ("Which of these is a gas: tin, neon, lead?", "Neon is a gas.", ["Ne", "neon"], True),
        ("Is Mars or Venus hotter?", "Of Mars or Venus, Mars.", ["Venus"], None),
        ("True or false: bats are blind?", "False.", ["False"], True),
    ],
)
def test_an_echo_of_the_question_is_no_evidence(question, text, golds, right):
    arguments = {"gold": golds[0], "aliases": golds[1:], "question": question}
    assert grade("triviaqa", text, rule="careful", **arguments).correct is right
    assert grade("triviaqa", text, rule="paper", **arguments).correct


def test_the_paper_rule_shows_its_prediction_as_written():
    written = r"2 \binom{100}{50} + 1"
    verdict = grade("omni_math", rf"$\boxed{{{written}}}$", gold="1", rule="paper")
    assert verdict.prediction == written


def short(text, gold):
    return grade("triviaqa", text, gold=gold, rule="careful").correct


@pytest.mark.parametrize(
    "line", (TESTS / "fixtures/field/grading.jsonl").read_text(encoding="utf-8").splitlines()
)
def test_each_case_from_the_field_gets_its_verdict(line):
    case = json.loads(line)
    verdict = grade(case["benchmark"], case["answer_text"], gold=case["gold"], rule="careful")
    assert verdict.correct is case["careful"]["correct"]


@pytest.mark.parametrize(
    ("spellings", "others"),
    [
        (
            ["Henry VIII", "henry viii", "Henry the Eighth", "Henry 8", "Henry the 8th", "Henry Ⅷ"],
            ["Henry VII", "Henry the Seventh", "Henry 18", "Henry the Eighteenth", "Edward 8"],
        ),
        (["Elizabeth I", "Elizabeth the first", "Elizabeth 1st"], ["Elizabeth II", "Elizabeth 2"]),
        (["John XXIII", "John the Twenty-Third", "John 23"], ["John XX", "John the Third"]),
        (["John XX", "John the Twentieth"], ["John the twenty first", "John XXI"]),
        (["Louis XIV of France", "Louis the fourteenth of France"], ["Louis XVI of France"]),
        (["Charles X", "Charles the Tenth"], ["Charles IX", "Charles the 11th"]),
        (
            ["World War II", "World War 2", "World War Two", "WWII", "WW2", "Second World War"],
            ["World War I", "World War One", "WW1", "First World War", "World War III"],
        ),
        (["Super Bowl XLVIII", "Super Bowl 48", "Super Bowl forty-eight"], ["Super Bowl XLVII"]),
        (
            ["J. R. R. Tolkien", "J.R.R. Tolkien", "JRR Tolkien", "j r r tolkien", "J.R.R.Tolkien"],
            ["JR Tolkien", "J. R. Tolkien", "CJR Tolkien"],
        ),
        (["George R. R. Martin", "George RR Martin", "George R.R. Martin"], ["George JR Martin"]),
        (["C. S. Lewis", "CS Lewis", "C S Lewis"], ["SC Lewis", "C. D. Lewis"]),
        (["A. N. Wilson", "AN Wilson", "A N Wilson"], ["Woodrow Wilson", "an old Wilson"]),
        (["U. S. A.", "USA", "U.S.A."], ["U. S. B."]),
    ],
)
def test_a_name_is_the_same_in_each_spelling_and_no_other_is(spellings, others):
    for gold in spellings:
        assert [name for name in spellings if not short(f"It was {name}.", gold)] == [], gold
        assert [name for name in others if short(f"It was {name}.", gold)] == [], gold
        assert [name for name in others if short(f"It was {gold}.", name)] == [], gold


@pytest.mark.parametrize(
    ("text", "gold", "right"),
    [
        ("Henry the eighth founded it.", "Henry VIII", True),
        ("It is a J. K. Rowling book.", "JK Rowling", True),
        ("It is 8.", "VIII", False),
        ("Henry VIII", "8", False),
        ("It was Henry, 8 years later.", "Henry VIII", False),
        ("They gave Henry 8,000 men.", "Henry VIII", False),
        ("They gave Henry five hundred men.", "Henry V", False),
        ("Henry first married Anne.", "Henry I", False),
        ("That made Henry the second son to rule.", "Henry II", False),
        ("That made Henry one of them.", "Henry I", False),
        ("Mary I think.", "Mary the First", False),
        ("It was Elizabeth I. I hope this helps!", "Elizabeth II", False),
        ("It was George V. I believe he reigned from 1910.", "George VI", False),
        ("It was Mr. James Joyce.", "M. R. James", False),
        ("It was Charles two years later.", "Charles II", False),
        ("It is on chromosome 10.", "Chromosome X", False),
        ("Rocky v Drago", "Rocky 5", False),
        ("King Henry the eighth broke with Rome.", "Henry VIII", True),
        ("Malcolm 10", "Malcolm X", False),
        ("Vitamin 100", "Vitamin C", False),
        ("Jet 51", "Jet Li", False),
        ("Tell us.", "U. S.", False),
        ("A. L. Smith", "Al", False),
        ("Harold Wilson", "A. N. Wilson", False),
    ],
)
def test_a_number_or_letter_beside_a_name_need_not_belong_to_it(text, gold, right):
    assert short(text, gold) is right


@pytest.mark.parametrize(
    ("boxed", "gold", "right"),
    [
        (r"f(x)=x+c \quad (c \in \mathbb{R})", "f(x)=c+x", True),
        (r"f(x)=cx^2 \left(c \in \mathbb R\right)", "f(x)=cx^2", True),
        (r"f(x)=cx \text{ for some constant } c", "f(x)=cx", True),
        (r"f(x)=ax+b \text{ for some real numbers } a \text{ and } b", "f(x)=ax+b", True),
        (r"f(x)=ax, \text{ where $a$ is a real constant}", "f(x)=ax", True),
        (r"f(x)=ax+b \text{ with } a \neq 0,\; b \in \mathbb{R}", "f(x)=ax+b", True),
        (r"x = 2k\pi,\ k \in \mathbb{Z}", r"x=2\pi k", True),
        (r"(k, 2k), \; k \in \mathbb{Z}_{>0}", "(k,2k)", True),
        (r"a_n = 2^n, n \ge 1", "a_n=2^n", True),
        (r"f(x)=\lambda x; \lambda ∈ " "\u211d", r"f(x)=\lambda x", True),
        (r"f(x)=cx", r"f(x)=cx, c \in \mathbb{R}", True),
        (r"f(x)=cx, c \in \mathbb{R}", r"$f(x)=cx$ for some $c \in \mathbb{R}$", True),
        (r"3k \text{ for a positive integer } k", r"3k, k \in \mathbb{N}", True),
        (r"f(x)=cx, c \geq 0", r"f(x)=cx \text{ where } c \ge 0", True),
        (r"P(x)=ax^3+b,\ a,b\in\mathbb{R}", "P(x)=ax^2+b", False),
        (r"P(x)=ax^2,\ a\in\mathbb{R}", "P(x)=ax^2+b", False),
        (r"P(x)=ax^2+b,\ a=1", "P(x)=ax^2+b", False),
        (r"f(x)=cx, c \in \{0, 1\}", "f(x)=cx", False),
        (r"f(x)=cx, c \in \mathbb{R}, f(x)=1", "f(x)=cx", False),
        (r"f(x)=cx, c \in \mathbb{Z}", r"f(x)=cx, c \in \mathbb{R}", False),
        (r"f(x)=cx, c > 0", r"f(x)=cx, c \in \mathbb{R}", False),
        (r"f(x)=cx", r"f(x)=cx, c > 0", False),
        (r"f(x)=cx, c \ge 0", r"f(x)=cx, c > 0", False),
        (r"y=2x, x > 0", "y=2x", False),
        (r"n=2^k, k\in\mathbb{Z}_{\ge 2}", r"n=2^k, k\in\mathbb{Z}_{\ge 3}", False),
        (r"n=2^k, k\in\mathbb{Z}_{\ge 2}", r"n=2^k, k\ge 2", True),
        (r"n=3k, k\in\mathbb{Z}_{odd}", r"n=3k, k\in\mathbb{Z}", False),
        (r"f(x)=cx, c\in\mathbb{R}_{\le 0}", r"f(x)=cx, c\in\mathbb{R}", False),
        (r"a < 5, a > 0", "a < 5", False),
        (r"3, n \ge 5", "3", False),
        (r"f(x)=cx, c\in\mathbb{R}, f(x)=1", "f(x)=cx, f(x)=1", True),
        (r"f(x)=x+c \text{ where } c\in\mathbb{R} \text{ or } f(x)=0", "f(x)=0, f(x)=x+c", True),
        (r"f(x)=1, f(x)=cx, c>0", "f(x)=cx, c>0, f(x)=1", True),
        (r"f(x)=cx, c\in\mathbb{R}, f(x)=2", "f(x)=cx, f(x)=1", False),
        (r"f(x)=cx, c<0, f(x)=1", "f(x)=cx, c>0, f(x)=1", False),
        (r"f(x)=cx, f(x)=1", "f(x)=cx, c>0, f(x)=1", False),
        (r"f(x)=cx, c>0, f(x)=c", "f(x)=cx, f(x)=c, c>0", False),
    ],
)
def test_a_formula_may_be_followed_by_its_parameters_domain(boxed, gold, right):
    assert maths(rf"$\boxed{{{boxed}}}$", gold) is right


def test_an_answer_without_a_box_may_end_on_a_domain():
    text = r"So the solutions are $f(x) = x + c$, where $c \in \mathbb{R}$."
    assert maths(text, "f(x)=x+c") is True
    assert maths(text, "f(x)=cx") is False


@pytest.mark.slow
@pytest.mark.parametrize("space", ["\u00a0", "\u2009", "\u202f", "\u3000"])
@pytest.mark.parametrize(
    ("benchmark", "text", "right", "wrong"),
    [
        ("omni_math", "The answer is 42 cm.", "42", "4"),
        ("omni_math", "It takes 3 steps, so the answer is 10 000.", "10000", "0"),
        ("omni_math", "So x = 2 1/2", "2.5", "0.5"),
        ("omni_math", r"Hence \boxed{42 \text{ cm}}", "42", "4"),
        ("mmlu_pro", "The answer is B because A is false.", "B", "A"),
        ("triviaqa", "It was New York, in 1 000 cases.", "New York", "Boston"),
    ],
)
def test_any_kind_of_space_is_read_as_a_space(space, benchmark, text, right, wrong):
    n_options = 4 if benchmark == "mmlu_pro" else None
    text = text.replace(" ", space)
    assert grade(benchmark, text, gold=right, rule="careful", n_options=n_options).correct is True
    assert grade(benchmark, text, gold=wrong, rule="careful", n_options=n_options).correct is False
