"""The proofs run only in `make verify`, but a change that breaks their set-up shows here."""

import pytest

from verify import formal


@pytest.mark.parametrize("name", formal.STATEMENTS)
def test_each_statement_elaborates_with_assertions_and_covers(name):
    design = formal.design(formal.STATEMENTS[name])
    assert 'FLAVOR "assert"' in design
    assert 'FLAVOR "cover"' in design
