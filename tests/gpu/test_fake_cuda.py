"""The pretend GPUs refuse what CUDA refuses, and count what it would cost."""

import pytest
import torch
from fake_cuda import fake_cuda

MISTAKES = {
    "a GPU with the CPU": lambda x: x + torch.ones(4),
    "two GPUs": lambda x: torch.cat([x, x.to("cuda:1")]),
    "an index on another device": lambda x: torch.ones(4)[x.long()],
    "assigning from another device": lambda x: x.__setitem__([0, 1], torch.ones(2)),
    "numpy": lambda x: x.numpy(),
    "a product of integers": lambda x: x.long() @ x.long(),
    "a CPU generator": lambda x: x.normal_(generator=torch.Generator()),
    "a GPU that is not there": lambda x: x.to("cuda:2"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_and_is_recorded_with_its_place(mistake):
    with fake_cuda(count=2) as gpus, pytest.raises((RuntimeError, TypeError)):
        MISTAKES[mistake](torch.ones(4, device="cuda"))
    (fault,) = gpus.faults
    assert "test_fake_cuda.py" in fault


def test_results_views_and_gradients_stay_on_their_device():
    with fake_cuda(count=2):
        layer = torch.nn.Linear(4, 2).to("cuda:1")
        with torch.device("cuda:1"):
            output = layer(torch.ones(3, 4)) * torch.tensor(2.0, device="cpu")
        (gradient,) = torch.autograd.grad(output.sum(), layer.bias)
        assert output[0].device == torch.device("cuda:1")
        assert gradient.device == torch.device("cuda:1")
        assert gradient.cpu().numpy().tolist() == [6, 6]


def test_memory_runs_out_and_comes_back():
    with fake_cuda(memory=1000):
        first = torch.zeros(200, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            first.clone()
        del first
        assert torch.cuda.mem_get_info() == (1000, 1000)


def test_reads_and_blocking_copies_count_as_waits():
    with fake_cuda() as gpus:
        values = torch.ones(4).pin_memory().to("cuda", non_blocking=True) + 1
        assert gpus.waits.total() == 0
        values.tolist()
        values.cpu()
        values[values > 0]
        torch.ones(4).cuda()
        assert gpus.waits.total() == 4
