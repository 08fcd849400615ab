"""MindSpeed-LLM's flags against the Megatron flags or the formula that they stand for."""

import dataclasses
import math

import pytest
import torch

from megatron_npu.errors import UnsupportedError
from megatron_npu.settings.mindspeed.declarations import FLAGS
from megatron_npu.settings.translate import translate
from tests.skips import needs_training, release_in
from tests.training.test_arguments import config_of, parse  # noqa: F401

pytestmark = [needs_training, pytest.mark.host]
MOE = "--num-experts 4 --moe-ffn-hidden-size 32 --num-layers 4 --disable-bias-linear"
MLA = (
    "--multi-latent-attention --q-lora-rank 32 --kv-lora-rank 16 --qk-head-dim 16 --v-head-dim 16 "
    "--qk-pos-emb-head-dim 16 --position-embedding-type rope --max-position-embeddings 2560"
)
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
MTP = "--mtp-num-layers 1 --position-embedding-type rope"
SPEC = "--spec mindspeed_llm.tasks.models.spec."
LLAMA3 = "--position-embedding-type rope --rope-scaling-type llama3 --rope-scaling-factor 8"
YARN = "--rope-scaling-type yarn --rope-scaling-original-max-position-embeddings 64"


def plain(config):
    fields = (field.name for field in dataclasses.fields(config))
    return {name: value for name in fields if not callable(value := getattr(config, name))}


@pytest.mark.parametrize(
    ("theirs", "megatrons"),
    [
        ("--first-k-dense-replace 1", "--moe-layer-freq [0,1,1,1]"),
        ("--first-k-dense-replace 1 --moe-layer-freq 2", "--moe-layer-freq [0,0,1,0]"),
        ("--first-k-dense-replace -1 --moe-layer-freq -1", ""),
        ("--n-shared-experts 2", "--moe-shared-expert-intermediate-size 64"),
        ("--norm-topk-prob --moe-router-pre-softmax", ""),
        (
            "--seq-aux --moe-router-load-balancing-type none",
            "--moe-router-load-balancing-type seq_aux_loss",
        ),
        (f"{TP} --use-ascend-coc", f"{TP} --tp-comm-overlap"),
        (f"{TP} --use-ascend-mc2", f"{TP} --tp-comm-overlap"),
        ("--use-ascend-mc2 --moe-fb-overlap --moe-alltoall-overlap-comm", ""),
        ("--moe-zero-memory level0", "--recompute-granularity selective --recompute-modules moe"),
        ("--gemm-gradient-accumulation-fusion --no-gradient-accumulation-fusion", ""),
        (f"{MTP} --loss-chunk-size 8", f"{MTP} --mtp-mem-efficient-logits"),
        ("--router-gating-in-fp32", "--moe-router-dtype fp32"),
        ("--topk-softmax-in-fp32", "--moe-router-dtype fp32"),
        ("--npu-deterministic --partial-rotary-factor 0", "--use-deter-comp"),
        (f"{SPEC}qwen3_spec layer_spec --attention-mask-type general --sparse-mode 2", ""),
        (f"{MLA} {SPEC}deepseek_spec layer_spec --mla-mm-split", MLA),
        (
            f"{MLA} --recompute-mla-up-proj",
            f"{MLA} --recompute-granularity selective --recompute-modules mla_up_proj",
        ),
        (
            "--moe-router-load-balancing-type pai_megatron_aux_loss",
            "--moe-router-load-balancing-type aux_loss --moe-router-pre-softmax",
        ),
        (
            "--moe-router-load-balancing-type pai_megatron_aux_loss --norm-topk-prob --seq-aux",
            "--moe-router-load-balancing-type aux_loss --moe-router-pre-softmax",
        ),
        (
            "--noop-layers 3 --first-k-dense-replace 1 --pipeline-model-parallel-size 2",
            "--num-layers 3 --num-layer-list 2,1 --moe-layer-freq [0,1,1] "
            "--pipeline-model-parallel-size 2",
        ),
    ],
)
def test_an_alias_gives_the_config_of_megatrons_flags(parse, theirs, megatrons):  # noqa: F811
    ours, expected = (config_of(parse(f"{MOE} {flags}", 2)) for flags in (theirs, megatrons))
    assert plain(ours) == plain(expected)


