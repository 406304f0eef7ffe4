"""Telling a call that a card does not support from one that failed."""

from collections.abc import Callable
from typing import Any

import pynvml

UNSUPPORTED = frozenset(
    {
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        pynvml.NVML_ERROR_NO_PERMISSION,
        pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    }
)
CARD_GONE = frozenset(
    {
        pynvml.NVML_ERROR_GPU_IS_LOST,
        pynvml.NVML_ERROR_RESET_REQUIRED,
        pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        pynvml.NVML_ERROR_UNINITIALIZED,
        pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    }
)

_ADVICE = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the driver is not loaded; wait for it, or install it",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the library does not match the kernel module; restart the agent's pod"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "no permission to open /dev/nvidia*; give the pod the devices",
    pynvml.NVML_ERROR_OPERATING_SYSTEM: (
        "the device cgroup blocks /dev/nvidia*; use the NVIDIA runtime class, or run privileged"
    ),
    pynvml.NVML_ERROR_GPU_IS_LOST: "the card fell off the bus; drain the node and reboot it",
    pynvml.NVML_ERROR_RESET_REQUIRED: "the card needs a reset; drain the node and reset it",
    pynvml.NVML_ERROR_UNKNOWN: (
        "unknown error; if nvidia-smi works on the node, device access was revoked: "
        "restart the agent's pod"
    ),
}


def describe(error: pynvml.NVMLError) -> str:
    advice = _ADVICE.get(error.value) or f"{error}; check nvidia-smi on the node"
    return f"NVML error {error.value}: {advice}"


class OptionalCalls:
    """Makes calls whose failure leaves one figure unknown, and skips those known to be refused."""

    def __init__(self) -> None:
        self._refused: set[Callable[..., Any]] = set()

    def refused(self, call: Callable[..., Any]) -> bool:
        return call in self._refused

    def ask(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """The call's result, or None. Raises only when the whole card is gone."""
        if call in self._refused:
            return None
        try:
            return call(*arguments)
        except pynvml.NVMLError as error:
            if error.value in CARD_GONE:
                raise
            if error.value in UNSUPPORTED:
                self._refused.add(call)
            return None

    def memory(self, handle: Any) -> Any:
        """Version 2 leaves the driver's reserve out of `used`, as nvidia-smi does."""
        memory = self.ask(_memory_v2, handle)
        if self.refused(_memory_v2):
            memory = self.ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        return (
            memory if memory and 0 < memory.total < 2**50 and memory.used <= memory.total else None
        )


def _memory_v2(handle: Any) -> Any:
    return pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
