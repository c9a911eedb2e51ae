"""Grading answers in Korean, Chinese and Japanese. The cases here are model-written."""

import gzip
import json
import random
from collections import Counter

import pytest
from made_runs import Report
from places import TESTS
from reference_data import reference_file
from sources.test_files import imported

from lm_eval_uspace import grade
from lm_eval_uspace.matching.cjk_numbers import with_numerals_as_digits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("korean_particle", [1, 1, 1, 1, 0]),
        ("kana_voicing", [0, 0, 1]),
        ("myriad_number", [1, 1, 0]),
        ("cjk_letter_phrase", [1, 1]),
    ],
)
def test_imported_answers_from_the_field_get_their_verdicts(kind, expected, tmp_path):
    folder = TESTS / "fixtures/field" / kind
    metadata = json.dumps({"file": str(folder / "q.csv")})
    task = ["--tasks", "uspace_custom", "--metadata", metadata]
    assert imported(folder / "out.jsonl", tmp_path / "runs", *task) == 0
    rows = Report(tmp_path / "report", tmp_path / "runs").rows("items")
    assert [float(row["correct"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("서울이에요.", "서울", True),
        ("서울이었습니다.", "서울", True),
        ("도쿄예요.", "도쿄", True),
        ("도쿄였다.", "도쿄", True),
        ("인도에서는 흔합니다.", "인도", True),
        ("인도라고 합니다.", "인도", True),
        ("학생들에게도 주었다.", "학생", True),
        ("세종 대왕께서 만드셨습니다.", "세종대왕", True),
        ("세종대왕입니다.", "세종 대왕", True),
        ("광합성합니다.", "광합성", True),
        ("인도네시아입니다.", "인도", False),
        ("인도양입니다.", "인도", False),
        ("서인도입니다.", "인도", False),
        ("사과입니다.", "사", False),
        ("금요일입니다.", "금", False),
        ("철도입니다.", "철", False),
        ("고양이가 먹습니다.", "고양", False),
        ("세종대왕이십니다.", "세종대왕", True),
        ("금성입니다.", "금", False),
        ("은하입니다.", "은", False),
        ("말입니다.", "마", False),
        ("バスです。", "バス", True),
        ("ﾊﾞｽです。", "バス", True),
        ("ハ\u3099スです。", "バス", True),
        ("バスです。", "ハス", False),
        ("パンダです。", "パン", False),
        ("インドネシアです。", "インド", False),
        ("レオナルドダヴィンチです。", "レオナルド・ダ・ヴィンチ", True),
        ("3만 명입니다.", "30000", True),
        ("30,000원입니다.", "3만 원", True),
        ("삼만 원입니다.", "30000", True),
        ("3만 명입니다.", "3", False),
        ("3만 5천 명입니다.", "3만", False),
        ("约1.4亿人。", "140000000", True),
        ("헌법 제3조입니다.", "3", True),
        ("9개입니다.", "9", True),
        ("아홉 개입니다.", "9", True),
        ("九个。", "9", True),
        ("这是一个问题。", "1", False),
        ("9입니다.", "9개", True),
        ("9 개예요.", "9개", True),
        ("19개입니다.", "9개", False),
        ("9일입니다.", "9월", False),
    ],
)
def test_a_short_answer_is_matched_by_whole_words_and_values(text, gold, expected):
    assert grade("triviaqa", text, gold=gold).correct is expected


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("답은 9개입니다.", "9", "8"),
        ("모두 9개입니다.", "9개", "8개"),
        ("정답은 12명입니다. 3명씩 4조입니다.", "12", "4"),
        ("답은 1억 2천만 원입니다.", "120000000", "1"),
        ("답은 **3만** 원입니다.", "3만 원", "3"),
        ("답은 $3$만 원입니다.", "30000", "3"),
        ("답은 3분의 1입니다.", r"\frac{1}{3}", "1"),
        ("답은 3이 아니라 5입니다.", "5", "3"),
        ("답은 7개 이상입니다.", "7 이상", "7"),
        ("답은 2 또는 5입니다.", "2, 5", "2"),
        (r"$\boxed{9개}$", "9", "8"),
        (r"$\boxed{3\text{만 원}}$", "30000", "3"),
        (r"$\boxed{2.5\,\text{万}}$", "25000", "2.5"),
        (r"$\boxed{30000}$", "3만", "3"),
        ("答えは3万5000円です。", "35000", "5000"),
        ("答案是五万。", "50000", "5"),
        ("答案是3千克。", "3", "3000"),
    ],
)
def test_maths_reads_myriads_and_counters(text, right, wrong):
    assert grade("omni_math", text, gold=right).correct is True
    assert grade("omni_math", text, gold=wrong).correct is False


