"""The little YAML that exports need, written so that YAML 1.1 and 1.2 loaders read the same values."""

import json
import re
from collections.abc import Mapping


def yaml_text(settings: Mapping[str, object], indent: str = "") -> str:
    """One line for each setting, or a nested block for a section. The keys are a trainer's own words."""
    return "".join(
        f"{indent}{key}:\n{yaml_text(value, indent + '  ')}"
        if isinstance(value, Mapping)
        else f"{indent}{key}: {yaml_value(value)}\n"
        for key, value in settings.items()
    )


def yaml_value(value: object) -> str:
    """A value on one line. Text is always quoted: bare, the element No would be `false`."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{yaml_value(key)}: {yaml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(yaml_value, value)) + "]"
    if isinstance(value, float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))  # to YAML 1.1, 1e-05 is text
    # YAML has no surrogate pairs, so only what cannot stand for itself is escaped.
    return re.sub(
        "[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]",
        lambda match: f"\\u{ord(match[0]):04x}",
        json.dumps(value, ensure_ascii=False),
    )
