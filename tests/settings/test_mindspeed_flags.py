"""MindSpeed-LLM's flags against the Megatron flags or the formula that they stand for."""

import dataclasses
import math

import pytest
import torch

from megatron_npu.errors import UnsupportedError
from megatron_npu.settings.mindspeed.declarations import FLAGS
from tests.skips import needs_training, release_in
from tests.training.test_arguments import config_of, parse  # noqa: F401

pytestmark = [needs_training, pytest.mark.host]
MOE = "--num-experts 4 --moe-ffn-hidden-size 32 --num-layers 4 --disable-bias-linear"
MLA = (
    "--multi-latent-attention --q-lora-rank 32 --kv-lora-rank 16 --qk-head-dim 16 --v-head-dim 16 "
    "--qk-pos-emb-head-dim 16 --position-embedding-type rope --max-position-embeddings 2560"
)
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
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
        ("--router-gating-in-fp32", "--moe-router-dtype fp32"),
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


def test_local_layers_say_when_they_lose_grouped_experts(parse, notices):  # noqa: F811
    parse(f"{MOE} --bf16 --moe-grouped-gemm --transformer-impl local")
    assert any("one by one" in notice for notice in notices()) == release_in(since="0.17")


@pytest.mark.parametrize("flag", ["--load", "--pretrained-checkpoint"])
def test_a_hugging_face_folder_is_not_taken_for_an_empty_one(parse, tmp_path, flag):  # noqa: F811
    (tmp_path / "config.json").write_text("{}")
    assert parse(f"--load {tmp_path}").load == str(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UnsupportedError, match="architecture None is not supported"):
        parse(f"{flag} {tmp_path}")


def test_flags_for_speed_change_nothing_and_say_so(parse, notices):  # noqa: F811
    idle = [flag for flag in FLAGS if not (flag.translate or flag.is_refused)]
    words = " ".join(flag.spelling + " 4" * bool(flag.type) for flag in idle)
    assert plain(config_of(parse(words))) == plain(config_of(parse()))
    assert all(any(f"{flag.spelling} has no" in n for n in notices()) for flag in idle)


def test_all_refusals_of_a_command_line_come_in_one_message(parse):  # noqa: F811
    refused = [
        "--enable-dsa-indexer",
        "--rope-scaling-type longrope",
        "--spec mindspeed_llm.tasks.models.spec.qwen3_spec layer_spec",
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
        parse("--index-n-heads 4 --enable-dsa-indexer --fp8-format hybrid --hiden-size 8")
    message = capsys.readouterr().err.replace("_", "-")
    for words in ("--index-n-heads 4", "mean --hidden-size", "dense MLA", "fp8"):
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
