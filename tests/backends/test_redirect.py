"""What Megatron and its scripts ask of "cuda" works on every backend."""

import pytest
import torch

from tests.support import DEVICE

pytestmark = pytest.mark.each_backend


@pytest.mark.parametrize("device", ["cuda", "cuda:0", torch.device("cuda"), 0], ids=str)
def test_cuda_means_the_backends_device(device):
    x = torch.ones(2)
    made = [
        torch.zeros(2, device=device),
        x.to(device),
        x.to(device=device),
        x.new_ones(2, device=device),
        x.cuda(),
    ]
    made.append(torch.nn.Linear(1, 1).to(device).weight)
    assert {tensor.device.type for tensor in made} == {DEVICE}


def test_megatron_sees_cuda_tensor_types():
    x = torch.ones(1, dtype=torch.bfloat16, device="cuda")
    assert eval("x.type()", {"__name__": "megatron.probe", "x": x}) == "torch.cuda.BFloat16Tensor"
    assert x.type(torch.float32).dtype == torch.float32


def test_nccl_means_the_backends_collectives():
    expected = {"npu": "hccl", "cpu": "gloo", "cuda": "nccl"}[DEVICE]
    group = torch.distributed.new_group([0], backend="nccl")
    assert torch.distributed.get_backend() == torch.distributed.get_backend(group) == expected
    x = torch.ones(2, device="cuda")
    torch.distributed.broadcast(x, 0, group)  # this asks for the device's capability
    assert x.tolist() == [1, 1]


def test_streams_events_and_nvtx():
    stream, start, end = (
        torch.cuda.Stream(),
        *(torch.cuda.Event(enable_timing=True) for _ in range(2)),
    )
    start.record()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("work"):
        torch.cuda.nvtx.range_push("inner")
        x = torch.ones(4, device="cuda") * 2
        torch.cuda.nvtx.range_pop()
        end.record()
    x.record_stream(torch.cuda.current_stream())
    end.synchronize()
    assert x.sum().item() == 8
    assert start.elapsed_time(end) >= 0


def test_topk_need_not_sort():
    values, indices = torch.topk(torch.tensor([1.0, 3, 2], device="cuda"), k=2, sorted=False)
    assert sorted(zip(values.tolist(), indices.tolist(), strict=True)) == [(2, 2), (3, 1)]


def test_a_path_that_says_cuda_is_left_alone(tmp_path):
    path = str(tmp_path / "from_cuda.pt")
    torch.save(torch.arange(3, device="cuda"), path)
    assert torch.load(path).tolist() == torch.load(path, "cpu", mmap=True).tolist() == [0, 1, 2]
