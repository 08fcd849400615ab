"""Checkpoints through Megatron's own `pretrain`, run again and again in a pretrainers of ranks."""

import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.harness.pretraining import run_pretrain
from tests.harness.ranks import RankDiedError
from tests.harness.watching import train
from tests.skips import needs_training, release_in
from tests.training.scripts import STYLES, data_flags, logged, pretrain

pytestmark = needs_training
LLAMA = f"{STYLES['llama']} --eval-iters 0"
DISTRIBUTED = f"{LLAMA} --bf16 --use-distributed-optimizer"


def rewind(folder, iteration):
    Path(folder, "latest_checkpointed_iteration.txt").write_text(str(iteration))
    Path(folder, "latest_train_state.pt").unlink(missing_ok=True)


CASES = {
    "torch": "--ckpt-format torch --tensor-model-parallel-size 2 --sequence-parallel",
    "torch, distributed": f"{DISTRIBUTED} --ckpt-format torch",
    "torch_dist, fp16": f"{LLAMA} --fp16 --initial-loss-scale 64 --pipeline-model-parallel-size 2 "
    "--num-layers 3 --num-layer-list 1,2",
    "torch_dist, distributed": f"{DISTRIBUTED} --overlap-grad-reduce --overlap-param-gather",
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.variations("torch", "torch_dist, fp16")
def test_a_resumed_run_ends_with_the_same_bits(pretrainers, tmp_path, case):
    flags = f"{data_flags()} {CASES[case]} --hidden-dropout 0.1 --attention-dropout 0.1"
    whole = pretrainers.call_all(run_pretrain, f"{flags} --save {tmp_path} --save-interval 2")
    rewind(tmp_path, 2)
    resumed = pretrainers.call_all(run_pretrain, f"{flags} --load {tmp_path}")
    # Before 0.20 the second line of a log averages two steps, so only the first compares.
    assert (list(resumed[-1][0]), resumed[-1][0][3]) == ([3, 4], whole[-1][0][3])
    assert [weights for _, weights in resumed] == [weights for _, weights in whole]


@pytest.mark.releases(since="0.21", reason="earlier releases refuse to save such a bucket")
def test_it_resumes_although_a_rank_has_only_padding_of_a_bucket(pretrainers, tmp_path):
    """A norm's 64 weights are a bucket, which is padded to 128 and cut in two."""
    flags = f"{DISTRIBUTED} --overlap-grad-reduce --ddp-bucket-size 1 --train-iters 2"
    whole = train(pretrainers, f"{flags} --save {tmp_path} --save-interval 1")
    train(pretrainers, f"{flags} --load {tmp_path} --ckpt-step 1").assert_ends_as(whole)


@pytest.mark.releases(before="0.20", reason="needs nvidia-resiliency-ext from 0.20")
def test_async_save_resumes_with_the_same_bits(pretrainers, tmp_path):
    flags = f"{DISTRIBUTED} --hidden-dropout 0.1"
    saving = f"--save {tmp_path} --save-interval 2 --async-save --use-persistent-ckpt-worker"
    # In processes of their own, whose checkpoint workers must come up adapted.
    whole = logged(pretrain(f"{flags} {saving}", ranks=2))
    rewind(tmp_path, 2)
    resumed, _ = pretrainers.call_all(run_pretrain, f"{data_flags()} {flags} --load {tmp_path}")[-1]
    assert (list(resumed), resumed[3]) == ([3, 4], whole[3])


@pytest.mark.host
@pytest.mark.releases(since="0.20", reason="earlier releases have a writer of their own")
def test_without_nvidias_package_an_async_save_is_a_plain_one(pretrainers, tmp_path):
    saving = f"--save {tmp_path} --save-interval 4 --async-save --use-persistent-ckpt-worker"
    assert "--async-save is off" in train(pretrainers, saving).notices
    assert (tmp_path / "iter_0000004/.metadata").exists()


def test_torch_format_files_load_only_under_the_layers_that_saved_them(pretrainers, tmp_path):
    flags = f"{data_flags()} {LLAMA} --ckpt-format torch"
    pretrainers.call(run_pretrain, f"{flags} --save {tmp_path} --save-interval 4")
    message = pretrainers.call(
        run_pretrain, f"{flags} --load {tmp_path} --finetune --transformer-impl local"
    )
    assert "Pass --transformer-impl transformer_engine" in message


def test_torch_format_files_load_only_under_the_stages_that_saved_them(pretrainers, tmp_path):
    flags = f"{data_flags()} {LLAMA} --ckpt-format torch"
    flags += " --pipeline-model-parallel-size 2 --num-layers 4"
    pretrainers.call(
        run_pretrain, f"{flags} --num-layer-list 3,1 --save {tmp_path} --save-interval 4"
    )
    assert "Pass --num-layer-list 3,1" in pretrainers.call(
        run_pretrain, f"{flags} --load {tmp_path} --finetune"
    )


def save_as_stock_would(flags):
    """Without our record of the layers in the optimizer's state."""
    from megatron.core.optimizer import DistributedOptimizer

    with mock.patch.object(
        DistributedOptimizer, "state_dict", DistributedOptimizer.state_dict.__wrapped__
    ):
        run_pretrain(flags)


def test_stocks_optimizer_state_by_position_is_refused_by_the_other_layers(pretrainers, tmp_path):
    by_position = "" if release_in(since="0.15") else "--no-ckpt-fully-parallel-save"
    flags = f"{data_flags()} {DISTRIBUTED} {by_position}"
    pretrainers.call(
        save_as_stock_would, f"{flags} --transformer-impl local --save {tmp_path} --save-interval 2"
    )
    rewind(tmp_path, 2)
    assert "Pass --transformer-impl local" in pretrainers.call(
        run_pretrain, f"{flags} --load {tmp_path}"
    )
    steps, _ = pretrainers.call_all(run_pretrain, f"{flags} --load {tmp_path} --no-load-optim")[-1]
    assert list(steps) == [3, 4]


@pytest.mark.parametrize("ckpt_format", ["torch", "torch_dist"])
def test_a_save_killed_half_way_leaves_the_previous_checkpoint_loadable(
    pretrainers, tmp_path, ckpt_format
):
    flags = f"{data_flags()} {LLAMA} --ckpt-format {ckpt_format}"
    _, expected = pretrainers.call(run_pretrain, flags)
    flags += f" --save {tmp_path} --save-interval 2 --load {tmp_path}"
    with pytest.raises(RankDiedError) as caught:
        pretrainers.call(run_pretrain, flags, 4)
    assert set(caught.value.statuses) - {None} == {-signal.SIGKILL}
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "2"
    assert list((tmp_path / "iter_0000004").rglob("*"))
    steps, weights = pretrainers.call_all(run_pretrain, flags)[-1]
    assert (list(steps), weights) == ([3, 4], expected)


def determinism():
    state = torch.are_deterministic_algorithms_enabled(), os.environ.get("HCCL_DETERMINISTIC")
    torch.use_deterministic_algorithms(False)
    return *state, os.environ.get("PYTHONHASHSEED")


def test_use_deter_comp_gives_runs_that_repeat(pretrainers):
    flags = f"{data_flags()} {DISTRIBUTED} --use-deter-comp --seed 7 --use-flash-attn"
    assert pretrainers.call_all(run_pretrain, flags) == pretrainers.call_all(run_pretrain, flags)
    assert pretrainers.call_all(determinism) == [(True, "true", "7")] * 2
