"""The compressed values of a state."""

from pathlib import PurePath

import pytest

from energon_mm import DataError
from energon_mm.data.state.serialization import compress_value, decompress_value


def test_only_built_in_values_are_decoded():
    value = {"runs": [(0, 3)], "counts": b"\xff", "weight": 0.5, "plans": None}
    assert decompress_value(compress_value(value)) == value
    with pytest.raises(DataError, match="is damaged: it names pathlib"):
        decompress_value(compress_value(PurePath("file")))
