"""One card's readings. Static facts are read once, and slow ones seldom."""

import time
from typing import Any

import pynvml
from msgspec.structs import replace

from gputally.model.hardware import Card, GpuProcess
from gputally.sources.nvml.calls import UNSUPPORTED, OptionalCalls
from gputally.sources.nvml.mig import MigReader
from gputally.sources.nvml.processes import ProcessCalls

THROTTLE_REASONS = {
    "app-clocks": 0x2,
    "power-cap": 0x4,
    "hw-slowdown": 0x8,
    "sync-boost": 0x10,
    "sw-thermal": 0x20,
    "hw-thermal": 0x40,
    "power-brake": 0x80,
    "display-clocks": 0x100,
}
_SLOW_SECONDS = 4.5  # just under the default interval, so that by default nothing is reused
# The driver samples as seldom as once a second, and a window without a sample reads as idle.
_MIN_WINDOW_SECONDS = 1.2


class CardReader:
    def __init__(self, index: int, lists: ProcessCalls) -> None:
        self._index = index
        self._lists = lists
        self._calls = OptionalCalls()
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self._uuid: str = pynvml.nvmlDeviceGetUUID(self.handle)
        self._model: str = pynvml.nvmlDeviceGetName(self.handle)
        self._minor = self._calls.ask(pynvml.nvmlDeviceGetMinorNumber, self.handle)
        self._mig: MigReader | None = None
        self._utilization_read_at = time.time()
        self._slow_read_at = -_SLOW_SECONDS
        self._temperature: int | None = None
        self._throttled: dict[str, bool] = {}

    def read(self) -> Card:
        """Raises NVMLError when the card as a whole does not answer."""
        self._follow_mig_mode()
        self._read_slow_facts()
        ask, handle, mig = self._calls.ask, self.handle, self._mig
        instances = mig.instances() if mig else ()
        processes = mig.processes(instances) if mig else self._processes()
        memory = self._calls.memory(handle)
        if memory and any((each.memory or 0) > memory.total for each in processes or ()):
            processes = tuple(_believable(each, memory.total) for each in processes or ())
        rates = None if mig else ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage, handle)
        millijoules = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        return Card(
            index=self._index,
            uuid=self._uuid,
            model=self._model,
            minor=self._minor,
            memory_total=memory.total if memory else None,
            mig_slices=mig.slices if mig else 0,
            instances=instances,
            up=True,
            memory_used=memory.used if memory else None,
            compute=rates.gpu / 100 if rates and rates.gpu <= 100 else None,
            power_watts=milliwatts / 1000 if _within(milliwatts, 10_000_000) else None,
            energy_joules=millijoules / 1000 if _within(millijoules, 2**60) else None,
            temperature_celsius=self._temperature,
            throttled=self._throttled,
            processes=processes,
            problem="" if processes is not None else _NO_MIG_LISTS if mig else _NO_LISTS,
        )

    def _follow_mig_mode(self) -> None:
        try:
            enabled = pynvml.nvmlDeviceGetMigMode(self.handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        except pynvml.NVMLError as error:
            # Every driver answers this call or calls it unsupported, so it doubles as a pulse.
            if error.value not in UNSUPPORTED:
                raise
            enabled = False
        if enabled != (self._mig is not None):
            if self._mig:
                self._mig.close()
            self._mig = MigReader(self.handle, self._lists) if enabled else None
            self._calls = OptionalCalls()  # what is supported depends on the mode

    def _read_slow_facts(self) -> None:
        if time.monotonic() - self._slow_read_at < _SLOW_SECONDS:
            return
        ask, handle = self._calls.ask, self.handle
        celsius = ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
        self._temperature = celsius if _within(celsius, 200) else None
        reasons = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        if reasons is None:
            reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
        self._throttled = {
            name: bool(reasons & bit)
            for name, bit in THROTTLE_REASONS.items()
            if reasons is not None
        }
        self._slow_read_at = time.monotonic()

    def _processes(self) -> tuple[GpuProcess, ...] | None:
        try:
            listed = self._lists.running(self.handle)
        except pynvml.NVMLError as error:
            if error.value not in UNSUPPORTED:
                raise
            return None
        # A row's timestamp is not the end of its window, so the wall clock is the cursor.
        now = time.time()
        since = min(self._utilization_read_at, now - _MIN_WINDOW_SECONDS)
        self._utilization_read_at = now
        if not listed:
            return ()
        busy = self._calls.ask(self._lists.utilization, self.handle, int(since * 1e6))
        return tuple(
            GpuProcess(key[0], memory, None if busy is None else busy.get(key[0], 0.0), "", client)
            for key, (memory, client) in listed.items()
        )


def _believable(process: GpuProcess, total: int) -> GpuProcess:
    return process if (process.memory or 0) <= total else replace(process, memory=None)


def _within(value: Any, limit: int) -> bool:
    return value is not None and value < limit


_NO_LISTS = "the driver does not list this card's processes, so its use cannot be attributed"
_NO_MIG_LISTS = (
    "no permission to list the processes of MIG instances; give the agent "
    "CAP_SYS_ADMIN and NVIDIA_MIG_MONITOR_DEVICES=all"
)
