import logging

import pytest
import torch.distributed as dist
from megatron.core import parallel_state

from tests.harness import workload
from tests.skips import not_on_cuda


def expert_group(tp):
    with workload.model_parallel(tp=tp, ep=2):
        members = dist.get_process_group_ranks(parallel_state.get_expert_parallel_group())
        return (
            members,
            parallel_state.get_expert_parallel_rank(),
            parallel_state.get_expert_parallel_world_size(),
        )


@pytest.mark.parametrize(
    ("tp", "expected"),
    [
        (1, [([0, 1], 0, 2), ([0, 1], 1, 2), ([2, 3], 0, 2), ([2, 3], 1, 2)]),
        (2, [([0, 2], 0, 2), ([1, 3], 0, 2), ([0, 2], 1, 2), ([1, 3], 1, 2)]),
    ],
)
def test_expert_groups_are_runs_of_the_data_parallel_group(ranks, tp, expected):
    assert ranks(4).call_all(expert_group, tp) == expected


def test_the_expert_accessors_before_set_up(monkeypatch):
    with pytest.raises((AssertionError, RuntimeError), match="not initialized"):
        parallel_state.get_expert_parallel_group()
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    assert (
        parallel_state.get_expert_parallel_rank()
        == parallel_state.get_expert_parallel_world_size()
        == 0
    )


def test_overrides_hold_until_the_groups_are_destroyed():
    def position():
        return (
            parallel_state.get_expert_model_parallel_rank(),
            parallel_state.get_expert_parallel_world_size(),
        )

    with workload.model_parallel():
        parallel_state.set_expert_model_parallel_rank(3)
        parallel_state.set_expert_model_parallel_world_size(8)
        assert position() == (3, 8)
    with workload.model_parallel():
        assert position() == (0, 1)


def test_the_groups_are_logged(caplog):
    with caplog.at_level(logging.INFO, "megatron_npu"), workload.model_parallel():
        assert "tensor [0], pipeline [0], data [0], expert [0]" in caplog.text


@not_on_cuda
def test_nccls_tuning_is_set_aside_with_a_notice(tmp_path, notices):
    (tmp_path / "nccl.yaml").write_text("tp: {cga_cluster_size: 2, max_ctas: 8}")
    parallel_state.initialize_model_parallel(
        nccl_communicator_config_path=str(tmp_path / "nccl.yaml")
    )
    parallel_state.destroy_model_parallel()
    assert "has no effect" in notices()[0]
