"""The fields of a record, turn or part that the reader did not use."""

import re
import shlex
from collections.abc import Collection
from functools import lru_cache
from typing import Literal, NamedTuple

from energon_mm.core.errors import BadSample
from energon_mm.formats.fields import Fields, is_absent

#: Where a field is. "file" is a file beside the record in a tar, and "source" a tag of a blend source.
type Level = Literal["record", "turn", "part", "file", "source"]


class UnusedField(NamedTuple):
    level: Level
    key: str
    value: object

    @property
    def name(self) -> str:
        """The name in `Conversation.unused_keys` and for `--ignore-key`."""
        return self.key if self.level == "record" else f"{self.level}.{self.key}"


@lru_cache(maxsize=1024)
def normalize_key(key: str) -> str:
    """Return `key` in snake case: `maxPixels` and `Max-Pixels` become `max_pixels`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key.strip()).lower()


def collect_unused_fields(fields: Fields, used_keys: Collection[str], level: Level) -> list[UnusedField]:
    """Return the fields that have a value and whose key is not in `used_keys`."""
    return [
        UnusedField(level, str(key), value)
        for key, value in fields.items()
        if key not in used_keys and not is_absent(value)
    ]


def format_field_flag(target: str, source: str) -> str:
    """Return the flag of `convert` that reads `source` as `target`, quoted for a shell."""
    return f"--field {shlex.quote(f'{target}={source[:100]}')}"


def make_field_error(field: UnusedField, problem: str) -> BadSample:
    """Return the error that refuses `field`. `problem` is a verb phrase followed by the remedy."""
    ignore_hint = (
        ""
        if field.level in ("file", "source")
        else f". If it is metadata, convert with --ignore-key {field.name[:100]}"
    )
    return BadSample(f"the {field.level}'s `{field.key[:100]}` {problem}{ignore_hint}", "unsupported field")
