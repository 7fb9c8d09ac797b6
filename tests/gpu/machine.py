"""Whether this machine and this Python can run the scenarios. It needs only the standard library.

Run as a module, it imports what the scenarios do, and prints a line on the GPU and the versions.
"""

import ctypes
import importlib.metadata
import platform
import re
import sys

_TEST_PACKAGES = ("hypothesis", "pytest", "pytest-timeout")
_CUDA_ERROR_STUB_LIBRARY, _CUDA_ERROR_NO_DEVICE = 34, 100


def why_no_gpu():
    """This asks the driver, since a GPU that torch cannot use is a failure and not a skip."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return f"there is no NVIDIA driver ({error})"
    reasons = {
        _CUDA_ERROR_STUB_LIBRARY: "there is no NVIDIA driver, only CUDA's stub of one",
        _CUDA_ERROR_NO_DEVICE: "the NVIDIA driver shows no GPU",
    }
    return reasons.get(driver.cuInit(0))


def missing_packages(root):
    import tomllib  # which a Python that is too old lacks, and that one is told so first

    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["train"], *_TEST_PACKAGES]
    return [requirement for requirement in needed if not _is_installed(requirement)]


def _is_installed(requirement):
    return any(importlib.metadata.distributions(name=re.match(r"[\w.-]+", requirement)[0]))


def _describe(device):
    import torch
    import torchft  # noqa: F401 (it fails beside too new an opentelemetry)

    import tests.site  # noqa: F401

    versions = (
        f"torch {torch.__version__}, torchft {importlib.metadata.version('torchft')}, "
        f"Python {platform.python_version()}"
    )
    if device == "cpu":
        return f"A rehearsal on the CPU, with gloo for NCCL: {versions}"
    if not (torch.version.cuda and torch.distributed.is_nccl_available()):
        sys.exit(f"torch {torch.__version__} was built without CUDA or NCCL")
    torch.ones(1, device="cuda").item()  # raises with the reason, such as too old a driver
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    gpu = torch.cuda.get_device_name(0)
    return f"{gpu}, driver {_driver()}, CUDA {torch.version.cuda}, NCCL {nccl}, {versions}"


def _driver():
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        return f"unknown ({error})"


if __name__ == "__main__":
    print(_describe(sys.argv[1]))
