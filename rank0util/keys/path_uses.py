"""What a function's source shows about the paths in its globals.

`ROOT / "data"` reads only that much of a project's folder, and `open(LOG, "a")` reads nothing. Tracking all
of either would make every run miss. Any use that is not recognised here reads everything.
"""

import ast
import posixpath
from collections.abc import Mapping

EVERYTHING = ""

_CONVERSIONS = ("Path", "str", "fspath")
_JOINS = ("Path", "join")
_NEIGHBOURS = ("parent", "parents", "with_name", "with_stem", "with_suffix")
_WRITING_METHODS = ("write_text", "write_bytes", "touch", "mkdir")
_WRITING_FUNCTIONS = ("os.makedirs", "np.save", "np.savez", "np.savetxt", "torch.save", "plt.savefig")

_Parents = Mapping[ast.AST, ast.AST]


def parts_read(definition: ast.AST) -> dict[str, set[str]]:
    """For each name: if it holds a path, the relative paths below it that may be read."""
    parents = {child: node for node in ast.walk(definition) for child in ast.iter_child_nodes(node)}
    parts: dict[str, set[str]] = {}
    for node in parents:
        if isinstance(node, ast.Name):
            found = parts.setdefault(node.id, set())
            if not _is_only_written(node, parents):
                found.add(_joined_constants(node, parents))
    return parts


def _joined_constants(node: ast.AST, parents: _Parents) -> str:
    words: list[str] = []
    while (joined := _joined(node, parents[node])) is not None:
        for item in joined:
            if not (isinstance(item, ast.Constant) and isinstance(item.value, str)):
                return posixpath.join(EVERYTHING, *words)
            words.append(item.value)
        node = parents[node]
    user = parents[node]
    if isinstance(user, ast.BinOp | ast.FormattedValue) or getattr(user, "attr", None) in _NEIGHBOURS:
        return EVERYTHING
    return posixpath.join(EVERYTHING, *words)


def _joined(node: ast.AST, user: ast.AST) -> list[ast.expr] | None:
    """What `user` joins to the path `node`, or None if it does something else with it."""
    if isinstance(user, ast.BinOp) and isinstance(user.op, ast.Div) and user.left is node:
        return [user.right]
    if isinstance(user, ast.Call) and user.args[:1] == [node] and _called(user) in _CONVERSIONS + _JOINS:
        return user.args[1:]
    return None


def _is_only_written(node: ast.AST, parents: _Parents) -> bool:
    user = parents[node]
    if isinstance(user, ast.BinOp | ast.FormattedValue | ast.JoinedStr) or _joined(node, user) is not None:
        return _is_only_written(user, parents)
    if isinstance(user, ast.Attribute) and isinstance(call := parents[user], ast.Call) and call.func is user:
        return user.attr in _WRITING_METHODS or (user.attr == "open" and _has_writing_mode(call, 0))
    if isinstance(user, ast.Call) and ast.unparse(user.func) == "open":
        return user.args[:1] == [node] and _has_writing_mode(user, 1)
    return isinstance(user, ast.Call) and ast.unparse(user.func) in _WRITING_FUNCTIONS and node in user.args


def _has_writing_mode(call: ast.Call, position: int) -> bool:
    modes = call.args[position : position + 1] + [word.value for word in call.keywords if word.arg == "mode"]
    return any(
        isinstance(mode, ast.Constant) and str(mode.value).strip("bt") in ("w", "a", "x") for mode in modes
    )


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))
