import logging

import pytest
import torch

from tests.skips import needs_training
from tests.support import DEVICE

pytestmark = needs_training


def test_no_kernel_is_compiled(monkeypatch):
    from megatron.core.datasets import utils
    from megatron.training import initialize

    utils.compile_helpers()  # a fresh checkout builds its helper
    monkeypatch.setenv("PATH", "")  # no make, nvcc or ninja
    initialize._compile_dependencies()
    from megatron.core.datasets import helpers

    assert helpers.build_sample_idx


def log_a_record():
    import contextlib
    import io

    from megatron.training.log_handler import CustomHandler

    with contextlib.redirect_stdout(io.StringIO()) as output:
        handler = CustomHandler()
        for name in ("megatron", "torch.distributed"):
            handler.handle(logging.makeLogRecord({"name": name, "msg": f"from {name}"}))
    return output.getvalue()


def test_only_the_first_rank_logs(ranks):
    assert ranks(2).call_all(log_a_record) == ["from megatron\n", ""]


@pytest.mark.parametrize("backend", ["hccl", "npu:hccl,cpu:gloo", "gloo"])
def test_the_signal_handler_finds_the_device(monkeypatch, backend):
    from megatron.training.dist_signal_handler import get_device

    monkeypatch.setattr(torch.distributed, "get_backend", lambda: backend)
    if backend == "gloo":
        assert get_device() == torch.device("cpu")
    else:
        assert (get_device(), get_device(1)) == (torch.device(DEVICE), torch.device(DEVICE, 1))
