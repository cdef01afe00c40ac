"""What `launch.py`'s fork server imports once, so that no process that it forks has to."""

import gc
import importlib

# numba is not among them: a scan must work without loading it.
MODULES = """
    ase.build ase.io cloudpickle hypothesis llvmlite.binding numpy.random psutil pytest
    torch torch._dynamo torch.distributed.run
    rank0util.arrays rank0util.atoms.dataset rank0util.dataset.shared rank0util.ranks.link
"""

gc.disable()
for module in MODULES.split():
    importlib.import_module(module)
gc.freeze()  # A collection in a fork would copy every page.
gc.enable()
