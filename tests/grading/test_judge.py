"""What a chat judge's reply comes to, and what an entailment judge is asked and accepts."""

import csv
import json
from types import SimpleNamespace

import pytest
import torch
from places import TESTS
from stub_server import Stub, completion

from lm_eval_uspace import grade
from lm_eval_uspace.grading import judge, judge_protocol, model_judges
from lm_eval_uspace.grading.verdict import Gold

FIELD = TESTS / "fixtures/field"
REPLIES = json.loads((FIELD / "judge_verdict_last.replies.json").read_text(encoding="utf-8"))


def field_answers():
    with (FIELD / "judge_verdict_last.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    lines = (FIELD / "judge_verdict_last.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [json.loads(x)["response"]["body"]["choices"][0]["message"]["content"] for x in lines]
    return [
        (text, Gold("short", [row["answer"]], None, row["question"]))
        for text, row in zip(texts, rows, strict=True)
    ]


def test_a_judge_on_a_server_may_explain_first():
    def reply(body):
        asked = body["messages"][0]["content"]
        return completion([text for question, text in REPLIES.items() if question in asked])

    with Stub(reply) as stub:
        verdicts = judge.judge_all(field_answers(), f"base_url={stub.url},model=explains")
    assert [verdict.correct for verdict in verdicts] == [True, False, True, False, False]


def test_a_local_judge_may_explain_first(thinker, monkeypatch):
    monkeypatch.setattr(model_judges.ChatJudge, "reply", lambda _, doubt: REPLIES[doubt.question])
    verdicts = judge.judge_all(field_answers(), str(thinker))
    assert [verdict.correct for verdict in verdicts] == [True, False, True, False, False]


def test_a_reply_that_a_server_cut_short_is_no_verdict():
    with Stub(lambda _: completion(["Yes, the candidate names"], finish="length")) as stub:
        name = f"base_url={stub.url},model=cut"
        verdict = grade("triviaqa", "Rome", gold="Oslo", rule="judge", judge=name)
    assert verdict.correct is None
    assert verdict.problem == judge.JUDGE_FAILED


@pytest.mark.parametrize(
    ("reply", "correct"),
    [
        ("Yes, it names a city. It is another one.\nVerdict: No", False),
        ("Yes, it names a city." + " Let me think." * 300, None),
    ],
    ids=["whole", "cut short"],
)
def test_a_local_reply_is_read_to_its_end_or_not_at_all(thinker, monkeypatch, reply, correct):
    tokenizer, model = model_judges.open_judge(str(thinker)).loaded
    ids = torch.tensor([tokenizer.encode(reply, add_special_tokens=False)])

    def generate(input_ids, max_new_tokens, **_):
        return torch.cat([input_ids, ids[:, :max_new_tokens]], dim=1)

    monkeypatch.setattr(model, "generate", generate)
    verdict = grade("triviaqa", "Rome", gold="Oslo", rule="judge", judge=str(thinker))
    assert verdict.correct is correct


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("Yes", True),
        (" no.\n", False),
        ("**Yes**.", True),
        ("Yes it does.", True),
        ("Yes, it says the same in different words.", True),
        ("Yes. The spelling is unusual, but it is the same city.", True),
        ("No, it", False),
        ("No - the correct answer is Oslo.", False),
        ("No, the candidate says Rome, but the reference is Oslo.", False),
        ("No, they are not the same.", False),
        ("Both name one man.\n\nYes", True),
        ("Yes and no. On balance, the answer is no.", False),
        ("No, wait, yes.", True),
        ("Yes, it names a capital. Verdict: No  \nThe reference is another city.", False),
        ("Yes, it names a capital. Verdict: No \u274c", False),
        ("Yes, both are cities. Verdict: False", False),
        ("Yes, it names a capital. Verdict: Not a match", False),
        ("Yes, it names a capital. Verdict: No match", False),
        ("No, not word for word. Verdict: correct", True),
        ("Yes, it names a capital. Verdict: rejected", None),
        ("Yes, it names a capital. Match: No. Sorry.", None),
        ("Yes, it names a capital. The answer must be no, then.", None),
        ("Yes. Conclusion: no difference.", True),
        ("No doubt it is right. **Verdict:** YES", True),
        ("### Verdict\nNo", False),
        ('{"reason": "Yes, a city, but another.", "verdict": "no"}', False),
        (r"It is another city: $\boxed{\text{No}}$", False),
        ("Does the candidate give the reference answer? Yes.", True),
        ("<think>Yes, maybe. Verdict: yes</think>\n\nNo", False),
        ("Verdict: No\nReference answer: yes", None),
        ("", None),
        ("Nothing", None),
        ("No name is shared.", None),
        ("No. 10 is in Downing Street.", None),
        ("No-one could tell.", None),
        ("Yes or no?", None),
        ("Yes/No", None),
        ("Yes\nNo", None),
        ("Yes, the candidate names a Spanish city, but it is a different one.", None),
        ("Yes, the candidate is wrong.", None),
        ("No, but it is the same man.", None),
        ("Do they differ? Yes.", None),
        ("The candidate's answer is yes.", None),
        ("If Blair is Orwell, the answer is yes.", None),
        ("I cannot say yes.", None),
        ("Answer: Yes. However, that is another king.", None),
        ("<think>Yes, it seems so.", None),
    ],
)
def test_a_reply_gives_its_last_clear_verdict_or_none(reply, verdict):
    assert judge_protocol.read_judge_response(reply)[0] is verdict


def test_a_no_that_calls_the_statement_correct_is_no_verdict():
    assert judge_protocol.read_judge_response("No. The statement is correct.")[0] is None
    assert judge_protocol.read_judge_response("No. It isn't the same.")[0] is False