def test_dense_first_layers_do_not_hide_a_pattern_of_the_wrong_length(parse):  # noqa: F811
    args = parse(f"{MOE} --first-k-dense-replace 1 --moe-layer-freq [1,0,1,0,1]")
    assert args.moe_layer_freq == [0, 0, 1, 0, 1]  # which Megatron refuses as it builds the model


@pytest.mark.oldest
@pytest.mark.parametrize("flags", [f"{TP} --moe-tp-extend-ep", "--no-pad-to-seq-lengths"])
def test_alltoall_seq_gives_way_where_it_cannot_run(parse, flags):  # noqa: F811
    args = parse(f"{MOE} --moe-token-dispatcher-type alltoall_seq {flags}", 2)
    assert config_of(args).moe_token_dispatcher_type == "alltoall"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--router-gating-in-fp32 --moe-router-dtype fp64", "contradicts --moe-router-dtype"),
        ("--o2-optimizer --use-distributed-optimizer --exp-avg-dtype fp16", "contradicts --exp"),
        ("--loss-compute-mode chunks", "default or chunk"),
        ("--first-k-dense-replace 1 --moe-layer-freq 0", "at least 1"),
        ("--context-parallel-algo hybrid_adaptive_cp_algo", "nearest is hybrid_cp_algo"),
        (f"{LLAMA3} --original-max-position-embeddings 4096", "a context of 8192"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused(parse, flags, message):  # noqa: F811
    with pytest.raises(UnsupportedError, match=message):
        parse(f"{MOE} {flags}")


@pytest.mark.releases(before="0.20", reason="later releases have a flag of this name")
def test_an_original_context_needs_a_kind_of_scaling(parse):  # noqa: F811
    with pytest.raises(UnsupportedError, match="needs --rope-scaling-type"):
        parse("--original-max-position-embeddings 32")


@pytest.mark.releases(before="0.13", reason="later releases have pipeline layouts")
def test_a_stage_with_mtp_alone_names_the_release_that_it_needs(parse):  # noqa: F811
    with pytest.raises(UnsupportedError, match=r"MTP alone needs Megatron 0\.13"):
        parse(f"{MTP} --num-layers 4 --pipeline-model-parallel-size 2 --noop-layers 2,3", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--norm-topk-prob", "--norm-topk-prob has no effect under pai_megatron_aux_loss"),
        ("--moe-router-topk-scaling-factor 2", "no groups and no scaling factor"),
    ],
)
def test_what_the_pai_router_leaves_out_is_named(parse, notices, flags, message):  # noqa: F811
    parse(f"{MOE} --moe-router-load-balancing-type pai_megatron_aux_loss {flags}")
    assert any(message in notice for notice in notices())


def test_llama3s_own_context_is_taken(parse):  # noqa: F811
    assert parse(f"{LLAMA3} --original-max-position-embeddings 8192").use_rope_scaling


@pytest.mark.parametrize(("kind", "is_told"), [("none", True), ("aux_loss", False)])
def test_weights_that_mindspeed_would_not_normalize_are_named(parse, notices, kind, is_told):  # noqa: F811
    flags = f"--moe-router-load-balancing-type {kind} --moe-router-pre-softmax --norm-topk-prob"
    assert not parse(f"{MOE} {flags}").moe_router_pre_softmax
    assert any("MindSpeed ignores it" in notice for notice in notices()) == is_told


