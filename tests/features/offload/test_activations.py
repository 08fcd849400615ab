"""Runs that keep activations on the host, or recompute some, train exactly as others do."""

import functools
import importlib
import re
from unittest import mock

import pytest

from megatron_npu import compat
from megatron_npu.features import fused_loss
from tests.features.test_expert_overlap import BETWEEN, MLA, MOE, OVERLAPPED_DDP, ROUNDING, WITHIN
from tests.harness import workload
from tests.harness.job import Job
from tests.harness.pretraining import printed_and_weights
from tests.harness.watching import train
from tests.skips import needs_training, release_in
from tests.training.runs import under_each_script
from tests.training.scripts import SMALL, STYLES, data_flags, pretrain_forked

pytestmark = needs_training
offloads = pytest.mark.releases(since="0.16", reason="has fine-grained offloading")

DENSE = f"{STYLES['llama']} --bf16 --train-iters 3 --global-batch-size 8 --num-layers 4"
DENSE += " --qk-layernorm --eval-interval 2"
SWAP = "--swap-attention --min-offloaded-tensor-size 1024"
MODULE = compat.installed_path(
    "megatron.core.activation_policy.offload.fine_grained_activation_offload"
)
OFFLOADS = {"offloads": f"{MODULE}.ChunkOffloadHandler.offload"}
RERUNS = {
    "MLPs": "megatron.core.transformer.mlp.MLP.forward",
    "attentions": "megatron.core.transformer.attention.SelfAttention.get_query_key_value_tensors",
}
INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers 8"
INTERLEAVED += " --num-layers-per-virtual-pipeline-stage 2"
BLOCK = "--recompute-granularity full --recompute-method block --recompute-num-layers"
EVERYTHING = "--fine-grained-activation-offloading --min-offloaded-tensor-size 1024"
EVERYTHING += " --offload-modules attn_norm qkv_linear core_attn attn_proj mlp_norm"
EVERYTHING += " expert_fc1 moe_act"
# Dropout draws as many numbers as the documents' lengths need, so the replicas' generators part.
OWN_RANDOM_STATES = "--data-parallel-random-init" if release_in(before="0.20") else ""
BESIDE = {
    "the commonest line": f"{DENSE} {INTERLEAVED} {OVERLAPPED_DDP} --reuse-fp32-param "
    "--recompute-activation-function",
    "one layer a stage": f"{DENSE} {INTERLEAVED} --num-layers-per-virtual-pipeline-stage 1",
    "pipeline": f"{DENSE} --pipeline-model-parallel-size 2",
    "TP": f"{DENSE} --tensor-model-parallel-size 2 --sequence-parallel --recompute-norm",
    "ring": f"{DENSE} --context-parallel-size 2 --cp-comm-type p2p",
    "Ulysses": f"{DENSE} --context-parallel-size 2 --cp-comm-type a2a",
    "local layers": f"{DENSE} --transformer-impl local",
    "masks": f"{DENSE} --reset-attention-mask --reset-position-ids {OWN_RANDOM_STATES}",
    "by block": f"{DENSE} {INTERLEAVED} {BLOCK} 3 --enable-recompute-layers-per-pp-rank",
    "selective": f"{DENSE} --recompute-granularity selective",
    "LoRA": f"{DENSE} --lora-target-modules linear_qkv linear_proj",
    "FSDP2": f"{DENSE} --use-torch-fsdp2",
    "MLA and zero memory": f"{MOE} {MLA} {WITHIN} --moe-zero-memory level1",
    "MTP": f"{MOE} --mtp-num-layers 1",
}


@functools.cache
def plain(pool, flags, script=None):
    return train(pool, flags, RERUNS, script)


@offloads
@under_each_script
def test_attention_is_swapped_and_the_first_mlps_are_recomputed(pretrainers, script):
    ours = train(pretrainers, f"{DENSE} {SWAP} --recompute-num-layers 3", OFFLOADS | RERUNS, script)
    without = plain(pretrainers, DENSE, script)
    ours.assert_ends_as(without)
    assert ours.calls["offloads"] > 3 * 2 * 3 * 4  # steps, micro-batches, layers, tensors
    assert ours.calls["MLPs"] - without.calls["MLPs"] == 3 * 2 * 3
    assert ours.calls["attentions"] == without.calls["attentions"]


@offloads
@pytest.mark.exhaustive
@pytest.mark.parametrize("other", BESIDE)
def test_swapping_with_other_features(pretrainers, tmp_path, other):
    flags = BESIDE[other]
    if other == "LoRA":
        train(pretrainers, f"{DENSE} --save {tmp_path / 'base'} --save-interval 3")
        flags += f" --pretrained-checkpoint {tmp_path / 'base'}"
    ours = train(pretrainers, f"{flags} {SWAP} --save {tmp_path} --save-interval 2", OFFLOADS)
    ours.assert_ends_as(train(pretrainers, flags))
    assert ours.calls["offloads"]
    for resumed in (flags, f"{flags} {SWAP}"):
        again = train(pretrainers, f"{resumed} --load {tmp_path} --ckpt-step 2")
        assert again.weights == ours.weights


