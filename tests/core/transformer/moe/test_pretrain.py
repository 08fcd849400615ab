"""Sparse models through Megatron's own command line and loop."""

import pytest

from tests.harness.pretraining import run_pretrain
from tests.skips import needs_training, release_in
from tests.training.scripts import STYLES, data_flags
from tests.training.test_checkpointing import save_as_stock_would

pytestmark = needs_training
RECIPE = (
    f"{STYLES['llama']} --bf16 --use-distributed-optimizer --overlap-grad-reduce "
    "--overlap-param-gather --num-experts 4 --expert-model-parallel-size 2 --moe-grouped-gemm "
    "--moe-permute-fusion --moe-permutation-async-comm --moe-z-loss-coeff 1e-3 "
    "--moe-router-load-balancing-type softmax_topk --moe-input-jitter-eps 0.1"
)


def test_megatrons_defaults_train(pretrainers):
    biases = "" if release_in(since="0.15") else "--disable-bias-linear"
    steps, _ = pretrainers.call_all(run_pretrain, f"{data_flags()} --num-experts 4 {biases}")[-1]
    assert steps[4][0] < steps[1][0] - 0.1


@pytest.mark.parametrize("dispatcher", ["allgather", "alltoall"])
@pytest.mark.variations("allgather")
def test_an_ascend_recipe_trains_and_its_jitter_flag_turns_the_jitter_off(pretrainers, dispatcher):
    flags = f"{data_flags()} {RECIPE} --moe-token-dispatcher-type {dispatcher} --eval-iters 0"
    jittered, off, without = (
        pretrainers.call_all(run_pretrain, variant)[-1][0]
        for variant in (
            flags,
            f"{flags} --input-jitter",
            flags.replace("--moe-input-jitter-eps 0.1", ""),
        )
    )
    assert off == without != jittered
    assert off[4][0] < off[1][0] - 0.1


def test_the_saved_flags_show_that_stocks_state_is_for_other_experts(pretrainers, tmp_path):
    by_position = "" if release_in(since="0.15") else "--no-ckpt-fully-parallel-save"
    flags = f"{data_flags()} {RECIPE} {by_position} --eval-iters 0 --save-interval 4"
    pretrainers.call(save_as_stock_would, f"{flags} --save {tmp_path}")
    off = "--no-moe-grouped-gemm" if release_in(since="0.21") else ""
    sequential = f"{flags.replace('--moe-grouped-gemm', off)} --load {tmp_path}"
    assert "Turn --moe-grouped-gemm on" in pretrainers.call(run_pretrain, sequential)
