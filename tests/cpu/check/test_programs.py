"""The programs for `safe-modules check` in which no device matters."""

import pytest

from scenarios.check.programs import assert_finds_what_is_expected, programs


@pytest.mark.slow
@pytest.mark.parametrize(("file", "name", "expected"), [each for each in programs() if not each.values[2].on_devices])
def test_it_finds_what_is_there_and_nothing_else(file, name, expected, tmp_path):
    assert_finds_what_is_expected(file, name, expected, "cpu", tmp_path)
