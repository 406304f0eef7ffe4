"""What is configured for a node: its labels, and the ConfigMaps that its components mount."""

from gputally.reconfigure.nvidia_setup import NvidiaSetup
from gputally.reconfigure.state import ClusterState, NodeView
from gputally.reconfigure.vgpu_setup import VgpuSetup

Setup = NvidiaSetup | VgpuSetup


def setup_of(state: ClusterState, view: NodeView) -> Setup:
    return (NvidiaSetup if view.plugin.role == "nvidia" else VgpuSetup)(state, view)
