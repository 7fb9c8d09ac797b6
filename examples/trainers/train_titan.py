"""torchtitan's torchft trainer, made to run on CPUs. It takes torchtitan's own arguments.

torchtitan 0.2.2 expects GPUs. With them, run `python -m torchtitan.experiments.ft.train` instead.
"""

import sys
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule


def cpu_as_a_device():
    """Answers what torchtitan asks of `torch.cuda`, which is mostly for its memory metrics."""
    device = mock.Mock()
    device.get_device_name.return_value = "CPU"
    device.get_device_properties.return_value.total_memory = 1
    device.memory_stats.return_value = {}
    device.current_device.return_value = 0
    return device


def divide_after_summing(module, factor, divide=FSDPModule.set_gradient_divide_factor):
    """FSDP would scale inside the collective, with PREMUL_SUM, which gloo lacks."""
    module.set_force_sum_reduction_for_comms(True)
    divide(module, factor)


if __name__ == "__main__":
    FSDPModule.set_gradient_divide_factor = divide_after_summing
    sys.modules["torchtitan.models.moe.kernels"] = mock.Mock()  # it needs Triton; Llama does not
    # torchtitan chooses its device once, on import.
    with mock.patch.multiple(
        torch._utils,
        _get_available_device_type=lambda: "cpu",
        _get_device_module=lambda _: cpu_as_a_device(),
    ):
        from torchtitan.tools import utils
    utils.get_peak_flops = lambda _: float("inf")  # it would run lspci, to name the GPU

    from torchtitan.experiments.ft.train import FTTrainer
    from torchtitan.train import main

    main(FTTrainer)