@pytest.fixture
def entailment(monkeypatch):
    """Stands in for the model, which finds every pair entailed with the same `chance`."""
    model = SimpleNamespace(chance=1.0, asked=[])

    def probabilities(pairs):
        model.asked += pairs
        return [(model.chance, 0.0)] * len(pairs)

    made = model_judges.EntailmentJudge(SimpleNamespace(identity={"model": "m", "version": "1"}))
    made.entailment = SimpleNamespace(probabilities=probabilities)
    monkeypatch.setattr(model_judges, "open_judge", lambda _: made)
    return model


def judged(question, text, *golds):
    return judge.judge_one(text, Gold("short", list(golds), None, question)).correct


@pytest.mark.parametrize(
    ("question", "text", "golds"),
    [
        ("Who scored most?", "It was Jack Charlton.", ["Bobby Charlton"]),
        ("Who wrote it?", "George Eliot", ["George Orwell"]),
        ("Which king?", "Henry the Seventh", ["Henry VIII"]),
        ("When was it?", "In Stockholm, in 1956.", ["1912, in Stockholm"]),
        ("Who directed Alien?", "Alien was directed by John Madden.", ["Ridley Scott"]),
        ("Which myth names it?", "It is a mythology that names it.", ["Typhon mythology"]),
        (
            "Who mines most copper?",
            "The United States mines most copper.",
            ["Chile", "State of Chile", "Name of Chile"],
        ),
        (
            "What country has the most Muslims?",
            "The country with the most Muslims in the world is Morocco.",
            ["Indonesia", "world s most populous muslim nation"],
        ),
    ],
)
def test_a_rival_an_echo_or_a_junk_alias_is_wrong_unread(entailment, question, text, golds):
    assert judged(question, text, *golds) is False
    assert entailment.asked == []


@pytest.mark.parametrize(
    ("text", "golds", "claimed", "least"),
    [
        ("It was Orwell.", ["Eric Blair", "George Orwell"], "George Orwell", 0.5),
        ("Reginald J. Mitchell", ["Reginald Mitchell"], "Reginald Mitchell", 0.5),
        ("Red, green and blue.", ["Red, Blue and Green"], "Red, Blue and Green", 0.5),
        ("It is the César Award.", ["Caesar"], "Caesar", 0.5),
        ("Lisbon is not it.", ["Lisbon"], "Lisbon", 0.5),
        ("He was a physician.", ["doctor"], "doctor", 0.9),
    ],
)
def test_the_model_reads_one_gold_and_must_be_surer_of_a_synonym(
    entailment, text, golds, claimed, least
):
    for chance, right in ((least, True), (least - 0.01, False)):
        entailment.chance, entailment.asked = chance, []
        assert judged("Which?", text, *golds) is right
        assert [claim for _, claim in entailment.asked] == [f"The answer is {claimed}."]


def test_the_no_of_a_number_is_no_denial(entailment):
    assert judged("Who had the hit?", "Exile had a No. 1 with it.", "Exile")
    assert entailment.asked == []


@pytest.mark.parametrize(
    ("question", "text", "gold", "correct"),
    [
        ("독일의 수도는?", "모르겠습니다.", "베를린", False),
        ("What is the capital of Germany?", "Не знаю.", "Berlin", False),
        ("独の首都は?", "Paris", "ベルリン", False),
        ("독일의 수도는?", "베를린입니다.", "베를린", True),
        ("독일의 수도는?", "본 또는 베를린입니다.", "베를린", None),
    ],
)
def test_the_default_judge_leaves_another_script_to_the_string_rule(
    entailment, question, text, gold, correct
):
    assert judged(question, text, gold) is correct
    assert entailment.asked == []


def test_a_named_judge_reads_any_script(entailment):
    gold = Gold("short", ["베를린"], None, "독일의 수도는?")
    assert judge.judge_one("본 또는 베를린입니다.", gold, "multilingual").correct is True


def test_the_default_judge_may_reject_a_hedge_but_not_accept_it(entailment):
    assert judged("Which city?", "Lisbon or Porto.", "Lisbon") is None
    entailment.chance = 0.1
    assert judged("Which city?", "Lisbon or Porto.", "Lisbon") is False


def test_a_sure_verdict_is_not_asked_about(entailment):
    assert judged("Which city?", "It is not Lisbon.", "Lisbon") is False
    assert judged("Is 51 prime?", "Yes, it has no factors.", "no") is False
    assert entailment.asked == []


def test_an_entailment_judge_is_not_shown_a_pasted_passage(entailment):
    judged("George Orwell wrote it in 1948. Who wrote it?", "Orwell did.", "George Orwell")
    assert [premise for premise, _ in entailment.asked] == [
        "Question: Who wrote it? Answer: Orwell did."
    ]


def test_a_chat_judge_is_shown_the_passage_and_settles_an_undecided_answer():
    prompts = []

    def reply(body):
        prompts.append(body["messages"][0]["content"])
        return completion(["Yes"])

    shown = {"question": "Is it shut?", "context": "The shop closed at noon."}
    with Stub(reply) as stub:
        name = f"base_url={stub.url},model=reads"
        verdict = grade("triviaqa", "It is shut.", gold="yes", rule="judge", judge=name, **shown)
    assert verdict.correct is True
    assert prompts[-1].startswith("Context: The shop closed at noon.\n\nQuestion: Is it shut?")


def test_equal_answers_are_read_once(entailment):
    verdicts = judge.judge_all([("Orwell", Gold("short", ["George Orwell"], None, "Who?"))] * 3)
    assert [verdict.correct for verdict in verdicts] == [True] * 3
    assert len(entailment.asked) == 1
