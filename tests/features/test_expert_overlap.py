"""Runs that hide the experts' all-to-all train, save and resume as those that wait for it."""

import functools

import pytest

from megatron_npu.ops import delayed
from tests.data import corpus
from tests.harness.watching import train
from tests.skips import needs_training, release_in
from tests.training.runs import under_each_script
from tests.training.scripts import STYLES

pytestmark = needs_training

MOE = STYLES["llama"].replace("--group-query-attention --num-query-groups 2", "")
MOE += " --bf16 --train-iters 3 --global-batch-size 16 --init-method-std 0.1"
MOE += " --attention-dropout 0 --hidden-dropout 0 --num-experts 4 --expert-model-parallel-size 2"
MOE += " --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-aux-loss-coeff 0.1"
MOE += " --moe-ffn-hidden-size 64 --n-shared-experts 2"
OVERLAPPED_DDP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
TP = "--tensor-model-parallel-size 2 --sequence-parallel --expert-tensor-parallel-size 1"
MLA = "--multi-latent-attention --qk-layernorm --q-lora-rank 32"
MLA += " --kv-lora-rank 16 --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16"
WITHIN, BETWEEN = "--moe-alltoall-overlap-comm", "--moe-fb-overlap"
# The gradients of the shared and the routed experts' input are added in another order.
ROUNDING = 6e-4
COUNTED = {
    "shared": "megatron.core.transformer.moe.shared_experts.SharedExpertMLP.get_output",
    "delayed": f"{delayed.__name__}.afterwards",
    "fused loss": "megatron_npu.features.fused_loss.loss_per_token",
    "refills": "megatron_npu.features.recomputation._activation_of",
}
if release_in(since="0.14"):
    COUNTED["plans"] = "megatron.core.models.gpt.GPTModel.build_schedule_plan"
BESIDE = {
    "plain DDP": "",
    "recomputation": f"{FULL} {OVERLAPPED_DDP} --swap-optimizer",
    "remainders": f"{OVERLAPPED_DDP} --reuse-fp32-param",
    "dropped outputs": "--recompute-norm --recompute-activation-function",
    "TP": f"{TP} {OVERLAPPED_DDP}",
    "CP": "--context-parallel-size 2 --eod-mask-loss",
    "MLA and a dense layer": f"{MLA} --first-k-dense-replace 1 {OVERLAPPED_DDP}",
    "MTP": "--mtp-num-layers 1 --mtp-mem-efficient-logits",
    "one expert a rank": "--num-experts 2 --moe-router-topk 2",
    "capacity": "--moe-expert-capacity-factor 1",
    "no accumulation fusion": f"--no-gradient-accumulation-fusion {OVERLAPPED_DDP}",
    "small buckets": f"{OVERLAPPED_DDP} --ddp-bucket-size 200"
    + " --moe-shared-expert-gate" * release_in(since="0.16"),
    "local layers": "--transformer-impl local",
    "masks": "--reset-attention-mask --reset-position-ids",
}


@functools.cache
def plain(pool, flags, script=None):
    return train(pool, f"{MOE} {flags}", COUNTED, script)


@under_each_script
def test_within_a_layer(pretrainers, script):
    ours = train(pretrainers, f"{MOE} {OVERLAPPED_DDP} {WITHIN}", COUNTED, script)
    without = plain(pretrainers, OVERLAPPED_DDP, script)
    ours.assert_ends_as(without, ROUNDING)
    assert ours.calls["shared"] > without.calls["shared"] == without.calls["delayed"] == 0
    assert bool(ours.calls["delayed"]) == release_in(since="0.18")


@pytest.mark.exhaustive
@pytest.mark.releases(since="0.18", reason="has the flag")
def test_delayed_weight_gradients_change_no_bit(pretrainers):
    flag = "--overlap-dispatch-backward-with-experts-wgrad"
    ours = train(pretrainers, f"{MOE} {OVERLAPPED_DDP} {flag}", COUNTED)
    ours.assert_ends_as(plain(pretrainers, OVERLAPPED_DDP))
    assert ours.calls["delayed"] == 3 * 4 * 2 * 4  # steps, micro-batches, layers, weights


