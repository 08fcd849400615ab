"""Megatron's `pretrain` has no race and no hang, in each way in which it overlaps its work."""

from unittest import mock

import pytest

from megatron_npu.emulator.environment import FINDINGS_FILE, RACES_VARIABLE
from megatron_npu.features.offload import blocks
from tests.emulator.races.watching import found
from tests.features.availability import faults
from tests.harness.pretraining import printed_and_weights
from tests.skips import needs_emulator, needs_training, release_in
from tests.training.scripts import STYLES, data_flags, pretrain

pytestmark = [pytest.mark.npu, needs_emulator, needs_training]

COMMON = f"{STYLES['llama']} --bf16 --train-iters 3 --global-batch-size 8"
OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers 4"
INTERLEAVED += " --num-layers-per-virtual-pipeline-stage 1"
CP = "--context-parallel-size 2 --cp-comm-type"
EXPERTS = "--num-experts 4 --expert-model-parallel-size 2 --moe-grouped-gemm"
EXPERTS += " --moe-permutation-async-comm --moe-aux-loss-coeff 0.01 --moe-token-dispatcher-type"
RECOMPUTATION = "--recompute-norm --recompute-activation-function"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SHARED = f"{EXPERTS} alltoall {OVERLAP} --moe-shared-expert-intermediate-size 64"
SHARED += " --attention-dropout 0 --hidden-dropout 0"
SWAP = f"{OVERLAP} --swap-attention --min-offloaded-tensor-size 1024"
OFFLOADING = {
    "interleaved": f"{SWAP} {INTERLEAVED} --reuse-fp32-param --recompute-activation-function",
    "TP": f"{SWAP} {TP} --num-layers 3 --recompute-num-layers 1 --recompute-norm",
    "experts": f"{SWAP} {SHARED} --moe-alltoall-overlap-comm --offload-modules expert_fc1 moe_act",
    "between micro-batches": f"{SWAP} {SHARED} --moe-fb-overlap --offload-modules expert_fc1 "
    "moe_act attn_norm mlp_norm",
}
ON_TWO_RANKS = {
    "overlapped DDP": OVERLAP,
    "overlapped all-reduce": "--overlap-grad-reduce",
    "MC2": f"{TP} --use-mc2 --hidden-size 512 --ffn-hidden-size 512 --num-layers 1",
    "pipeline": "--pipeline-model-parallel-size 2",
    "interleaved": f"{INTERLEAVED} {OVERLAP}",
    "ring": f"{CP} p2p",
    "ring over documents": f"{CP} p2p --reset-attention-mask",
    "Ulysses": f"{CP} a2a",
    "gathered keys": f"{CP} all_gather",
    "all-gather dispatcher": f"{EXPERTS} allgather {OVERLAP}",
    "all-to-all dispatcher": f"{EXPERTS} alltoall {OVERLAP}",
    "FSDP2": "--use-torch-fsdp2",
    "recomputation under FSDP2": f"--use-torch-fsdp2 {RECOMPUTATION}",
    "recomputation with TP": f"{TP} {OVERLAP} {RECOMPUTATION}",
    "recomputation with experts": f"{EXPERTS} alltoall {OVERLAP} {RECOMPUTATION}",
    "FSDP1": "--use-fsdp1",
    "remainders": f"{OVERLAP} --reuse-fp32-param",
    "overlap within an MoE layer": f"{SHARED} --moe-alltoall-overlap-comm",
    "overlap within a recomputed layer": f"{SHARED} --moe-alltoall-overlap-comm {FULL}",
    "overlap within a layer with TP": f"{SHARED} --moe-alltoall-overlap-comm {TP} "
    "--expert-tensor-parallel-size 1",
    "shared experts in the routed ones' bucket": f"{SHARED} --expert-model-parallel-size 1 "
    "--moe-shared-expert-overlap --ddp-bucket-size 40000",
    "overlap between micro-batches": f"{SHARED} --moe-fb-overlap {RECOMPUTATION}",
    "overlap between recomputed micro-batches": f"{SHARED} --moe-fb-overlap {FULL}",
    "MTP's fused loss": f"{OVERLAP} --mtp-num-layers 1 --mtp-mem-efficient-logits",
    "high availability": f"{OVERLAP} --enable-high-availability",
}
ON_FOUR_RANKS = {
    "TP and interleaved stages": f"{TP} {INTERLEAVED} {OVERLAP}",
    "interleaved replicas": f"{INTERLEAVED} {OVERLAP}",
    "ring of Ulysses": "--context-parallel-size 4 --cp-comm-type a2a+p2p "
    "--hierarchical-context-parallel-sizes 2 2",
    "experts with TP": f"{EXPERTS} alltoall {TP} {OVERLAP}",
    "overlap between interleaved micro-batches": f"{SHARED} {INTERLEAVED} --moe-fb-overlap",
    "overlap with expert replicas": f"{SHARED} --moe-fb-overlap --global-batch-size 16",
    "overlap within a layer with expert replicas": f"{SHARED} --moe-alltoall-overlap-comm",
}


