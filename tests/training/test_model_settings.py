"""The model that trains is the one that was asked for, and the one that its checkpoint holds."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.settings import architecture, options
from tests.checkpoints import families
from tests.checkpoints.families import convert, converted, publish, reference
from tests.data import corpus
from tests.harness.pretraining import run_pretrain
from tests.skips import needs_checkout, needs_training, release_in
from tests.training.runs import NVIDIAS, RUN, observe, under_each_script
from tests.training.scripts import SMALL, STYLES, data_flags

pytestmark = [needs_training, pytest.mark.host]

LONG = 2000  # a scaled RoPE differs in its slowest channels, which a short sample hardly turns
SCALINGS = {
    "llama3": families.LLAMA3 | {"factor": 32.0},
    "linear": {"rope_type": "linear", "factor": 4.0},
}


@under_each_script
@pytest.mark.parametrize("kind", SCALINGS)
def test_a_scaled_rope_gives_transformers_loss_on_a_long_sample(
    pretrainers, tmp_path, kind, script
):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    shape |= {"max_position_embeddings": 2**17, "rope_theta": 5e5, "rope_scaling": SCALINGS[kind]}
    model = publish("llama", families.ROTARY | shape, tmp_path / "published")
    text = " ".join(corpus.sentences(300))
    tokens = torch.tensor([corpus.tokenizer()(text).input_ids[: LONG + 1]])
    assert tokens.shape[1] > LONG
    corpus.preprocess(
        tmp_path, corpus.json_lines([{"text": corpus.tokenizer().decode(tokens[0, 1:])}])
    )
    flags = (
        f"--load {convert(model, tmp_path / 'ours')} --use-checkpoint-args --seq-length {LONG} "
        f"--data-path {tmp_path}/out/p_text_document --global-batch-size 1 "
        "--tensor-model-parallel-size 2"
    )
    expected = F.cross_entropy(reference(model)(tokens[:, :-1]).logits.mT, tokens[:, 1:]).item()
    assert observe(pretrainers, flags, script=script).logged() == pytest.approx(
        [expected], abs=2e-5
    )


DENSE = f"{STYLES['llama']} --kv-channels 16"
MOE = f"{DENSE} --num-experts 4 --moe-aux-loss-coeff 0.1"
MLA = (
    "--normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
    "--multi-latent-attention --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 8 "
    "--v-head-dim 8"
)
SIGMOID = f"{MOE} --moe-router-score-function sigmoid"
SHARED = f"{MOE} --moe-shared-expert-intermediate-size 32"
# For each setting: a model, the flags that change the setting, and the first release to have it.
CHANGES = {
    "rotary_base": (DENSE, "--rotary-base 100", "0.12"),
    "rotary_percent": (DENSE, "--rotary-percent 0.5", "0.12"),
    "rotary_interleaved": (DENSE, "--rotary-interleaved", "0.12"),
    "rotary_seq_len_interpolation_factor": (
        DENSE,
        "--rotary-seq-len-interpolation-factor 4",
        "0.12",
    ),
    "use_rope_scaling": (DENSE, "--use-rope-scaling", "0.12"),
    "rope_scaling_factor": (f"{DENSE} --use-rope-scaling", "--rope-scaling-factor 1", "0.12"),
    "position_embedding_type": (DENSE, "--position-embedding-type alibi", "0.12"),
    "no_rope_freq": (DENSE, "--no-rope-freq 2", "0.13"),
    "norm_epsilon": (DENSE, "--norm-epsilon 0.1", "0.12"),
    "normalization": (DENSE, "--normalization LayerNorm", "0.12"),
    "qk_layernorm": (DENSE, "--qk-layernorm", "0.12"),
    "qk_l2_norm": (DENSE, "--qk-l2-norm", "0.13"),
    "add_qkv_bias": (DENSE, "--add-qkv-bias", "0.12"),
    "add_dense_bias": (DENSE, "--add-dense-bias", "0.12"),
    "add_bias_linear": ("", "--disable-bias-linear", "0.12"),
    "untie_embeddings_and_output_weights": ("", "--untie-embeddings-and-output-weights", "0.12"),
    "swiglu": ("", "--swiglu", "0.12"),
    "geglu": ("", "--geglu", "0.12"),
    "quick_geglu": ("--disable-bias-linear", "--quick-geglu --no-bias-gelu-fusion", "0.15"),
    "squared_relu": ("--no-bias-gelu-fusion", "--squared-relu", "0.12"),
    "bias_gelu_fusion": ("", "--no-bias-gelu-fusion", "0.12"),
    "gelu_tanh": ("--no-bias-gelu-fusion", "--gelu-tanh", "0.12"),
    "sliding_window": (DENSE, "--sliding-window 3", "0.12"),
    "window_size": (DENSE, "--window-size 3,0", "0.15"),
    "window_attn_skip_freq": (f"{DENSE} --window-size 3,0", "--window-attn-skip-freq 2", "0.15"),
    "softmax_type": (DENSE, "--softmax-type off-by-one", "0.15"),
    "attention_output_gate": (DENSE, "--attention-output-gate", "0.16"),
    "post_norm": (DENSE, "--post-norm", "0.12"),
    "embed_layernorm": (DENSE, "--embed-layernorm", "0.12"),
    "input_embeds_norm": (DENSE, "--input-embeds-norm", "0.12"),
    "embedding_multiplier_scale": (DENSE, "--embedding-multiplier-scale 3", "0.12"),
    "output_multiplier_scale": (DENSE, "--output-multiplier-scale 3", "0.12"),
    "valid_vocab_size": (f"{DENSE} --padded-vocab-size 384", "--valid-vocab-size 256", "0.12"),
    "mtp_num_layers": (DENSE, "--mtp-num-layers 1", "0.12"),
    "moe_layer_freq": (MOE, "--moe-layer-freq 2", "0.12"),
    "moe_router_topk": (MOE, "--moe-router-topk 3", "0.12"),
    "moe_router_pre_softmax": (MOE, "--moe-router-pre-softmax", "0.12"),
    "moe_router_score_function": (MOE, "--moe-router-score-function sigmoid", "0.12"),
    "moe_router_topk_scaling_factor": (SIGMOID, "--moe-router-topk-scaling-factor 2.5", "0.12"),
    "moe_router_group_topk": (
        SIGMOID,
        "--moe-router-num-groups 2 --moe-router-group-topk 1",
        "0.12",
    ),
    "moe_router_load_balancing_type": (MOE, "--moe-router-load-balancing-type none", "0.12"),
    "moe_shared_expert_intermediate_size": (
        MOE,
        "--moe-shared-expert-intermediate-size 32",
        "0.12",
    ),
    "moe_shared_expert_gate": (SHARED, "--moe-shared-expert-gate", "0.16"),
    "q_lora_rank": (MLA, "--q-lora-rank 16", "0.12"),
    "rotary_scaling_factor": (f"{MLA} --rope-type yarn", "--rotary-scaling-factor 40", "0.14"),
    "mscale": (f"{MLA} --rope-type yarn --rotary-scaling-factor 40", "--mscale 3", "0.14"),
}
QUICK = ("rope_scaling_factor", "rotary_seq_len_interpolation_factor")


def gradient_norm(pool, flags, script):
    flags = f"{data_flags()} --hidden-dropout 0 --attention-dropout 0 --init-method-std 0.3 {flags}"
    outcome = observe(pool, f"{flags} --train-iters 1 --eval-iters 0", SMALL, script)
    return outcome.error or outcome.grad_norms[0]


@under_each_script
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.exhaustive)
        for name, (*_, since) in CHANGES.items()
        if release_in(since=since)
    ],
)
def test_each_setting_that_defines_the_model_changes_what_it_computes(pretrainers, name, script):
    assert name in (*architecture.NAMES, *options.MODEL_OPTIONS)
    model, change, _ = CHANGES[name]
    without, changed = (gradient_norm(pretrainers, f"{model} {x}", script) for x in ("", change))
    assert isinstance(without, float)
    assert abs(changed / without - 1) > 1e-6


@needs_checkout
@pytest.mark.releases(since="0.13", reason="the flag came then")
def test_a_script_that_drops_the_norms_of_a_flag_is_refused(pretrainers):
    flags = f"{DENSE} --qk-l2-norm --transformer-impl local"
    assert "without the norms of --qk-l2-norm" in gradient_norm(pretrainers, flags, NVIDIAS)


QWEN3 = (
    "--num-layers 2 --hidden-size 64 --ffn-hidden-size 96 --num-attention-heads 4 --kv-channels 32 "
    "--group-query-attention --num-query-groups 2 --max-position-embeddings 32 --swiglu "
    "--normalization RMSNorm --norm-epsilon 0.03 --position-embedding-type rope --rotary-base 300 "
    "--disable-bias-linear --qk-layernorm --untie-embeddings-and-output-weights "
    "--valid-vocab-size 331 --tokenizer-type NullTokenizer --vocab-size 255"
)


def with_flags(pool, old="", new="", script=None):
    flags = f"{data_flags()} --load {converted('qwen3')} {QWEN3.replace(old, new, 1)}"
    return observe(pool, flags, script=script)


@under_each_script
def test_flags_that_would_lose_or_misread_weights_are_refused(pretrainers, script):
    for old, new, words in [
        ("--untie-embeddings-and-output-weights", "", "output_weights is False here, and was True"),
        ("--qk-layernorm", "", "qk_layernorm is False here"),
        ("--swiglu", "--swiglu --apply-layernorm-1p", "apply_layernorm_1p is True here"),
        ("--swiglu", "--swiglu --rotary-interleaved", "rotary_interleaved is True here"),
    ]:
        assert words in with_flags(pretrainers, old, new, script).error


def test_a_change_that_can_be_meant_is_told_with_both_values(pretrainers):
    assert "another model" not in with_flags(pretrainers).notices
    changed = with_flags(pretrainers, "0.03 --pos", "0.001 --use-rope-scaling --pos")
    assert len(changed.logged()) == 1
    assert "norm_epsilon is 0.001 here, and was 0.03" in changed.notices
    assert "use_rope_scaling is True here, and was False" in changed.notices
    assert (
        "rotary_base is 10000 here, and was 300" in with_flags(pretrainers, "300", "10000").notices
    )


@pytest.mark.parametrize("base", [1000000, pytest.param(10000, id="the default")])
def test_a_flag_that_the_checkpoints_arguments_override_is_told(pretrainers, base):
    flags = f"{data_flags()} --load {converted('qwen3')} --use-checkpoint-args --rotary-base {base}"
    told = observe(pretrainers, flags).notices
    assert f"rotary_base to 300.0, in the place of the {base} " in told


def test_tokens_that_were_added_are_named_and_can_be_trained(pretrainers, tmp_path):
    tokenizer, model = corpus.tokenizer(), shutil.copytree(converted("qwen3"), tmp_path / "model")
    tokenizer.add_tokens([f"<new{n}>" for n in range(20)])
    tokenizer.save_pretrained(model / "tokenizer")
    texts = corpus.json_lines([{"text": "the <new19> cat " * 40}])
    corpus.preprocess(tmp_path, texts, f"--tokenizer-name-or-path {model}/tokenizer")
    flags = f"--data-path {tmp_path}/out/p_text_document --load {model} --use-checkpoint-args"
    remedy = f"--valid-vocab-size {len(tokenizer)}"
    assert remedy in observe(pretrainers, flags).error
    pretrainers.call(
        run_pretrain, f"{flags} {remedy} --save {tmp_path}/a --save-interval 1", None, RUN
    )
    config = json.loads((convert(tmp_path / "a", tmp_path / "b") / "config.json").read_text())
    assert config["vocab_size"] == len(tokenizer)
