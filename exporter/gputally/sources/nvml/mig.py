"""The MIG instances of one card, and the processes on them."""

from typing import Any

import pynvml
from msgspec.structs import replace

from gputally.model import MIB
from gputally.model.hardware import GpuProcess, Instance
from gputally.sources.nvml.calls import OptionalCalls
from gputally.sources.nvml.gpm import ActivityMeter, GpuInstanceKey
from gputally.sources.nvml.processes import ProcessCalls

# An instance that is destroyed between two calls answers with one of these.
_VANISHED = frozenset({pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT})


class MigReader:
    def __init__(self, card: Any, lists: ProcessCalls) -> None:
        self._card = card
        self._lists = lists
        self._card_calls = OptionalCalls()
        self._calls = OptionalCalls()
        self._meter = ActivityMeter(card)
        self._described: dict[tuple[str, int], Instance] = {}
        self._handles: dict[str, Any] = {}
        self.slices: int = pynvml.nvmlDeviceGetMaxMigDeviceCount(card)

    def instances(self) -> tuple[Instance, ...]:
        """Enumerated afresh each time, since handles and IDs are reused."""
        self._handles = {}
        described, found = {}, []
        for index in range(self.slices):
            try:
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self._card, index)
                key = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetGpuInstanceId(handle)
                described[key] = self._described.get(key) or self._describe(handle, *key)
            except pynvml.NVMLError as error:
                if error.value in _VANISHED:
                    continue
                raise
            self._handles[key[0]] = handle
            found.append((described[key], self._calls.memory(handle)))
        self._described = described
        keys: dict[int, GpuInstanceKey] = {}
        for each, _ in found:
            keys.setdefault(each.gpu_instance, (each.gpu_instance, each.uuid))
        activity = self._meter.read(set(keys.values()))
        return tuple(
            replace(
                each,
                memory_used=memory.used if memory else None,
                activity=activity.get(each.gpu_instance),
            )
            for each, memory in found
        )

    def processes(self, instances: tuple[Instance, ...]) -> tuple[GpuProcess, ...] | None:
        """From the card's own lists, or from each instance's where those need more privilege."""
        listed = self._card_calls.ask(self._lists.running, self._card)
        if listed is not None:
            uuids: dict[tuple[int, ...], str] = {
                (each.gpu_instance, each.compute_instance): each.uuid for each in instances
            }
            return tuple(
                GpuProcess(key[0], row.memory, None, uuids[key[1:]], row.mps_client)
                for key, row in listed.items()
                if key[1:] in uuids
            )
        processes: list[GpuProcess] = []
        for uuid, handle in self._handles.items():
            listed = self._calls.ask(self._lists.running, handle)
            if listed is None:
                return None
            processes += (
                GpuProcess(key[0], row.memory, None, uuid, row.mps_client)
                for key, row in listed.items()
            )
        return tuple(processes)

    def close(self) -> None:
        self._meter.read(set())

    def _describe(self, handle: Any, uuid: str, gpu_instance: int) -> Instance:
        attributes = pynvml.nvmlDeviceGetAttributes(handle)
        memory = self._calls.memory(handle)
        return Instance(
            uuid=uuid,
            profile=pynvml.nvmlDeviceGetName(handle).rpartition(" ")[2],
            gpu_instance=gpu_instance,
            compute_instance=pynvml.nvmlDeviceGetComputeInstanceId(handle),
            slices=max(1, attributes.computeInstanceSliceCount),
            gpu_instance_slices=max(1, attributes.gpuInstanceSliceCount),
            memory_total=memory.total if memory else attributes.memorySizeMB * MIB,
            start=self._card_calls.ask(self._start, gpu_instance),
        )

    def _start(self, gpu_instance: int) -> int:
        handle = pynvml.nvmlDeviceGetGpuInstanceById(self._card, gpu_instance)
        return int(pynvml.nvmlGpuInstanceGetInfo(handle).placement.start)
