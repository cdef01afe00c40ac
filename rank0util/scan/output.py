"""What the exports of atoms and of arrays share."""

import re
import sys
from dataclasses import dataclass

import yaml


@dataclass(frozen=True)
class Export:
    text: str
    """What the trainer reads."""
    instructions: str
    """How to pass it, and any warnings."""


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that only OmegaConf and YAML 1.2 take for a number, such as 1e3."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d][.\d_]*[eE][-+]?\d+$"), None)


def as_yaml(value: object, *, inline: bool = False) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=inline, width=sys.maxsize)