def test_the_rope_factor_means_what_its_type_says(parse, notices, model_parallel):  # noqa: F811
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    args = parse("--rope-scaling-type llama3 --rope-scaling-factor 32")
    assert (args.use_rope_scaling, args.rope_scaling_factor) == (True, 32)
    parse("--rope-scaling-factor 32")
    assert any("alone scales nothing" in notice for notice in notices())

    scales = "--rope-scaling-mscale 0.7 --rope-scaling-mscale-all-dim 0.7"
    args = parse(f"{MLA} {YARN} --rope-scaling-factor 40 --beta-fast 8 --beta-slow 2 {scales}")
    assert not args.use_rope_scaling
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config := config_of(args), True)
    attention = GPTModel(config, spec, 256, 64).decoder.layers[0].self_attention
    # YaRN: frequencies that turn fewer than beta_slow times in 64 positions are divided by 40.
    pairs = torch.arange(8.0)
    fast, slow = (8 * math.log(64 / (2 * math.pi * turns)) / math.log(1e4) for turns in (8, 2))
    ramp = ((pairs - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))).clamp(0, 1)
    expected = 1e4 ** (-pairs / 8) * (1 - ramp + ramp / 40)
    torch.testing.assert_close(attention.rotary_pos_emb(2)[0][1].flatten()[:8].cpu(), expected)
    assert attention.softmax_scale == pytest.approx((0.07 * math.log(40) + 1) ** 2 / 32**0.5)


def test_yarn_takes_megatrons_own_flags_too(parse):  # noqa: F811
    args = parse(f"{MLA} {YARN} --rotary-scaling-factor 40 --mscale 0.7 --mscale-all-dim 0.7")
    assert (args.rotary_scaling_factor, args.mscale, args.mscale_all_dim) == (40, 0.7, 0.7)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --rope-scaling-factor"),
        ("--rope-scaling-factor 8 --rotary-scaling-factor 1", "contradicts --rotary-scaling"),
        ("--rope-scaling-factor 8 --mscale 1 --rope-scaling-mscale 2", "contradicts --mscale"),
    ],
)
def test_yarn_guesses_nothing(parse, flags, message):  # noqa: F811
    with pytest.raises(UnsupportedError, match=message):
        parse(f"{MLA} {YARN} {flags}")


def test_a_value_is_refused_only_where_megatron_lacks_it(parse):  # noqa: F811
    flags = f"{MOE} --moe-router-score-function sqrtsoftplus"
    if release_in(since="0.18"):
        assert config_of(parse(flags)).moe_router_score_function == "sqrtsoftplus"
    else:
        with pytest.raises(UnsupportedError, match="nearest is sigmoid"):
            parse(flags)


@pytest.mark.releases(since="0.19", reason="has these layers")
@pytest.mark.parametrize(
    ("theirs", "megatrons"),
    [
        (
            f"{MLA} --enable-dsa-indexer --index-topk 512 --transformer-impl local "
            "--apply-rope-no-in-complex --use-sparse-flash-attn",
            f"{MLA} --experimental-attention-variant dsa --dsa-indexer-topk 512 "
            "--dsa-indexer-n-heads 64 --dsa-indexer-head-dim 128 --dsa-indexer-loss-coeff 1 "
            "--dsa-indexer-use-sparse-loss --dsa-indexer-k-norm-epsilon 1e-6 "
            "--dsa-indexer-skip-topk-offset 2 --dsa-indexer-rope-interleaved",
        ),
        (
            f"{SPEC}qwen3_next_spec layer_spec --full-attention-interval 4 --mamba-d-conv 3 "
            "--n-shared-experts 1 --shared-expert-gate --swiglu",
            "--experimental-attention-variant gated_delta_net --linear-attention-freq 4 "
            "--linear-conv-kernel-dim 3 --attention-output-gate --moe-shared-expert-gate "
            "--moe-shared-expert-intermediate-size 32 --swiglu",
        ),
    ],
    ids=["sparse", "linear"],
)
def test_so_do_the_flags_of_the_attention_variants(parse, theirs, megatrons):  # noqa: F811
    ours, expected = (config_of(parse(f"{MOE} {flags}")) for flags in (theirs, megatrons))
    assert plain(ours) == plain(expected)


@pytest.mark.releases(since="0.19", reason="has these layers")
def test_an_indexer_that_was_given_no_loss_keeps_none(parse):  # noqa: F811
    args = parse(f"{MOE} {MLA} --enable-dsa-indexer --dsa-indexer-loss-coeff 0")
    assert args.dsa_indexer_loss_coeff == 0


