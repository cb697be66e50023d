"""One name stands for one thing."""

import collections
import re
from pathlib import Path

import tensortap as tt


def test_no_two_modules_offer_a_class_of_the_same_name():
    texts = (path.read_text() for path in Path(tt.__file__).parent.rglob("*.py"))
    names = (x for text in texts for x in re.findall(r"^class ([A-Z]\w*)", text, re.MULTILINE))
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []
