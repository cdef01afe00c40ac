"""The system's own files, which are no inputs: what libraries read there differs from one node to the next.

Users keep data in /usr/src/app, /usr/share, /run/media and /dev/shm, so those are not among them.
"""

import os
import re
import sys

from rank0util.base.origins import is_installed
from rank0util.cache import MEMO_FOLDER, is_own_name

_PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_PYTHONS = "|".join(re.escape(os.path.realpath(prefix)) for prefix in {sys.prefix, sys.base_prefix})
_SYSTEM = re.compile(
    "|".join(
        [
            r"^/(proc|sys|etc|boot|s?bin|lib\w*|dev(?!/shm/)|(var/)?run(?!/media/|/user/\d+/gvfs))/",
            r"^/usr/(local/)?(s?bin|lib\w*|include|etc|cuda[^/]*|nvidia)/",
            r"^/usr/share/(locale\w*|zoneinfo|i18n|terminfo|font\w*|ca-certificates|ssl|misc|glvnd|libdrm)/",
            r"^/var/(cache/(fontconfig|ldconfig|nscd)|lib/sss)/|^/opt/(rocm[^/]*|amdgpu|nvidia|intel|cray)/",
            rf"^({_PYTHONS})/(bin|lib\w*|include|ssl|pyvenv\.cfg)/|^{re.escape(_PACKAGE)}/",
            # What Python, compilers of kernels and multiprocessing keep for themselves.
            rf"/(__pycache__|{MEMO_FOLDER}|\.nv|\.triton|torchinductor_[^/]*|pymp-[^/]*|torch-shm-dir-[^/]*)/",
            r"^/dev/shm/(torch_|sem\.|__KMP_|nccl-|joblib_memmapping|psm_)",
        ]
    )
)
LOCK_FILES = ("lock.mdb", "db-lock", "-shm")
"""LMDB and SQLite write these when they are only read."""


def is_system(path: str) -> bool:
    """Whether this absolute name of a file or folder is the system's, Python's or the cache's."""
    name = os.path.basename(path)
    inside = os.path.join(path, "")
    return (
        bool(_SYSTEM.search(inside)) or is_installed(inside) or is_own_name(name) or name.endswith(LOCK_FILES)
    )
