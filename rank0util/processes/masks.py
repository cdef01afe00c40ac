"""The environment in which a child process sees one accelerator, or none."""

import re
from collections.abc import Mapping

from rank0util.processes.names import split_device

# ROCm takes an empty string for unset. torch counts XPUs by the mask, and opens those of the selector.
_HIDING = {
    "cuda": {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"},
    "xpu": {"ZE_AFFINITY_MASK": "-1", "ONEAPI_DEVICE_SELECTOR": "*:cpu"},
}


def mask_for(device: str, parent: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """The variables that show only `device` of those that `parent` shows, and the device's name then."""
    kind, index = split_device(device)
    mask = {name: value for other in _HIDING if other != kind for name, value in _HIDING[other].items()}

    def entry(variable: str, default: str) -> str:
        """An index counts within the parent's mask, whose entries may be UUIDs."""
        entries = [text.strip() for text in parent.get(variable, "").split(",") if text.strip()]
        return entries[index] if index < len(entries) else default

    if kind == "cuda":
        # ROCm applies ROCR_VISIBLE_DEVICES first, so that stays. Where it is set, torch counts by HIP's
        # variable alone, though the runtime falls back on CUDA's.
        hip = entry("HIP_VISIBLE_DEVICES", entry("CUDA_VISIBLE_DEVICES", str(index)))
        if "HIP_VISIBLE_DEVICES" not in parent and parent.get("CUDA_VISIBLE_DEVICES") == parent.get(
            "ROCR_VISIBLE_DEVICES"
        ):
            hip = str(index)  # Slurm writes one list into both, and it must not be applied twice.
        mask.update(CUDA_VISIBLE_DEVICES=entry("CUDA_VISIBLE_DEVICES", str(index)), HIP_VISIBLE_DEVICES=hip)
    elif kind == "xpu":
        # The selector's numbers count within the mask.
        if listed := re.fullmatch(r"level_zero:(\d+(?:,\d+)*)", parent.get("ONEAPI_DEVICE_SELECTOR", "")):
            index = int(listed[1].split(",")[index])
            mask["ONEAPI_DEVICE_SELECTOR"] = "level_zero:0"
        mask["ZE_AFFINITY_MASK"] = entry("ZE_AFFINITY_MASK", str(index))
    elif kind == "npu":
        mask["ASCEND_RT_VISIBLE_DEVICES"] = entry("ASCEND_RT_VISIBLE_DEVICES", str(index))
    else:
        return mask, device
    return mask, f"{kind}:0"
