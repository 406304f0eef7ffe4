"""The names under which pods ask for GPUs. This is the `resources` section of the config."""

import msgspec


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class VgpuResources(_Section, frozen=True):
    count: str
    memory: str
    memory_percentage: str
    cores: str


class HamiResources(VgpuResources, frozen=True):
    count: str = "nvidia.com/gpu"
    memory: str = "nvidia.com/gpumem"
    memory_percentage: str = "nvidia.com/gpumem-percentage"
    cores: str = "nvidia.com/gpucores"


class VolcanoResources(VgpuResources, frozen=True):
    count: str = "volcano.sh/vgpu-number"
    memory: str = "volcano.sh/vgpu-memory"
    memory_percentage: str = "volcano.sh/vgpu-memory-percentage"
    cores: str = "volcano.sh/vgpu-cores"


class Resources(_Section, frozen=True):
    gpu: tuple[str, ...] = ()  # device plugin resources outside nvidia.com/
    hami: HamiResources = HamiResources()
    volcano: VolcanoResources = VolcanoResources()

    def is_gpu(self, name: str) -> bool:
        return name.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) or name in self.gpu

    @property
    def per_unit(self) -> frozenset[str]:
        """Resources with one device ID for each MiB or percent. The IDs say nothing."""
        return frozenset({self.volcano.memory, self.volcano.cores})
