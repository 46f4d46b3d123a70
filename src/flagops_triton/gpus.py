"""Whether this host has a GPU. It asks the hardware, since a broken driver reports none."""

from pathlib import Path

ROOT = Path("/")
# By the build of torch: the PCI vendor, and the files of its driver, of WSL and of Jetson boards.
_SIGNS = {
    "cuda": (
        "0x10de",
        "dev/nvidia*",
        "proc/driver/nvidia/gpus/*",
        "dev/dxg",
        "etc/nv_tegra_release",
    ),
    "hip": ("0x1002", "dev/kfd", "dev/dxg"),
    "xpu": ("0x8086", "dev/dxg"),
}
_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # a sandbox may list what it does not show
        return ""


def sign_of_one() -> Path | None:
    """A file that shows a GPU of the kind that this torch was built for."""
    from torch import version

    for kind, (vendor, *patterns) in _SIGNS.items():
        if not getattr(version, kind, None):
            continue
        for device in ROOT.glob("sys/bus/pci/devices/*"):
            is_theirs = _read(device / "vendor").startswith(vendor)
            if is_theirs and _read(device / "class").startswith(_CLASSES):
                return device
        for pattern in patterns:
            for path in ROOT.glob(pattern):
                return path
    return None
