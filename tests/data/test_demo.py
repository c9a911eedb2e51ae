from verdicts import graded

from lm_eval_uspace.data.loading import load_items


def test_the_demo_has_enough_distinct_items_for_length_control_and_needs_no_data(caplog):
    items, item_set = load_items("demo", data_dir="no such folder", file="no such file")
    assert len({item.question for item in items}) == item_set.size >= 300
    assert item_set.left_out == 0
    assert item_set.is_paper is False
    assert caplog.messages == []


def test_each_gold_is_right_and_neither_an_echo_nor_a_refusal_is():
    for item in load_items("demo")[0]:
        for rule in ("paper", "careful"):
            assert graded(item, f"It is {item.gold}.", rule=rule).correct, item.id
            echo = f"{item.prompt} Sorry, I do not know what you are asking about."
            assert graded(item, echo, rule=rule).correct is False, item.id
