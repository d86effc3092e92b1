import numpy as np
import pytest

import basinscope
from basinscope.analysis.algorithms.communities.keywords import extract_keywords
from tests.analysis.test_probe import import_store


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["मेरा खाता बंद", "नया खाता खोलें"], ["खाता"]),
        (["என் கணக்கு", "புதிய கணக்கு"], ["கணக்கு"]),
        (["الحِساب مغلق", "افتح الحِساب"], ["الحِساب"]),
        (["我的账户", "开账户吧"], ["账户"]),
        (["ฉันมีน้ำตา", "น้ำตาไหล"], ["ตา", "น้ำต"]),
        (["CAFÉ noir", "l\u2019autre cafe\u0301"], ["café"]),
        (["I didn\u2019t get the card's PIN, I've none", "They didn't send a card, I've asked"], ["card"]),
    ],
)
def test_keywords_are_words_in_any_script(texts, expected):
    assert extract_keywords([*texts, "zebra"], np.array([0, 0, 1]), np.zeros(3), 2) == [expected, ["zebra"]]


def test_texts_without_words_have_no_keywords():
    for texts in ["", " "], ["?", "the"]:
        assert extract_keywords(texts, np.arange(2), np.zeros(2), 2) == [[], []]


def test_text_baseline_distinguishes_words_of_the_same_letters(tmp_path):
    labels = np.arange(40) % 2
    texts = [f"{['माला', 'लामा'][label]} n{row}" for row, label in enumerate(labels)]
    store = import_store(tmp_path, np.random.default_rng(0).normal(size=(40, 4)), text=texts, label=labels)
    assert basinscope.analyze_probe(store, "label").summary["text_baseline"] == 1