@pytest.mark.releases(since="0.14", reason="has the schedule")
@under_each_script
def test_between_micro_batches(pretrainers, script):
    ours = train(pretrainers, f"{MOE} {OVERLAPPED_DDP} {BETWEEN}", COUNTED, script)
    without = plain(pretrainers, OVERLAPPED_DDP, script)
    ours.assert_ends_as(without, ROUNDING)
    assert ours.calls["plans"] == 3 * 4
    assert ours.calls["delayed"] == 3 * 4 * 2 * 8  # attention's and the shared experts' too
    assert ours.calls["fused loss"] == without.calls["fused loss"] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("other", BESIDE)
@pytest.mark.parametrize("overlap", [WITHIN, BETWEEN])
def test_with_other_features(pretrainers, tmp_path, overlap, other):
    flags = f"{MOE} {BESIDE[other]} {overlap}"
    ours = train(pretrainers, f"{flags} --save {tmp_path} --save-interval 2", COUNTED)
    without = plain(pretrainers, BESIDE[other])
    ours.assert_ends_as(without, ROUNDING)
    assert ours.calls["refills"] == without.calls["refills"]
    if release_in(since="0.21"):
        assert ours.calls["plans" if overlap == BETWEEN else "shared"] or ours.calls["delayed"]
    resuming = f"--load {tmp_path} --ckpt-step 2"
    assert train(pretrainers, f"{flags} {resuming}").weights == ours.weights
    train(pretrainers, f"{MOE} {BESIDE[other]} {resuming}").assert_ends_as(ours, ROUNDING)


@pytest.mark.exhaustive
@pytest.mark.releases(since="0.14", reason="has the schedule")
@pytest.mark.parametrize(
    "flags",
    ["", "--recompute-granularity full --recompute-method block --recompute-num-layers 1"],
    ids=["kept", "by block"],
)
def test_with_virtual_stages(four_pretrainers, flags):
    flags += f" {MOE} {OVERLAPPED_DDP} --pipeline-model-parallel-size 2 --num-layers 4"
    flags += " --num-layers-per-virtual-pipeline-stage 1 --enable-recompute-layers-per-pp-rank"
    ours = train(four_pretrainers, f"{flags} {BETWEEN}", COUNTED)
    ours.assert_ends_as(train(four_pretrainers, flags), ROUNDING)
    assert ours.calls["plans"] or "Megatron 0.21 beside full recomputation" in ours.notices


@pytest.mark.host
@pytest.mark.releases(since="0.14", reason="has the schedule")
def test_a_script_that_cannot_plan_trains_without_the_schedule(pretrainers, tmp_path):
    (script := tmp_path / "own.py").write_text(
        "from unittest import mock\n"
        "from megatron_npu.features import gpt_script\n"
        "step = gpt_script.forward_step\n"
        "with mock.patch.object(gpt_script, 'forward_step', lambda x, model: step(x, model)):\n"
        "    gpt_script.pretrain_gpt()\n"
    )
    ours = train(pretrainers, f"{MOE} {OVERLAPPED_DDP} {BETWEEN}", COUNTED, str(script))
    ours.assert_ends_as(plain(pretrainers, OVERLAPPED_DDP))
    assert "takes no return_schedule_plan" in ours.notices
    assert ours.calls["plans"] == ours.calls["delayed"] == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["", FULL], ids=["kept", "recomputed"])
def test_each_micro_batch_keeps_its_own_padding(pretrainers, tmp_path, flags):
    chats = [{"instruction": "the cat " * (n % 7 + 1), "output": "a dog ran"} for n in range(48)]
    corpus.preprocess(tmp_path, corpus.json_lines(chats), "--is-instruction-dataset")
    flags += f" {MOE} --is-instruction-dataset --data-path {tmp_path}/out/p --moe-aux-loss-coeff 3"
    flags += " --seq-length 128 --max-position-embeddings 128 --vocab-size 511 --split 1,0,0"
    flags += " --eval-iters 0 --train-iters 1"
    ours, without = train(pretrainers, f"{flags} {BETWEEN}"), train(pretrainers, flags)
    assert ours.steps[1] == pytest.approx(without.steps[1], rel=2e-3)
