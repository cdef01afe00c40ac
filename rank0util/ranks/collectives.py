"""Making a collective fail at once in code that the other ranks do not run."""

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from rank0util.base.patches import Patches, check_before
from rank0util.ranks.identity import world

_PARALLEL_CODE = ("torch.distributed.", "torch.nn.parallel.")


def forbid_collectives(error: Callable[[str], Exception]) -> contextlib.AbstractContextManager[None]:
    """In this block, whatever would wait for another rank raises `error(name)`. A group of one rank works."""
    return _patches.active(error)


def _install(removal: contextlib.ExitStack) -> None:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not hasattr(c10d, "_new_group_with_tag"):
        return
    if not c10d.is_initialized():
        check_before(c10d, "rendezvous", _check_init, removal)
    elif c10d.get_world_size() > 1:
        check_before(c10d, "_new_group_with_tag", _check_new_group, removal)
        # Every collective passes torch's dispatcher, also those that DDP and FSDP start from C++.
        library = sys.modules["torch"].library.Library("c10d", "IMPL")
        removal.callback(library._destroy)
        for operator, position in _operators().items():
            library.impl(
                operator, functools.partial(_run, operator, position), "BackendSelect", with_keyset=True
            )


_patches: Patches[Callable[[str], Exception]] = Patches(_install)


@functools.cache
def _operators() -> dict[Any, int]:
    """Each collective of the dispatcher, with the position of its group among the arguments."""
    torch, found = sys.modules["torch"], {}
    for name in torch._C._dispatch_get_all_op_names():
        if match := re.fullmatch(r"c10d::(\w+)", name):
            operator = getattr(torch.ops.c10d, match[1]).default
            for position, argument in enumerate(operator._schema.arguments):
                if "ProcessGroup" in str(argument.type):
                    found[operator] = position
    return found


def _run(operator: Any, position: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
    torch = sys.modules["torch"]
    if torch.distributed.ProcessGroup.unbox(args[position]).size() > 1:
        _refuse(re.sub("^all(?=reduce|gather)", "all_", operator._opname.strip("_")))
    return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


def _check_new_group(ranks: Any = None, *_: Any, **__: Any) -> None:
    if ranks is None or len(ranks) > 1:
        _refuse("new_group")


def _check_init(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> None:
    if _patches.values() and world().size > 1 and world_size in (-1, world().size):
        # torch has already counted the group, and would name the next one differently on this rank.
        sys.modules["torch.distributed.distributed_c10d"]._world.group_count = 0
        _refuse("init_process_group")


def _refuse(name: str) -> None:
    """The name also gets that of the function of torch which the user's code called, if that is another."""
    for error in _patches.values():
        callers = [
            getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
            for frame, _ in traceback.walk_stack(sys._getframe())
            if str(frame.f_globals.get("__name__")).startswith(_PARALLEL_CODE)
            and frame.f_code.co_name != "wrapper"
        ]
        raise error(name if callers[-1:] in ([], [name]) else f"{name} (in {callers[-1]})")
