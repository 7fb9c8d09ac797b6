"""Made-up sysfs trees, and surveys of them."""

import ipaddress

from meshctl.rdma.host import survey


def put(folder, **contents):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        if content is not None:
            (folder / name).write_text(f"{content}\n")


def pci_device(root, *path, **contents):
    """A device below the bridges in `path`, each named by its address."""
    folder = root.joinpath("devices", "pci0000:00", *path)
    put(folder, **contents)
    (root / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "bus/pci/devices" / path[-1]).symlink_to(folder)
    return folder


def adapter(root, name, *, layer="InfiniBand", rate=400, gids=None, pci=None, **files):
    """`gids` maps a slot to an address and its RoCE version."""
    device = root / "class" / "infiniband" / name
    put(device, node_type=files.pop("node_type", "1: CA"), fw_ver=files.pop("firmware", "28.1"))
    port = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": f"{rate} Gb/sec (4X NDR)"}
    put(device / "ports/1", link_layer=layer, **port | files)
    if pci:
        (device / "device").symlink_to(pci)
    for slot in range(16) if gids is not None else ():
        address, version = gids.get(slot, ("::", None))
        address = ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}")
        put(device / "ports/1/gids", **{str(slot): address.exploded})
        if version:
            kind = "RoCE v2" if version == 2 else "IB/RoCE v1"
            put(device / "ports/1/gid_attrs/types", **{str(slot): kind})


def roce(root, name, gids, **files):
    adapter(root, name, layer="Ethernet", gids=gids, **files)


def survey_of(root, devices=None, dev=None):
    return survey.from_capture(root, devices, dev)


def codes(found, severity=None):
    return [f.code for f in found.findings if severity in (None, f.severity)]
