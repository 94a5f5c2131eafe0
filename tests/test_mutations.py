"""The mutations take minutes and run last, so a change that outdates one is named here."""

import pytest

from scripts.mutations import MUTATIONS, ROOT


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda each: each.what)
def test_a_mutation_still_has_its_line_and_its_tests(mutation):
    assert (ROOT / "monitor/mlflow_conformal" / mutation.file).read_text().count(mutation.sound) == 1
    assert (ROOT / mutation.tests).exists()
