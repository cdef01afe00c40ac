"""What the exports of atoms and of arrays share."""

import re
import sys

_EXPONENT = re.compile(r"[-+.\d][.\d_]*[eE][-+]?\d+$")


def as_yaml(value: object, *, inline: bool = False) -> str:
    import yaml  # Most commands write none, and it is slow to import.

    class Dumper(yaml.SafeDumper):
        """Also quotes the text that only OmegaConf and YAML 1.2 take for a number, such as 1e3."""

    Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, None)
    return yaml.dump(value, Dumper=Dumper, sort_keys=False, default_flow_style=inline, width=sys.maxsize)
