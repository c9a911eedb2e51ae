"""Short answers that mention a gold without plainly giving it. The cases are model-written."""

import gzip
import json

import pytest
from places import TESTS
from reference_data import reference_file

from lm_eval_uspace import grade
from lm_eval_uspace.matching.stance import has_denial

OWN_QUESTIONS = [
    json.loads(line)
    for line in (TESTS / "fixtures/field/own_questions.jsonl").read_text("utf-8").splitlines()
]


def correct(question, text, gold, *aliases, **options):
    verdict = grade("triviaqa", text, gold=gold, aliases=aliases, question=question, **options)
    return verdict.correct


@pytest.mark.parametrize("case", OWN_QUESTIONS, ids=lambda case: case["kind"])
def test_a_case_from_the_field_never_gets_the_opposite_verdict(case):
    verdict = correct(case["question"], case["answer_text"], case["gold"], *case["aliases"])
    if case["kind"] in ("date", "korean"):
        assert verdict is case["right"]
    else:
        assert verdict in (case["right"], None)


def test_an_undecided_answer_is_ungraded_and_an_empty_one_is_no_answer():
    undecided = grade("triviaqa", "Sydney or Canberra.", gold="Canberra")
    assert undecided.correct is None
    assert undecided.status == "ungraded"
    assert undecided.is_undecided
    empty = grade("triviaqa", "...", gold="Canberra")
    assert empty.status == "no_answer"
    assert not empty.is_undecided


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It is Canberra, not Sydney.", True),
        ("It is not Sydney but Canberra.", True),
        ("Not Sydney. Canberra.", True),
        ("It isn't Sydney, it's Canberra.", True),
        ("Canberra rather than Sydney.", True),
        ("Many think it is Sydney, but it is Canberra.", True),
        ("It is Canberra, which is not on the coast.", True),
        ("Canberra is not only the capital but also a planned city.", True),
        ("I am not sure, but I think it is Canberra.", True),
        ("Perhaps Canberra?", True),
        ("It might be Canberra.", True),
        ("Canberra. Many guess Sydney or Melbourne.", True),
        ("It is not Canberra.", False),
        ("Sydney, not **Canberra**.", False),
        ("It isn\u2019t Canberra, it is Sydney.", False),
        ("It is not Canberra. Oh, it is Canberra after all.", None),
        ("It is definitely not Canberra.", None),
        ("I don't think it's Canberra.", None),
        ("I do not think that the capital of Australia is Canberra.", None),
        ("Canberra is not the capital; Sydney is.", None),
        ("Canberra isn't.", None),
        ("It is neither Sydney nor Canberra.", None),
        ("Sydney rather than Canberra.", None),
        ("It is no longer Canberra.", None),
        ("Canberra or Sydney", None),
        ("Canberra/Sydney", None),
        ("Canberra (or possibly Sydney)", None),
        ("Canberra, Sydney, or Melbourne.", None),
        ("It could be Sydney, or it could be Canberra.", None),
        ("Maybe Sydney, maybe Canberra.", None),
        ("It may be Canberra, but it could also be Sydney.", None),
        ("Some say Canberra, others Sydney.", None),
        ("Many people believe it is Canberra, but it is Sydney.", None),
        ("It is often thought to be Canberra, but it is Sydney.", None),
        ("Sydney is more important than Canberra.", None),
        ("None other than Canberra.", True),
        ("Either Sydney or the inland city Canberra.", None),
        ("It is Sydney or inland Canberra.", None),
        ("It could be Canberra. It could also be Sydney.", None),
        ("I doubt it is Canberra.", None),
        ("Anything but Canberra.", None),
        ("Is it Canberra? No, Sydney.", None),
        ("Canberra. No wait, Sydney.", None),
        ("캔버라가 아니라 시드니입니다.", False),
        ("시드니가 아니라 캔버라입니다.", True),
        ("캔버라는 아닙니다.", False),
        ("캔버라는 수도가 아닙니다.", None),
        ("시드니 또는 캔버라입니다.", None),
        ("캔버라나 시드니입니다.", None),
        ("시드니나 캔버라 중 하나입니다.", None),
        ("캔버라인지 시드니인지 모르겠습니다.", None),
        ("不是堪培拉\uff0c是悉尼。", False),
        ("不是悉尼\uff0c而是堪培拉。", True),
        ("悉尼或堪培拉。", None),
        ("キャンベラではなくシドニーです。", False),
        ("シドニーではなくキャンベラです。", True),
        ("シドニーかキャンベラです。", None),
    ],
)
def test_a_gold_counts_only_where_it_is_put_forward(text, expected):
    golds = ("Canberra", "캔버라", "堪培拉", "キャンベラ")
    assert correct("What is the capital of Australia?", text, *golds) is expected