def assert_is_clean(pool, flags, folder):
    flags = f"{COMMON} {data_flags()} {flags} --save {folder} --save-interval 2"
    findings = found(pool, printed_and_weights, flags)
    assert not findings, "\n".join(findings)
    assert (folder / "iter_0000003").is_dir()


@pytest.mark.parametrize("name", ON_TWO_RANKS)
@pytest.mark.variations(*(ON_TWO_RANKS.keys() - {"overlapped DDP", "interleaved"}))
def test_on_two_ranks(watched, tmp_path, name):
    assert_is_clean(watched(2, "pretrain"), ON_TWO_RANKS[name], tmp_path)


@pytest.mark.exhaustive
@pytest.mark.releases(since="0.16", reason="has fine-grained offloading")
@pytest.mark.parametrize("name", OFFLOADING)
def test_offloaded_activations(watched, tmp_path, name):
    assert_is_clean(watched(2, "pretrain"), OFFLOADING[name], tmp_path)


@pytest.mark.exhaustive
@pytest.mark.releases(since="0.21", reason="refused before")
def test_an_optimizer_on_the_host(watched, tmp_path):
    flags = (
        "--use-precision-aware-optimizer --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d"
    )
    assert_is_clean(watched(2, "pretrain"), f"{OVERLAP} {flags}", tmp_path)


def train_in_many_slices(flags):
    with mock.patch.object(blocks, "SLICE", 4096):
        return printed_and_weights(flags)


def test_a_swapped_optimizer_reuses_its_buffers_in_order(watched, tmp_path):
    flags = (
        f"{COMMON} {data_flags()} {OVERLAP} --swap-optimizer --save {tmp_path} --save-interval 2"
    )
    assert found(watched(2, "pretrain"), train_in_many_slices, flags) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ON_FOUR_RANKS)
def test_on_four_ranks(watched, tmp_path, name):
    assert_is_clean(watched(4, "pretrain"), ON_FOUR_RANKS[name], tmp_path)


@pytest.mark.exhaustive
@pytest.mark.releases(before="0.20", reason="needs nvidia-resiliency-ext from 0.20")
def test_an_asynchronous_save(tmp_path):
    """From a cold start, since the process that writes imports the script again."""
    flags = f"{COMMON} {OVERLAP} --async-save --save {tmp_path} --save-interval 2"
    if release_in(since="0.17"):
        flags += " --use-persistent-ckpt-worker --async-strategy mcore"
    (shared := tmp_path / "races").mkdir()
    pretrain(flags, ranks=2, **{RACES_VARIABLE: shared})
    assert (tmp_path / "iter_0000003" / ".metadata").exists()
    assert not (shared / FINDINGS_FILE).exists(), (shared / FINDINGS_FILE).read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["kill", "memory"])
def test_a_fault_under_high_availability(tmp_path, how):
    (shared := tmp_path / "races").mkdir()
    fault = {"where": "backward", "step": 2, "ranks": [0], "how": how}
    outcome = faults.suffer("dp", [fault], 3, tmp_path, forks=False, **{RACES_VARIABLE: shared})
    assert outcome.results[-1][0] == 3
    assert not (shared / FINDINGS_FILE).exists(), (shared / FINDINGS_FILE).read_text()
