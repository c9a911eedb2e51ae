"""A formula's version changes with every part of a user's class that can change its values."""

import runpy

import pytest

from lm_eval_uspace.scores.formula_version import FormulaHasher

SOURCE = """
from dataclasses import dataclass
from functools import cached_property

class Base:
    def inherited(self):
        return 101

class Weights(Base):
    def __init__(self):
        self.start = 102

    def __getitem__(self, index):
        return 103

    @property
    def plain(self):
        return 104

    @cached_property
    def cached(self):
        return 105

    @classmethod
    def of_class(cls):
        return 106

    @staticmethod
    def static():
        return 107

@dataclass
class Options:
    scale: int = 108

    def __post_init__(self):
        self.shift = 109

def formula(trace):
    return Weights()[0] * Options().scale
"""


def version(source, path):
    path.write_text(source)
    return FormulaHasher(runpy.run_path(str(path))["formula"]).version()


@pytest.mark.parametrize("constant", range(101, 110))
def test_an_edit_anywhere_in_a_class_changes_the_version(constant, tmp_path):
    edited = SOURCE.replace(str(constant), "0")
    assert version(edited, tmp_path / "edited.py") != version(SOURCE, tmp_path / "first.py")


def test_comments_and_annotations_in_a_class_do_not_change_the_version(tmp_path):
    edited = SOURCE.replace("scale: int", "# A comment.\n    scale: float")
    assert version(edited, tmp_path / "edited.py") == version(SOURCE, tmp_path / "first.py")
