"""Any data has a fingerprint, which is the same in every process."""

import pandas as pd
import pytest

from rlhf_reinforce.data import read_rows
from rlhf_reinforce.data.identity import fingerprint


def of(*values, column="extra"):
    return fingerprint(read_rows([{"prompt": "a", column: value} for value in values]), "prompt")


@pytest.mark.parametrize("column", ["extra", "answer"])
@pytest.mark.parametrize("odd", [pd.NaT, pd.NA, "\ud83d", {"when": [pd.NaT]}], ids=ascii)
def test_a_value_that_json_cannot_hold_hides_no_change_beside_it(odd, column):
    assert of(odd, "b", column=column) == of(odd, "b", column=column) != of(odd, "c", column=column)


@pytest.mark.parametrize("column", ["extra", "answer"])
def test_the_order_of_a_set_of_texts_does_not_count(column):
    words = [f"word {number}" for number in range(50)]
    assert of(set(words), column=column) == of(sorted(words, key=repr), column=column)
