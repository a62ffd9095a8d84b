import re

import numpy
import pytest
from harness import GiB, MiB
from hypothesis import given, settings
from hypothesis import strategies as st

from rayquota.errors import SizeError
from rayquota.sizes import format_size, largest_within, parse_size

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=1000)


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("20GiB", 20 * GiB),
        ("20Gi", 20 * GiB),
        ("20GB", 20 * 10**9),
        (" 20 gib\n", 20 * GiB),
        ("20\N{NO-BREAK SPACE}GiB", 20 * GiB),
        ("1.5 GiB", 3 * GiB // 2),
        (".5GiB", GiB // 2),
        ("0.57GB", 570_000_000),
        ("49 140 MiB", 49140 * MiB),
        ("47622258688B", 47622258688),
        ("1048576 bytes", MiB),
        (MiB, MiB),
        (numpy.int64(GiB), GiB),
        (1.5 * GiB, 3 * GiB // 2),
    ],
)
def test_sizes_as_people_write_them(value, size):
    assert parse_size(value) == size


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("20G", "binary or decimal; write '20GiB' or '20GB'$"),
        ("1,500MiB", "'1500MiB' or '1.500MiB'"),
        ("20", "no unit; write '20GiB' or '20MiB'$"),
        ("0.5", "no unit; write '0.5GiB'$"),
        ("1,5G", "'15GiB' or '15GB' or '1.5GiB' or '1.5GB'$"),
        (20, "under 1 MiB.*'20GiB'"),
        (0.5, "under 1 MiB.*'0.5GiB'"),
        ("1023KiB", "under 1 MiB"),
        (-GiB, "under 1 MiB"),
        ("20 gigs", "unknown unit"),
        ("1 5GiB", "not a size"),
        ("1.2.3GiB", "not a size"),
        ("-1GiB", "not a size"),
        ("50%", "not a size"),
        ("", "not a size"),
        (True, "not a size"),
        (None, "not a size"),
        (float("nan"), "not a size"),
        ("9999999PiB", "far more than any card"),
        pytest.param("9" * 10**6, "not a size", id="a million digits"),
    ],
)
def test_a_refusal_names_the_cause_and_the_spellings_that_work(value, message):
    with pytest.raises(SizeError, match=message):
        parse_size(value)


@seeded
@given(st.text("0123456789.,_ -+eEkKmMgGiIbB²٣\n") | st.text() | st.integers() | st.floats())
def test_any_input_is_a_sane_size_or_a_size_error(value):
    try:
        assert MiB <= parse_size(value) <= 2**60
    except SizeError as error:
        assert "\n" not in str(error)
        for offered in re.findall("'(.*?)'", "".join(re.findall("write '.*", str(error))[-1:])):
            assert parse_size(offered)


@seeded
@given(st.integers(MiB, 2**50))
def test_printed_sizes_can_be_typed_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)
    assert size - MiB < parse_size(largest_within(size)) <= size
