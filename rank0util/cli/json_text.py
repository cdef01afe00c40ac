"""Strict JSON that a person can also read: indented, but with each list of plain values on one line."""

import json
from typing import Any


def json_text(data: Any) -> str:
    return _text(data, "\n") + "\n"


def _text(value: Any, newline: str) -> str:
    inner = newline + "  "
    if isinstance(value, dict) and any(isinstance(item, dict | list) for item in value.values()):
        items = (f"{json.dumps(key)}: {_text(item, inner)}" for key, item in value.items())
        return "{" + inner + f",{inner}".join(items) + newline + "}"
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return "[" + inner + f",{inner}".join(_text(item, inner) for item in value) + newline + "]"
    return json.dumps(value, allow_nan=False)