def test_a_random_number_in_myriads_is_read_back():
    generator = random.Random(0)
    for _ in range(300):
        groups = [generator.randrange(1, 10_000) for _ in range(3)]
        value = groups[0] * 10**8 + groups[1] * 10**4 + groups[2]
        for template in ("{}억 {}만{}", "{}億{}万{}", "{}亿{}万{}"):
            assert with_numerals_as_digits(template.format(*groups)) == str(value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("정답은 B입니다.", "B"),
        ("정답: **C** 입니다", "C"),
        ("답은 (D)번입니다.", "D"),
        ("B가 정답입니다.", "B"),
        ("B입니다.", "B"),
        ("답은 A가 아니라 C입니다.", "C"),
        ("A는 틀렸고, 옳은 것은 D이다.", "D"),
        ("정답은 A 또는 B입니다.", None),
        ("비타민 C가 많습니다.", None),
        ("오답은 A입니다.", None),
        ("答案\uff1a\nD", "D"),
        ("答案为B。", "B"),
        ("故选C。", "C"),
        ("选B", "B"),
        ("选项A是错的\uff0c选项B正确。", "B"),
        ("答案不是A\uff0c而是D。", "D"),
        ("答案是A或B。", None),
        ("答案是DNA。", None),
        ("答えはBです。", "B"),
        ("正解は「C」です。", "C"),
        ("Dが正しい。", "D"),
        ("答えはAではなくBです。", "B"),
    ],
)
def test_a_stated_letter_is_read(text, expected):
    assert grade("mmlu_pro", text, gold="A", n_options=4).prediction == expected


@pytest.mark.slow
def test_the_gold_is_found_in_real_sentences_of_every_language():
    with gzip.open(reference_file("languages.jsonl.gz")) as file:
        rows = [json.loads(line) for line in file]
    totals = Counter(row["language"] for row in rows)
    accepted = {"holds_gold": Counter(), "lacks_gold": Counter()}
    for row in rows:
        for column, counts in accepted.items():
            verdict = grade("triviaqa", row[column], gold=row["gold"], question=row["question"])
            counts[row["language"]] += verdict.correct is True
    for language, total in totals.items():
        assert accepted["holds_gold"][language] >= 0.97 * total, language
        assert accepted["lacks_gold"][language] <= 0.01 * total, language


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("一万", "10000"),
        ("一万五千", "15000"),
        ("一百二十个", "120个"),
        ("一九八八年", "1988年"),
        ("一兆二千億", "1200000000000"),
        ("百二十", "120"),
        ("三万零五", "30005"),
        ("三万亿", "3000000000000"),
        ("一万二千亿", "1200000000000"),
        ("1万2000亿", "1200000000000"),
        ("一万二千亿三千万", "1200030000000"),
        ("二百五です", "205です"),
        ("千九百八十八年", "1988年"),
    ],
)
def test_a_han_number_is_read_whole(text, expected):
    assert with_numerals_as_digits(text) == expected


@pytest.mark.parametrize("text", ["一个", "一两个", "万一", "第二十三", "三点五", "三分之二"])
def test_the_end_of_a_han_word_or_number_is_no_number(text):
    assert with_numerals_as_digits(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3만5,000원", "35000원"),
        ("3만 5,000원", "35000원"),
        ("3만12.5", "30012.5"),
        ("3만12345", "3만12345"),
        ("3만, 4만", "30000, 40000"),
    ],
)
def test_the_digits_after_a_scale_are_read_whole(text, expected):
    assert with_numerals_as_digits(text) == expected


@pytest.mark.parametrize("text", ["三万五", "一千二", "两三个", "七八人"])
def test_a_han_number_without_a_single_value_is_left_as_text(text):
    assert with_numerals_as_digits(text) == text


@pytest.mark.parametrize("benchmark", ["triviaqa", "omni_math"])
def test_a_han_number_that_starts_with_one_is_graded_by_its_value(benchmark):
    assert grade(benchmark, "答案是一万五千。", gold="15000").correct is True
    assert grade(benchmark, "答案是一万五千。", gold="5000").correct is False
