"""Launch lines in MindSpeed-LLM's style, and our own recipes, shrunk."""

import socket
import sys

import pytest

from tests.harness.pretraining import run_pretrain
from tests.harness.ranks import ROOT
from tests.models import families
from tests.support import needs_training, run
from tests.training.scripts import data_flags, logged

pytestmark = needs_training
SHRUNK = (
    "--num-layers 2 --hidden-size 64 --ffn-hidden-size 96 --num-attention-heads 4 --seq-length 32 "
    "--max-position-embeddings 128 --micro-batch-size 1 --global-batch-size 8 --train-iters 5 "
    "--padded-vocab-size 332 --lr 3e-3 --log-interval 1 --eval-iters 0 --num-workers 0"
)
COMMON = """--use-mcore-models --use-flash-attn --use-fused-rotary-pos-emb --use-fused-swiglu
    --use-rotary-position-embeddings --use-fused-rmsnorm --no-masked-softmax-fusion --bf16
    --use-distributed-optimizer --lr-decay-style cosine --min-lr 1e-3 --weight-decay 1e-1
    --lr-warmup-fraction 0.01 --attention-dropout 0.0 --hidden-dropout 0.0 --init-method-std 0.01
    --clip-grad 1.0 --adam-beta1 0.9 --adam-beta2 0.95 --initial-loss-scale 4096 --seed 42
    --tokenizer-type PretrainedFromHF --make-vocab-size-divisible-by 1 --disable-bias-linear
    --untie-embeddings-and-output-weights --position-embedding-type rope --normalization RMSNorm
    --swiglu --attention-softmax-in-fp32 --no-gradient-accumulation-fusion --ckpt-format torch
    --handler-name GeneralPretrainHandler --split 100,0,0 --save-interval 5 --eval-interval 5
    --no-load-optim --no-load-rng --distributed-backend nccl --transformer-impl local
    --group-query-attention --num-query-groups 2"""
LINES = {
    "llama": """--tensor-model-parallel-size 2 --sequence-parallel --reuse-fp32-param
        --overlap-grad-reduce --use-ascend-coc --coc-fused-kernel --log-throughput""",
    "qwen3": """--pipeline-model-parallel-size 2 --qk-layernorm --kv-channels 32 --workers 4
        --rotary-base 1000000 --norm-epsilon 1e-6 --reuse-fp32-param --overlap-grad-reduce
        --overlap-param-gather --use-ascend-coc""",
    "qwen3_moe": """--expert-model-parallel-size 2 --context-parallel-size 1 --sequence-parallel
        --context-parallel-algo ulysses_cp_algo --qk-layernorm --num-experts 4 --moe-router-topk 2
        --moe-router-load-balancing-type aux_loss --moe-ffn-hidden-size 32 --moe-grouped-gemm
        --moe-permutation-async-comm --moe-token-dispatcher-type alltoall_seq --moe-layer-freq -1
        --first-k-dense-replace -1 --moe-aux-loss-coeff 0.001 --gemm-gradient-accumulation-fusion
        --recompute-method uniform --recompute-granularity full --recompute-num-layers 1
        --norm-topk-prob --no-shared-storage --manual-gc --manual-gc-interval 15""",
}


def assert_learns(pool, flags):
    steps, _ = pool.call_all(run_pretrain, flags, None, "")[-1]
    assert list(steps) == [1, 2, 3, 4, 5]
    assert steps[5][0] < steps[1][0] - 0.1


@pytest.mark.parametrize("family", LINES)
def test_a_mindspeed_launch_line_trains(pretrainers, tmp_path, family):
    # Our tiny Llama has biases, which this line has not.
    start = tmp_path if family == "llama" else families.converted(family)
    flags = f"{COMMON} {LINES[family]} {SHRUNK} {data_flags()} --load {start} --save {tmp_path}"
    assert_learns(pretrainers, f"{flags} --tokenizer-name-or-path {families.published(family)}")
    assert list(tmp_path.glob("iter_0000005/mp_rank_00*/model_optim_rng.pt"))


SPARSE = "--pipeline-model-parallel-size 1 --expert-model-parallel-size 2 --num-experts 16"
RECIPES = {
    "llama3_8b": "--num-query-groups 2",
    "qwen3_8b": "--num-query-groups 2",
    "qwen3_30b_a3b": f"--num-query-groups 2 {SPARSE} --moe-ffn-hidden-size 32",
    "mixtral_8x7b": "--num-query-groups 2 --pipeline-model-parallel-size 2 "
    "--expert-model-parallel-size 1",
    "deepseek_mla": f"{SPARSE} --moe-ffn-hidden-size 32 --q-lora-rank 32 --kv-lora-rank 32",
}


def recipe(name, folder, **environment):
    variables = {
        "DATA": data_flags().split()[1],
        "TOKENIZER": families.published("llama"),
        "RUN": folder,
    }
    return run(
        ROOT / f"examples/{name}.sh",
        *f"{SHRUNK} {RECIPES[name]}".split(),
        **variables,
        **environment,
    )


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains(pretrainers, tmp_path, name):
    launcher, _, flags = recipe(name, tmp_path, TORCHRUN="echo", NNODES=4).stdout.partition(
        "pretrain_gpt"
    )
    assert "--nnodes 4" in launcher
    assert_learns(pretrainers, flags)


def test_every_recipe_is_listed():
    assert {path.stem for path in (ROOT / "examples").glob("*.sh")} == {*RECIPES, "launch"}


@pytest.mark.exhaustive
def test_a_recipe_launches_itself(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"{sys.executable} -m torch.distributed.run"
    result = recipe("llama3_8b", tmp_path, TORCHRUN=launcher, DEVICES_PER_NODE=2, MASTER_PORT=port)
    assert list(logged(result)) == [1, 2, 3, 4, 5]