@pytest.mark.parametrize(
    ("question", "text", "golds", "expected"),
    [
        ("Who wrote Emma?", "Either Bronte or Jane Austen.", ["Austen"], None),
        ("Who wrote Emma?", "It was not Jane Austen.", ["Austen"], False),
        ("Who said it?", "To be or not to be.", ["To be or not to be"], True),
        ("Which film?", "It is Never Say Never Again.", ["Never Say Never Again"], True),
        ("Which land?", "Myanmar or Burma.", ["Myanmar", "Burma"], True),
        ("Which salt?", "It is known as halite or rock salt.", ["halite"], True),
        ("When?", "In 1773 or earlier.", ["1773"], True),
        ("When?", "In 1773 or 1774.", ["1773"], None),
        ("Which bird cannot fly?", "The kiwi cannot fly.", ["kiwi"], True),
        ("Which bird cannot fly?", "The bird that cannot fly is the kiwi.", ["kiwi"], True),
        ("Which bird cannot fly?", "It is not the kiwi.", ["kiwi"], None),
        ("Which bird cannot fly?", "I don't think it is the kiwi.", ["kiwi"], None),
    ],
)
def test_a_sign_may_belong_to_the_gold_or_to_the_question(question, text, golds, expected):
    assert correct(question, text, *golds) is expected


@pytest.mark.parametrize(
    "question",
    [
        "Which is larger, Mars or Venus?",
        "Which is larger: Venus or Mars?",
        "Is Mars or Venus larger?",
        "Mars or Venus: which is larger?",
        "Which is larger? Mars or Venus",
        "Which is larger, Mars, Venus, or Mercury?",
        "Which of these is larger: Mars, Venus?",
        "Of Mars and Venus, which is larger?",
        "Which is larger, the planet Mars or the planet Venus?",
        "Between Mars and Venus, which one is larger?",
    ],
)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Venus", True),
        ("Venus is the larger planet.", True),
        ("Venus is larger than Mars.", True),
        ("Venus, not Mars.", True),
        ("Mars.", False),
        ("Mars is larger than Venus.", False),
        ("Mars is smaller than Venus.", None),
        ("Mars is not larger than Venus.", None),
        ("Of Mars and Venus, it is Mars.", None),
        ("Mars or Venus.", None),
    ],
)
def test_an_answer_to_a_or_b_must_choose(question, text, expected):
    assert correct(question, text, "Venus") is expected


@pytest.mark.parametrize(
    ("question", "text", "gold", "expected"),
    [
        ("Is iron or lead heavier?", "Iron is heavier.", "iron", True),
        ("Is it iron, tin or lead?", "It is iron, and also lead.", "lead", None),
        ("Who came first, Jane Austen or Mark Twain?", "Twain, then Austen.", "Austen", None),
        ("Who came first, Jane Austen or Mark Twain?", "Jane Austen came first.", "Austen", True),
        ("The Indian Ocean or the Pacific Ocean?", "The Pacific Ocean.", "Pacific Ocean", True),
        ("Which is larger, 9.11 or 9.9?", "9.11 is larger than 9.9.", "9.9", False),
        ("Which is more, 1,000 or 2,000?", "It is 2,000.", "2,000", True),
        ("Which is more, 1,000 or 2,000?", "1,000 beats 2,000.", "2,000", None),
        ("Classify as positive or negative. Review: Dull.", "Negative.", "negative", True),
        ("화성과 금성 중 더 큰 행성은?", "금성입니다.", "금성", True),
        ("화성과 금성 중 더 큰 행성은?", "화성이 금성보다 큽니다.", "금성", None),
        ("火星和金星哪个大\uff1f", "火星比金星大。", "金星", None),
        ("火星と金星ではどちらが大きい\uff1f", "金星です。", "金星", True),
    ],
)
def test_alternatives_are_found_in_other_forms(question, text, gold, expected):
    assert correct(question, text, gold) is expected


@pytest.mark.parametrize(
    ("text", "says_yes"),
    [
        ("Yes", True),
        ("**Yes**, it has no factors.", True),
        ("Yes it is.", True),
        ("Yes 97 is prime", True),
        ("The answer is yes.", True),
        ("That is true.", True),
        ("Yes or no: yes", True),
        ("Answer: No", False),
        ("No, 51 is 3 times 17.", False),
        ("No. 51 is 3 times 17.", False),
        ("No - it has factors.", False),
        ("That is not true.", False),
        ("False, because it has factors.", False),
        ("네, 맞습니다.", True),
        ("아니요.", False),
        ("いいえ、違います。", False),
        ("Yes and no.", None),
        ("Yes or no?", None),
        ("No idea.", None),
        ("No one knows.", None),
        ("No-one knows.", None),
        ("I cannot say yes.", None),
        ("It has no factors.", None),
        ("It is prime.", None),
    ],
)
def test_a_yes_or_no_answer_must_say_exactly_one(text, says_yes):
    says_no = None if says_yes is None else not says_yes
    for gold in ("yes", "Yes.", "TRUE"):
        assert correct("Is it prime?", text, gold) is says_yes
    for gold in ("no", "False"):
        assert correct("Is it prime?", text, gold) is says_no


def test_the_gold_yes_of_an_open_question_is_a_name():
    assert correct("Which band made Fragile?", "The band Yes made it.", "Yes") is True
    assert correct("Which band made Fragile?", "Genesis.", "Yes") is False


