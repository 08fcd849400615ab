"""On a tiny job, a rehearsal's memory and operators equal those of a true run's third step."""

import pytest

from tests.rehearsal.runs import TINY, rehearsed, trained
from tests.skips import needs_emulator, needs_training

pytestmark = [pytest.mark.npu, needs_emulator, needs_training]

OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
INTERLEAVED = f"{PP} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
CP = "--context-parallel-size 2 --cp-comm-type"
EXPERTS = "--num-experts 4 --moe-grouped-gemm --moe-aux-loss-coeff 0.01"
EP = f"{EXPERTS} --expert-model-parallel-size 2 --moe-token-dispatcher-type"
MLA = (
    "--multi-latent-attention --q-lora-rank 32 --kv-lora-rank 32 "
    "--qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16 --mtp-num-layers 1"
)
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
JOBS = {
    "dense": (1, ""),
    "level 0": (1, f"--optimization-level 0 {EXPERTS} --moe-token-dispatcher-type alltoall"),
    "fp16 and dropout": (1, "--fp16 --loss-scale 1 --attention-dropout 0.1"),
    "documents": (1, "--reset-attention-mask --reset-position-ids --eod-mask-loss"),
    "experts": (1, f"{EXPERTS} {RECOMPUTED}"),
    "LoRA": (1, "--lora-target-modules linear_qkv linear_fc1"),
    "DP": (2, OVERLAP),
    "TP": (2, TP),
    "MC2": (2, f"{TP} --use-mc2 --hidden-size 512 --ffn-hidden-size 512 --num-layers 1"),
    "PP": (2, PP),
    "PP with variable lengths": (2, f"{PP} --variable-seq-lengths"),
    "interleaved": (2, f"{INTERLEAVED} {OVERLAP}"),
    "ring": (2, f"{CP} p2p"),
    "Ulysses": (2, f"{CP} a2a"),
    "gathered keys": (2, f"{CP} all_gather"),
    "all-to-all": (2, f"{EP} alltoall {OVERLAP}"),
    "all-gather": (2, f"{EP} allgather --moe-permutation-async-comm"),
    "capacity": (2, f"{EP} alltoall --moe-expert-capacity-factor 0.5"),
    "DeepSeek's style": (2, f"{EP} alltoall {MLA} --moe-shared-expert-intermediate-size 32"),
    "FSDP2": (2, "--use-torch-fsdp2"),
    "FSDP1": (2, "--use-fsdp1"),
    "TP and interleaved stages": (4, f"{TP} {INTERLEAVED} {OVERLAP}"),
    "experts with TP": (4, f"{EP} alltoall {TP} {OVERLAP}"),
}
SIZES = ("resting_bytes", "first_peak_bytes", "peak_bytes", "hccl_bytes")


def assert_equals_a_true_run(flags, devices, skew=1.0):
    report = rehearsed(flags, devices, f"--routing-skew {skew}")
    ranks = trained(flags, devices, skew)
    for stage, operations in zip(report["stages"], report["operations"], strict=True):
        true = ranks[stage["rank"]]
        assert operations == true["operations"]
        assert {name: stage[name] for name in SIZES} == {name: true[name] for name in SIZES}
    if len(report["stages"]) == 1:
        for name in ("host_syncs", "on_ai_cpu"):
            assert sum(finding["count"] for finding in report[name]) == ranks[0][name]


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.variations(*(JOBS.keys() - {"interleaved"}))
def test_a_job(name):
    devices, flags = JOBS[name]
    common = TINY.replace("--bf16", "") if "--fp16" in flags else TINY
    if MLA in flags:
        common = common.replace("--group-query-attention --num-query-groups 2", "")
    assert_equals_a_true_run(f"{common} {flags}", devices)


def test_experts_under_a_skew():
    assert_equals_a_true_run(f"{TINY} {EP} alltoall {OVERLAP}", 2, skew=1.5)
