"""What NVIDIA's DRA driver records in ResourceSlices and ResourceClaims."""

from typing import Any

import msgspec

from gputally.clients.kubernetes import Api, ApiError
from gputally.model.cluster import ClaimedDevice, ClaimSharing
from gputally.sources.kubernetes import objects
from gputally.sources.kubernetes.quantity import parse_quantity

DRIVER = "gpu.nvidia.com"
GROUPS = tuple(f"/apis/resource.k8s.io/{version}" for version in ("v1", "v1beta2", "v1beta1"))


def device_uuids(resource_slice: objects.ResourceSlice) -> dict[str, str]:
    uuids = {}
    for device in resource_slice.spec.devices or ():
        attributes = device.attributes or device.basic.get("attributes", {})
        if uuid := _dig(attributes, "uuid", "string"):
            uuids[device.name] = str(uuid)
    return uuids


async def fetch_sharing(api: Api, claimed: ClaimedDevice) -> ClaimSharing:
    """Claims cannot be selected by node, and never change once allocated, so each is read once."""
    for group in GROUPS:
        try:
            path = f"{group}/namespaces/{claimed.namespace}/resourceclaims/{claimed.claim}"
            return parse_sharing(msgspec.json.decode(await api.get(path)), claimed.device)
        except ApiError as error:
            if error.status != 404:
                raise
        except msgspec.DecodeError:
            break
    return ClaimSharing()


def parse_sharing(claim: Any, device: str) -> ClaimSharing:
    devices = _dig(claim, "status", "allocation", "devices")
    results = [each for each in _dig(devices, "results") or () if each.get("driver") == DRIVER]
    position = next((at for at, each in enumerate(results) if each.get("device") == device), None)
    if position is None:
        return ClaimSharing()
    request = results[position].get("request", "")
    sharing = None
    for config in _dig(devices, "config") or ():  # later ones take precedence
        applies = {request, request.partition("/")[0]} & set(config.get("requests") or [request])
        if applies and _dig(config, "opaque", "driver") == DRIVER:
            sharing = _dig(config, "opaque", "parameters", "sharing") or sharing
    # Tenants write the parameters, and the API server does not check their shape.
    threads = _dig(sharing, "mpsConfig", "defaultActiveThreadPercentage")
    by_device = _dig(sharing, "mpsConfig", "defaultPerDevicePinnedMemoryLimit")
    return ClaimSharing(
        admin_access=bool(results[position].get("adminAccess")),
        strategy=str(_dig(sharing, "strategy") or ""),
        thread_percent=threads if isinstance(threads, int | float) and 0 < threads <= 100 else None,
        memory_limit=parse_quantity(_dig(sharing, "mpsConfig", "defaultPinnedDeviceMemoryLimit")),
        memory_limit_by_device={
            key: limit
            for key, text in (by_device.items() if isinstance(by_device, dict) else ())
            if (limit := parse_quantity(text))
        },
        position=position,
    )


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
