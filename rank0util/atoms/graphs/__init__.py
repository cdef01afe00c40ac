"""A dataset's frames as graphs, built once and shared.

`kernel` lists the edges, `edges` runs it, and `layout` makes each frame's bytes. `build` is the sharded call
that writes them, and `dataset` reads them back.
"""

from rank0util.atoms.graphs.read import read_graphs

__all__ = ["read_graphs"]