def test_a_date_is_the_same_in_each_order_and_no_other_date_is():
    spellings = [
        "14 July 1789",
        "July 14, 1789",
        "1789年 7月 14日",
        "Jul. 14th, 1789",
        "the 14th of July, 1789",
        "the fourteenth of July 1789",
        "1789-07-14",
        "14/07/1789",
        "7/14/1789",
        "1789년 7월 14일",
    ]
    others = ["July 4, 1789", "June 14, 1789", "July 14, 1798", "1789-07-15", "July 1789"]
    for gold in spellings:
        assert [date for date in spellings if not correct("", f"On {date}.", gold)] == [], gold
        assert [date for date in others if correct("", f"On {date}.", gold)] == [], gold
    assert correct("", "On July 14, 1789.", "July 1789") is True
    assert correct("", "On 04/07/1776.", "4 July 1776") is False


PASSAGE = (
    "The bridge at Ardmore was designed by Ilse Varga, a pupil of Tomas Reed. "
    "When the river froze in 1911, work stopped for a year. "
    "Its deck is made of oak or larch, and not of steel. "
    "It opened on 3 May 1914."
)
LAYOUTS = {
    "context": lambda question: {"question": question, "context": PASSAGE},
    "before": lambda question: {"question": f"{PASSAGE} {question}"},
    "lower case": lambda question: {"question": f"{PASSAGE}\n{question.lower()}"},
    "after": lambda question: {"question": f"{question}\n\n{PASSAGE}"},
    "labelled": lambda question: {"question": f"Context: {PASSAGE}\nQuestion: {question}"},
    "instructed": lambda question: {"question": f"Answer briefly.\n{PASSAGE}\n{question}\nAnswer:"},
    "no question mark": lambda question: {"question": f"{question.rstrip('?')}\n{PASSAGE}"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("question", "text", "golds", "expected"),
    [
        ("Who designed the bridge?", "Ilse Varga", ["Ilse Varga"], True),
        ("Who designed the bridge?", "It was designed by Ilse Varga.", ["Ilse Varga"], True),
        ("Who designed the bridge?", "Varga did.", ["Ilse Varga", "Varga"], True),
        ("Who designed the bridge?", PASSAGE.partition(" When")[0], ["Ilse Varga"], True),
        ("Who designed the bridge?", f"Ilse Varga. {PASSAGE}", ["Ilse Varga"], True),
        ("Who designed the bridge?", "Tomas Reed.", ["Ilse Varga"], False),
        ("Who designed the bridge?", "Tomas Reed or Ilse Varga.", ["Ilse Varga"], None),
        ("Who designed the bridge?", PASSAGE, ["Ilse Varga"], None),
        ("Who designed the bridge?", PASSAGE[:-30], ["Ilse Varga"], None),
        ("Who designed the bridge?", f"The text says: {PASSAGE.lower()}", ["Ilse Varga"], None),
        ("When did the river freeze?", "The river froze in 1911.", ["1911"], True),
        ("When did it open?", "It opened on May 3, 1914.", ["3 May 1914"], True),
        ("What may the deck be made of?", "Its deck is made of oak or larch.", ["oak"], True),
        ("Was Varga or Reed the pupil?", "Reed taught Varga.", ["Varga"], None),
        ("Who taught Ilse Varga?", "Nobody taught Ilse Varga.", ["Tomas Reed", "Varga"], False),
    ],
)
def test_an_answer_may_repeat_its_passage_but_not_all_of_it(
    layout, question, text, golds, expected
):
    shown = LAYOUTS[layout](question)
    assert correct(shown.pop("question"), text, *golds, **shown) is expected


def test_a_passage_that_cannot_be_told_from_its_question_is_no_ground_to_reject():
    question = f"Given that {PASSAGE.replace('.', ',')} who designed the bridge?"
    assert correct(question, "It was designed by Ilse Varga.", "Ilse Varga") is None


def test_a_question_in_lower_case_is_told_from_the_sentence_before_it():
    assert correct(f"{PASSAGE} when did it open?", "It opened on 3 May 1914.", "1914") is True


@pytest.mark.slow
def test_few_of_evounas_answers_are_undecided_and_no_more_are_misjudged_than_in_release_0_3():
    with gzip.open(reference_file("evouna_triviaqa.jsonl.gz")) as file:
        rows = [json.loads(line) for line in file]
    pairs = [(correct(row["question"], row["answer"], *row["golds"]), row["human"]) for row in rows]
    n_undecided = pairs.count((None, True)) + pairs.count((None, False))
    assert n_undecided <= 0.03 * len(rows)
    assert pairs.count((True, False)) <= 10
    assert pairs.count((False, True)) <= 394


@pytest.mark.parametrize("text", ["수도가 아닙니다", "수도가 아닐 것이다", "首都ではありません"])
def test_a_polite_denial_is_a_denial(text):
    assert has_denial(text)


def test_the_korean_word_for_or_is_no_denial():
    assert not has_denial("수도는 캔버라입니까, 아니면 시드니입니까?")
