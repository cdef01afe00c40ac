"""A tensor as plain fields and numpy arrays, free of its device and strides, and back as a CPU tensor."""

from typing import Any

_COMPONENTS = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}

Fields = tuple[str, str, list[int], list[str], list[Any]]
"""Layout, dtype, shape, flags, and parts: an array of bytes if dense, else the component tensors."""


def take_apart(tensor: Any) -> Fields | None:
    """None for what has no such form: subclasses, and quantized, nested, meta and MKL-DNN tensors."""
    import torch

    layout = short_name(tensor.layout)
    if (
        type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or (layout != "strided" and layout not in _COMPONENTS)
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.is_meta
    ):
        return None
    flags = {
        "parameter": type(tensor) is torch.nn.Parameter,
        "requires_grad": tensor.requires_grad,
        "coalesced": layout == "sparse_coo" and tensor.is_coalesced(),
    }
    local = tensor.detach().cpu()
    parts = [_bytes(local)] if layout == "strided" else [getattr(local, get)() for get in _COMPONENTS[layout]]
    return (
        layout,
        short_name(tensor.dtype),
        list(tensor.shape),
        [name for name in flags if flags[name]],
        parts,
    )


def assemble(layout: str, dtype: str, shape: list[int], flags: list[str], parts: list[Any]) -> Any:
    import torch

    options: dict[str, Any] = {"dtype": dtype_named(dtype), "device": "cpu"}
    if layout == "strided" and parts[0].size:
        tensor = torch.frombuffer(parts[0], dtype=torch.uint8).view(options["dtype"]).reshape(shape)
    elif layout == "strided":
        tensor = torch.empty(0, **options).reshape(shape)
    elif layout == "sparse_coo":
        tensor = torch.sparse_coo_tensor(
            parts[0], parts[1], shape, is_coalesced="coalesced" in flags, check_invariants=True, **options
        )
    else:
        options["layout"] = vars(torch)[layout]
        tensor = torch.sparse_compressed_tensor(
            parts[0], parts[1], parts[2], shape, check_invariants=True, **options
        )
    if "parameter" in flags:
        return torch.nn.Parameter(tensor, requires_grad="requires_grad" in flags)
    return tensor.detach().requires_grad_("requires_grad" in flags)


def short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def dtype_named(name: str) -> Any:
    import torch

    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {name}")
    return dtype


def _bytes(tensor: Any) -> Any:
    import numpy as np
    import torch

    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.element_size() == 1:  # torch cannot copy its sub-byte types.
        tensor = tensor.view(torch.uint8)
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)
