"""Tell what a message reports from what it only quotes: source code, handled errors, names and paths."""

import re
from collections.abc import Iterable, Iterator

_FRAME = re.compile(r'File "[^"\n]{1,1000}", line \d+(?:, in [\w<>.]+)?')
_ERROR_LINE = re.compile(r"(?:Error|Exception): ")
_CODE = re.compile(
    r"^(?: +|-+> ?)\d+ "  # IPython
    r"|^│"  # rich
    r"|(?:^|:) +(?:raise [\w.]+\(|except [\w.(]|print\(|assert .*['\"]|(?:el)?if .*['\"].*:$)"
)

_ECHOING_ERRORS = (
    "key|attribute|name|type|index|syntax|filenotfound|fileexists|permission|[a-z]{2,3}adirectory"
)
_NOUNS = (
    "attribute|named?|key|file|directory|path|option|argument|float|base \\d+|column|field|value|label|token"
    "|choice|variable|module|pattern|regex|(?<=, )got|but got|expected"
    "|(?:unknown|invalid|unsupported|unrecognized) \\w{1,20}"
)
_ECHOES = re.compile(
    rf"\b(?:{_ECHOING_ERRORS})error: .*"
    rf"|\b(?:{_NOUNS})[:=]? ?(['\"`]).{{0,200}}?\1"
    r"|(['\"`])[^'\"`\n]{1,200}\2 (?:is not|not found|not in|does not|was not)"
    r"|(['\"])(?!/dev/shm|/psm_)(?:\.{0,2}/|[a-z]:\\)[^'\"\n]{0,300}? [^'\"\n]{0,300}\3"
)


def without_source(lines: Iterable[str]) -> Iterator[str]:
    """The same lines, less the frames and source code of tracebacks. Lines may have a log's prefix."""
    column = None
    in_torchscript = False
    for line in lines:
        in_torchscript = in_torchscript and not _ERROR_LINE.search(line)
        if frame := _FRAME.search(line):
            column = frame.start()
            yield line[frame.end() :]
        elif in_torchscript or (column is not None and line[max(column - 2, 0) : column + 1].isspace()):
            yield ""
        else:
            column = None
            in_torchscript = "Traceback of TorchScript" in line
            yield "" if _CODE.search(line[:300]) else line


def without_handled_errors(lines: Iterable[str]) -> list[str]:
    """The lines, less each printed error that was being handled when another was raised."""
    kept: list[str] = []
    chain_start = 0
    is_effect = False
    for line in lines:
        if "During handling of the above exception" in line:
            del kept[chain_start:]
        elif "was the direct cause of the following exception" in line:
            is_effect = True
        elif "Traceback (most recent call last)" in line:
            kept.append(line)
            chain_start = chain_start if is_effect else len(kept)
            is_effect = False
        else:
            kept.append(line)
    return kept


def without_echoes(text: str) -> str:
    """Lower-case `text`, less the keys, names and paths that an error repeats from its input."""
    return _ECHOES.sub("?", text) if any(mark in text for mark in ("'", '"', "`", "error: ")) else text
