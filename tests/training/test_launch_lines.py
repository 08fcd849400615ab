"""Launch lines in MindSpeed-LLM's style, and our own recipes, shrunk."""

import socket
import sys

import pytest
import torch

from megatron_npu.checkpoints.model import StoredModel
from megatron_npu.generation.loading import load_model
from tests.checkpoints import families
from tests.data.corpus import parquet, sentences
from tests.features.fsdp.test_pretrain import assert_same_steps
from tests.harness.forkserver import ROOT
from tests.harness.pretraining import run_pretrain
from tests.settings.test_mindspeed_flags import MLA, YARN
from tests.skips import needs_training
from tests.support import run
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
        --norm-topk-prob --no-shared-storage --manual-gc --manual-gc-interval 15
        --spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec --disable-gloo-group""",
}


def assert_learns(pool, flags):
    steps, _ = pool.call_all(run_pretrain, flags, None, "")[-1]
    assert list(steps) == [1, 2, 3, 4, 5]
    assert steps[5][0] < steps[1][0] - 0.1


def all_but_one_exhaustive(names, quick):
    def marks(name):
        yield pytest.mark.exhaustive
        yield pytest.mark.releases(since=families.SINCE.get(name, "0.12"), reason="builds it")

    return [name if name == quick else pytest.param(name, marks=[*marks(name)]) for name in names]


@pytest.mark.parametrize("family", LINES)
@pytest.mark.variations("llama", "qwen3")
def test_a_mindspeed_launch_line_trains(pretrainers, tmp_path, family):
    # Our tiny Llama has biases, which this line has not.
    start = tmp_path if family == "llama" else families.converted(family)
    raw = tmp_path / "train-00000-of-00001.parquet"
    raw.write_bytes(parquet([{"text": text} for text in sentences(200)]))
    flags = f"{COMMON} {LINES[family]} {SHRUNK} --data-path {raw} --load {start} --save {tmp_path}"
    assert_learns(pretrainers, f"{flags} --tokenizer-name-or-path {families.published(family)}")
    assert list(tmp_path.glob("iter_0000005/mp_rank_00*/model_optim_rng.pt"))


def steps_of(pool, flags):
    plain = "--hidden-dropout 0 --attention-dropout 0 --eval-iters 0 --train-iters 2"
    return pool.call_all(run_pretrain, f"{data_flags()} {plain} {flags}")[-1][0]


@pytest.mark.host
def test_a_checkpoint_keeps_yarns_settings(pretrainers, model_parallel, tmp_path):
    flags = f"{MLA} {YARN} --rope-scaling-factor 40 --beta-fast 8 --beta-slow 2 --qk-layernorm"
    flags += " --mscale 1 --mscale-all-dim 1 --init-method-std 0.2 --normalization RMSNorm"
    steps_of(pretrainers, f"{flags} --save {tmp_path} --save-interval 2")
    again = f"--load {tmp_path} --finetune"
    restored = steps_of(pretrainers, f"{again} --use-checkpoint-args")
    assert restored == steps_of(pretrainers, f"{again} {flags}")
    model = load_model(StoredModel(tmp_path), torch.float32)
    rope = model.decoder.layers[0].self_attention.rotary_pos_emb
    assert (rope.beta_fast, rope.beta_slow, rope.original_max_position_embeddings) == (8, 2, 64)


@pytest.mark.releases(since="0.13", reason="no layouts of virtual stages")
def test_empty_layers_beside_virtual_stages(pretrainers, tmp_path):
    steps_of(pretrainers, f"--num-layers 6 --save {tmp_path} --save-interval 2")
    start = f"--load {tmp_path} --finetune"
    stages = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2"
    padded = steps_of(pretrainers, f"{start} {stages} --num-layers 8 --noop-layers 0,7")
    assert_same_steps(padded, steps_of(pretrainers, f"{start} --num-layers 6"))


@pytest.mark.exhaustive
@pytest.mark.releases(since="0.16", reason="has a stage with multi-token prediction alone")
def test_empty_layers_beside_multi_token_prediction(pretrainers, tmp_path):
    mtp = "--mtp-num-layers 1 --position-embedding-type rope --untie-embeddings-and-output-weights"
    steps_of(pretrainers, f"{mtp} --save {tmp_path} --save-interval 2")
    start = f"{mtp} --load {tmp_path} --finetune"
    stages = "--pipeline-model-parallel-size 2 --num-layers 4 --noop-layers 2,3"
    assert_same_steps(steps_of(pretrainers, f"{start} {stages}"), steps_of(pretrainers, start))


SPARSE = "--pipeline-model-parallel-size 1 --expert-model-parallel-size 2 --num-experts 16"
RECIPES = {
    "llama3_8b": "--num-query-groups 2",
    "qwen3_8b": "--num-query-groups 2",
    "qwen3_30b_a3b": f"--num-query-groups 2 {SPARSE} --moe-ffn-hidden-size 32",
    "mixtral_8x7b": "--num-query-groups 2 --pipeline-model-parallel-size 2 "
    "--expert-model-parallel-size 1",
    "deepseek_mla": f"{SPARSE} --moe-ffn-hidden-size 32 --q-lora-rank 32 --kv-lora-rank 32",
    "deepseek_v3": f"{SPARSE} --moe-ffn-hidden-size 32 --q-lora-rank 32 --kv-lora-rank 32 "
    "--num-layer-list 2 --first-k-dense-replace 1",
    "qwen3_next": f"{SPARSE} --moe-ffn-hidden-size 32 --moe-shared-expert-intermediate-size 32 "
    "--linear-attention-freq 2 --linear-key-head-dim 8 --linear-value-head-dim 8 --kv-channels 32",
}
RECIPES["deepseek_v32"] = (
    f"{RECIPES['deepseek_v3']} --tensor-model-parallel-size 2 --dsa-indexer-topk 8"
)
LARGEST = ("deepseek_v3", "deepseek_v32", "qwen3_next")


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


@pytest.mark.parametrize("name", all_but_one_exhaustive(RECIPES, "deepseek_mla"))
def test_a_recipe_trains(pretrainers, tmp_path, name):
    launcher, _, flags = recipe(name, tmp_path, TORCHRUN="echo", NNODES=4).stdout.partition(
        "pretrain_gpt"
    )
    assert "--nnodes 4" in launcher
    assert_learns(pretrainers, flags)


@pytest.mark.host
def test_a_run_keeps_the_layout_with_which_it_began(tmp_path):
    def is_tuned(folder, *flags):
        variables = {"DATA": "-", "TOKENIZER": "-", "RUN": folder, "TORCHRUN": "echo"}
        line = run(ROOT / "examples/llama3_8b.sh", *flags, **variables).stdout
        (folder / "latest_checkpointed_iteration.txt").write_text("1000")
        return "--tensor-model-parallel-size 2 --sequence-parallel" not in line

    tuned, plain = tmp_path / "tuned", tmp_path / "plain"
    assert [is_tuned(tuned, "--lr", "1e-4"), is_tuned(tuned, "--swap-optimizer")] == [True, True]
    plain.mkdir()
    (plain / "tuned_layout").touch()  # of a launch that ended before it saved
    assert [is_tuned(plain, "--seq-length", "8192"), is_tuned(plain)] == [False, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in RECIPES if name not in LARGEST])
def test_a_tuned_layout_trains(four_pretrainers, tmp_path, name):
    inputs = {"DATA": data_flags().split()[1], "TOKENIZER": families.published("llama")}
    line = run(ROOT / f"examples/{name}.sh", TORCHRUN="echo", RUN=tmp_path, **inputs).stdout
    narrow = SHRUNK.removeprefix("--num-layers 2")
    if "--num-experts" in line:
        narrow += " --expert-model-parallel-size 2 --num-experts 8 --moe-ffn-hidden-size 32"
        narrow += " --pipeline-model-parallel-size 2" * ("--pipeline" in line)
        narrow += " --num-layers 16"  # much deeper, five steps at this rate are too erratic
    narrow += " --lr 1e-3" * (name == "deepseek_mla")  # it overshoots at 3e-3, tuned or not
    narrow += " --num-query-groups 2" * ("--group-query" in line) + " --global-batch-size 4"
    assert_learns(four_pretrainers, f"{line.partition('pretrain_gpt')[2]} {narrow}")


def test_every_recipe_is_listed():
    assert {path.stem for path in (ROOT / "examples").glob("*.sh")} == {*RECIPES, "launch"}


@pytest.mark.exhaustive
def test_a_recipe_launches_itself(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"{sys.executable} -m torch.distributed.run"
    result = recipe("llama3_8b", tmp_path, TORCHRUN=launcher, DEVICES_PER_NODE=2, MASTER_PORT=port)
    assert list(logged(result)) == [1, 2, 3, 4, 5]