@offloads
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "overlap", ["", WITHIN, BETWEEN, "--recompute-norm --recompute-activation-function"]
)
def test_every_module_is_offloaded(pretrainers, overlap):
    flags = f"{MOE} --num-layers 3 --first-k-dense-replace 1"
    ours = train(pretrainers, f"{flags} {overlap} {EVERYTHING}", OFFLOADS)
    ours.assert_ends_as(plain(pretrainers, flags), ROUNDING if "overlap" in overlap else 0)
    assert ours.calls["offloads"]


@pytest.mark.releases(before="0.16", reason="which has offloading")
def test_swapping_names_the_release_that_it_needs():
    assert "needs Megatron 0.16" in pretrain_forked("--swap-attention", check=False).stderr


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.variations("1")
def test_recomputed_layers_are_counted_for_a_whole_rank(pretrainers, count):
    flags = f"{DENSE} {INTERLEAVED} {BLOCK} {count} --enable-recompute-layers-per-pp-rank"
    ours, without = train(pretrainers, flags, RERUNS), plain(pretrainers, f"{DENSE} {INTERLEAVED}")
    ours.assert_ends_as(without)
    assert ours.calls["attentions"] - without.calls["attentions"] == count * 3 * 4


@pytest.mark.parametrize("flags", ["level0", f"level1 {BLOCK} 1"], ids=["alone", "by block"])
@pytest.mark.variations("by block")
def test_zero_memory_recomputes_the_experts(pretrainers, flags):
    counted = {"layers": "megatron.core.transformer.moe.router.TopKRouter.forward"}
    ours = train(pretrainers, f"{MOE} --eval-iters 0 --moe-zero-memory {flags}", counted)
    ours.assert_ends_as(plain(pretrainers, f"{MOE} --eval-iters 0"))
    assert ours.calls["layers"] == 2 * 3 * 4 * 2  # twice, and steps, micro-batches and layers


@pytest.mark.parametrize(
    "flags",
    [
        "--tensor-model-parallel-size 2 --sequence-parallel --valid-vocab-size 256 "
        "--padded-vocab-size 320",
        "--pipeline-model-parallel-size 2 --mtp-num-layers 2",
        pytest.param(
            "--context-parallel-size 2 --eod-mask-loss",
            marks=pytest.mark.releases(since="0.14", reason="has MTP under CP"),
        ),
    ],
    ids=["TP", "PP", "CP"],
)
@pytest.mark.variations("PP", "CP")
def test_multi_token_prediction_takes_the_fused_loss_if_asked(pretrainers, flags):
    flags = f"--position-embedding-type rope --mtp-num-layers 1 --train-iters 3 {flags}"
    counted = {"fused": "megatron_npu.features.fused_loss.loss_per_token"}
    ours = train(pretrainers, f"{flags} --mtp-mem-efficient-logits", counted)
    without = train(pretrainers, flags, counted)
    ours.assert_ends_as(without, 1e-5)
    assert ours.calls["fused"] >= 2 * 3 * 2 > without.calls["fused"] == 0
    pattern = r"mtp_1 loss: (\S+)"
    losses = [[float(x) for x in re.findall(pattern, run.printed)] for run in (ours, without)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def acceptances(is_fused):
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    job = Job(vocabulary=16, config={"mtp_num_layers": 1, "mtp_mem_efficient_logits": is_fused})
    with (
        mock.patch.object(MTPLossLoggingHelper, "save_metrics_to_tracker") as save,
        mock.patch.object(fused_loss, "CHUNK", 5 * 2 * 16),
    ):
        workload.train(job.but(steps=1))
    return [[count.item() for count in call.args[1:3]] for call in save.call_args_list]


@pytest.mark.releases(since="0.19", reason="counts them")
def test_its_right_guesses_are_counted_in_chunks():
    counts = acceptances(is_fused=True)
    assert counts == acceptances(is_fused=False)
    assert sum(right for right, _ in counts) > 0


@pytest.mark.exhaustive
@pytest.mark.releases(since="0.19", reason="has the flag")
def test_swapping_follows_a_batch_that_grows(pretrainers):
    def offloads(flags):
        small = f"{SMALL.replace('--global-batch-size 4', '')} {STYLES['llama']}"
        flags += f" {data_flags()} {SWAP} --pipeline-model-parallel-size 2 --eval-iters 0"
        return pretrainers.call(
            offloads_in_the_last_step, flags, small.replace("iters 4", "iters 6")
        )

    assert offloads("--step-batch-size-schedule 0:4,256:16") == offloads("--global-batch-size 16")


def offloads_in_the_last_step(flags, small):
    from megatron.training import training

    handler, step = importlib.import_module(MODULE).ChunkOffloadHandler, training.train_step

    def counting_anew(*args, **kwargs):
        offload.reset_mock()
        return step(*args, **kwargs)

    with (
        mock.patch.object(
            handler, "offload", autospec=True, side_effect=handler.offload
        ) as offload,
        mock.patch.object(training, "train_step", counting_anew),
    ):
        printed_and_weights(flags, small=small)
    return offload.call_count
