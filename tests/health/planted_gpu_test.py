"""`meshctl.worker.gpu_test` on the CPU, with the fault that its argument names."""

import sys
import time

from meshctl.worker import gpu_test, result


def plant(fault, patch=setattr):
    if fault == "crash":
        raise RuntimeError("CUDA error: unspecified launch failure")
    if fault == "stuck":
        time.sleep(1000)
    import torch

    matmul, copy, calls = torch.matmul, torch.Tensor.copy_, []

    def faulty_matmul(a, b):
        calls.append(None)
        product = matmul(a, b)
        if fault == "wrong" or (fault == "once" and len(calls) == 6):
            product[3, 5] += 1
        return product

    def stuck_bit(block, values):
        copy(block, values)[7] |= 1

    patch(torch, "matmul", faulty_matmul)
    if fault == "memory":
        patch(torch.Tensor, "copy_", stuck_bit)


if __name__ == "__main__":
    plant(sys.argv[1])
    result.say(gpu_test.run("cpu"))
