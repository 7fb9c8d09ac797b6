"""Which changes of a model keep an updated replica out of the quorum's collectives."""

import pytest
import torch

from meshctl.worker.compat import shapes


def state(width=4, *, bias=True, has_stepped=False, buffered=0):
    net = torch.nn.Linear(2, width, bias=bias)
    adam = torch.optim.Adam(net.parameters())
    if has_stepped:
        net(torch.ones(2)).sum().backward()
        adam.step()
    data = {"tokens": torch.arange(buffered)}
    return {"default": {"net": net.state_dict(), "adam": adam.state_dict(), "data": data}}


def test_a_new_optimizer_and_another_place_in_the_data_are_no_difference():
    assert list(shapes.differences(state(), state(has_stepped=True, buffered=7))) == []


@pytest.mark.parametrize(
    ("own", "theirs", "words"),
    [
        ({"width": 8}, {}, "net.weight is [8, 2] in the new code, and [4, 2] in the replicas"),
        ({}, {"bias": False}, "net.bias is [4] in the new code, and missing in the replicas"),
        ({"bias": False}, {}, "net.bias is missing in the new code, and [4] in the replicas"),
    ],
)
def test_a_changed_tensor_is_named(own, theirs, words):
    assert next(shapes.differences(state(**own), state(**theirs))).startswith(words)
