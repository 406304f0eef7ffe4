import pytest

from gputally.model.cluster import ClaimedDevice, ClaimSharing, Container, Grant
from gputally.model.hardware import Device
from gputally.simulator.hardware import GIB, H100
from gputally.simulator.pods import SimContainer, SimPod
from tests.support.records import A, B, holdings, mig_cards, pod, shares


def claimed(device, claim="c", driver="gpu.nvidia.com"):
    return ClaimedDevice("team", claim, driver, device)


def dra_pod(name, device, *containers):
    containers = containers or ("main",)
    grants = dict.fromkeys(containers, Grant(claimed=(device,)))
    return pod(name, *map(Container, containers), grants=grants)


def test_a_dra_device_is_named_by_its_minor():
    device = claimed("gpu-0")
    found = holdings(dra_pod("a", device), claims={device: ClaimSharing()})
    assert shares(found) == {("a", "main", B): (1, 16000)}
    assert (found.sharing[B], found.settled) == ("exclusive", {"a"})


def test_pods_that_share_a_claim_split_it_and_so_do_their_containers():
    device = claimed("gpu-1")
    found = holdings(dra_pod("a", device), dra_pod("b", device, "x", "y"))
    assert shares(found) == {
        ("a", "main", A): (0.5, 8000),
        ("b", "x", A): (0.25, 4000),
        ("b", "y", A): (0.25, 4000),
    }
    assert found.sharing[A] == "time-slicing"


def test_admin_access_holds_nothing():
    user, monitor = claimed("gpu-1"), claimed("gpu-1", "watch")
    claims = {user: ClaimSharing(), monitor: ClaimSharing(admin_access=True)}
    found = holdings(dra_pod("a", user), dra_pod("m", monitor), claims=claims)
    assert shares(found) == {("a", "main", A): (1, 16000), ("m", "main", A): (0, 0)}


def test_other_dra_drivers_are_ignored():
    found = holdings(dra_pod("a", claimed("channel-0", driver="compute-domain.nvidia.com")))
    assert (found.allocations, found.settled) == ((), {"a"})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpu-3-mig-19-1-1", "MIG-1"),
        ("gpu-3-mig-9-4-4", "MIG-3"),
        ("gpu-3-mig-1g10gb-19-1", "MIG-1"),
        ("gpu-3-mig-2g20gb-14-2", "MIG-2"),
    ],
)
def test_dra_mig_by_placement_or_else_by_where_it_runs(name, expected):
    job = dra_pod("a", claimed(name))
    assert [key[2] for key in shares(holdings(job, cards=mig_cards()))] == [expected]
    in_use = {"a": frozenset({Device(A, expected)})}
    blind = holdings(job, cards=mig_cards(starts=False), in_use=in_use)
    assert [key[2] for key in shares(blind)] == [expected]


def test_claims_and_slices_are_read_from_the_api(make_node, start_agent):
    node = make_node(H100, H100)
    node.driver.privileged = False
    _, second = node.cards[0].slice_into("3g.40gb", "3g.40gb")
    name = "gpu-1-mig-3g40gb-9-4"
    device = {"name": name, "attributes": {"uuid": {"string": second.uuid}}}
    node.api.put("resourceslices", {"metadata": {"name": "s"}, "spec": {"devices": [device]}})
    mps = {"defaultActiveThreadPercentage": 40, "defaultPinnedDeviceMemoryLimit": "10Gi"}
    parameters = {"sharing": {"strategy": "MPS", "mpsConfig": mps}}
    for claim, held, config in [
        ("mig", name, []),
        ("mps", "gpu-0", [{"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]),
    ]:
        results = [{"request": "gpu", "driver": "gpu.nvidia.com", "device": held}]
        status = {"allocation": {"devices": {"results": results, "config": config}}}
        metadata = {"namespace": "team", "name": claim}
        node.api.put("resourceclaims", {"metadata": metadata, "status": status})
        node.put_pod(SimPod("team", claim, [SimContainer(claims=[(claim, held)])]))
    agent = start_agent(node)
    agent.expect("mig_uuid", "container_allocated_ratio", {second.uuid: 3 / 7}, pod="mig")
    metrics = agent.expect("pod", "container_compute_limit_ratio", {"mps": 0.4}, sharing="mps")
    assert metrics.value("container_memory_allocated_bytes", pod="mps", gpu="1") == 10 * GIB


def reservation(group, uuid, namespace="kai-resource-reservation"):
    return pod(f"r-{group}", grants=[uuid], namespace=namespace, labels={"runai-gpu-group": group})


def consumer(annotations, labels=None):
    containers = Container("setup", "init"), Container("main"), Container("other")
    return pod("a", *containers, annotations=annotations, labels=labels or {"runai-gpu-group": "g"})


@pytest.mark.parametrize("namespace", ["kai-resource-reservation", "runai-reservation"])
def test_kai_by_memory_for_a_named_container(namespace):
    job = consumer({"gpu-memory": "4000", "gpu-fraction-container-name": "other"})
    found = holdings(reservation("g", B, namespace), job)
    assert shares(found) == {("a", "other", B): (0.25, 4000)}
    assert found.sharing == {A: "exclusive", B: "kai"}


def test_kai_over_two_cards():
    job = consumer({"gpu-fraction": "0.3"}, {"runai-gpu-group/g": "g", "runai-gpu-group/h": "h"})
    found = holdings(reservation("g", A), reservation("h", B), job)
    assert shares(found) == {("a", "main", A): (0.3, 4800), ("a", "main", B): (0.3, 4800)}


@pytest.mark.parametrize("fraction", ["nan", "inf", "-1", "0", "2", "half", ""])
def test_a_malformed_fraction_is_unknown_and_raises_no_flag(fraction):
    found = holdings(reservation("g", A), consumer({"gpu-fraction": fraction}))
    assert (found.allocations, found.settled) == ((), set())


def test_a_tenants_pod_cannot_pass_for_a_reservation():
    found = holdings(reservation("g", A, namespace="team"))
    assert shares(found) == {("r-g", "main", A): (1, 16000)}


def test_kais_annotations_excuse_no_squatter_where_kai_does_not_run():
    assert holdings(consumer({"gpu-fraction": "0.1"})).settled == {"a"}