def test_the_flags_of_the_optimizer_and_the_groups(parse):  # noqa: F811
    args = parse(
        "--bf16 --use-distributed-optimizer --o2-optimizer --o2-gradient --disable-gloo-group"
    )
    assert args.use_precision_aware_optimizer
    assert {args.exp_avg_dtype, args.exp_avg_sq_dtype} <= {"bf16", torch.bfloat16}
    assert not args.accumulate_allreduce_grads_in_fp32
    assert [value for name, value in vars(args).items() if "gloo_process" in name] == [False]


@pytest.mark.parametrize("flag", ["--load", "--pretrained-checkpoint"])
def test_a_hugging_face_folder_is_not_taken_for_an_empty_one(parse, tmp_path, flag):  # noqa: F811
    (tmp_path / "config.json").write_text("{}")
    assert parse(f"--load {tmp_path}").load == str(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UnsupportedError, match="architecture None is not supported"):
        parse(f"{flag} {tmp_path}")


def test_a_chunked_loss_that_is_switched_off_is_reported(parse, notices):  # noqa: F811
    translate(parse("--loss-chunk-size 8 --disable-ops cross_entropy"))
    assert any("not computed in chunks" in notice for notice in notices())


def test_flags_for_speed_change_nothing_and_say_so(parse, notices):  # noqa: F811
    idle = [flag for flag in FLAGS if not (flag.translate or flag.is_refused)]
    words = " ".join(flag.spelling + " 4" * bool(flag.type) for flag in idle)
    assert plain(config_of(parse(words))) == plain(config_of(parse()))
    assert all(any(f"{flag.spelling} has no" in n for n in notices()) for flag in idle)


def test_all_refusals_of_a_command_line_come_in_one_message(parse):  # noqa: F811
    refused = [
        "--schedules-method dualpipev",
        "--compress-ratios 0 4 128",
        "--context-parallel-algo mamba_cp_algo",
        "--rope-scaling-type longrope",
        "--spec mindspeed_llm.tasks.models.spec.minimax_spec layer_spec",
        "--moe-router-load-balancing-type sparsemixer_topk",
        f"--handler-name GeneralPretrainHandler --data-path {__file__}",
        "--fp8-param-gather",
        "--lora-modules-to-save embedding",
    ]
    with pytest.raises(UnsupportedError) as caught:
        parse(" ".join(refused))
    message = str(caught.value).replace("_", "-")
    assert [flags for flags in refused if flags.split()[0][2:] not in message] == []


def test_an_unknown_flag_hides_no_refusal(parse, capsys):  # noqa: F811
    with pytest.raises(SystemExit, match="2"):
        parse("--heads-of-my-own 4 --tp-2d --fp8-format hybrid --hiden-size 8")
    message = capsys.readouterr().err.replace("_", "-")
    for words in ("--heads-of-my-own 4", "mean --hidden-size", "2D tensor", "fp8"):
        assert words in message
    assert len(message.splitlines()) < 15


def test_a_scripts_own_flag_of_the_same_name_is_its_own(parse):  # noqa: F811
    def provider(parser):
        parser.add_argument("--index-topk", type=int)
        return parser

    assert parse("--index-topk 3", provider=provider).index_topk == 3


@pytest.mark.parametrize(
    ("flags", "need"),
    [
        ("", "bf16 or fp16"),
        ("--bf16 --moe-zero-memory level1", "not recomputed alone"),
        ("--bf16 --recompute-granularity full --recompute-method block", "without dropout"),
        ("--bf16 --pipeline-model-parallel-size 2", "virtual stages"),
    ],
)
def test_an_overlap_that_megatron_would_refuse_gives_way_to_the_next_best(
    parse,  # noqa: F811
    notices,
    flags,
    need,
):
    flags += " --recompute-num-layers 1" * ("full" in flags)
    flags += " --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall"
    flags += " --n-shared-experts 1 --moe-fb-overlap --global-batch-size 8"
    config = config_of(parse(f"{MOE} {flags}", 4))
    assert config.moe_shared_expert_overlap
    assert not getattr(config, "overlap_moe_expert_parallel_comm", False)
    assert any("--moe-fb-overlap is off" in notice and need in notice for notice in notices())
