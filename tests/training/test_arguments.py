import os
import sys
from argparse import Namespace

import pytest
from megatron.core.transformer.module import MegatronModule

from megatron_npu.errors import OptionError, SetupError, UnsupportedError
from tests.harness.parsing import cache_help_texts
from tests.skips import needs_no_legacy, needs_training, not_on_cuda
from tests.training.scripts import SMALL, STYLES

pytestmark = needs_training


@pytest.fixture
def parse(monkeypatch):
    from megatron.training import arguments, global_vars

    cache_help_texts()

    def parse(flags="", world_size=1, provider=None):
        monkeypatch.setattr(sys, "argv", ["pretrain.py", *SMALL.split(), *flags.split()])
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        args = arguments.validate_args(arguments.parse_args(provider))
        monkeypatch.setattr(global_vars, "_GLOBAL_ARGS", None)  # and again after the test
        global_vars.set_args(args)
        global_vars.set_args(None)
        return args

    return parse


def config_of(args):
    from megatron.training.arguments import core_transformer_config_from_args

    return MegatronModule(core_transformer_config_from_args(args)).config


@pytest.mark.smoke
def test_megatrons_defaults_stand_and_are_fused(parse):
    args = parse(STYLES["llama"])
    config = config_of(args)
    assert (args.transformer_impl, args.optimization_level) == ("transformer_engine", 2)
    for switch in ("gradient_accumulation", "apply_rope", "bias_activation", "masked_softmax"):
        assert getattr(config, f"{switch}_fusion") is True


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("--optimization-level 0", "apply_rope_fusion", False),
        (
            "--use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb",
            "apply_rope_fusion",
            True,
        ),
        ("--no-use-fused-rmsnorm", "use_fused_rmsnorm", False),
        ("--no-use-fused-swiglu", "bias_activation_fusion", False),
        ("--no-bias-swiglu-fusion", "bias_activation_fusion", False),
        ("--no-rope-fusion", "apply_rope_fusion", False),
        ("--disable-ops npu_rotary_mul,gelu", "disable_ops", ["rotary", "gelu"]),
    ],
)
def test_flags_reach_the_config(parse, flags, field, value):
    assert getattr(config_of(parse(f"{STYLES['llama']} {flags}")), field) == value


def test_the_scripts_own_flags_are_added_even_if_they_repeat_ours(parse):
    def provider(parser):
        parser.add_argument("--mine", type=int)
        parser.add_argument("--use-fused-swiglu", action="store_true")
        return parser

    args = parse("--mine 3 --local-rank 0 --distributed-backend hccl", provider=provider)
    assert (args.mine, args.use_fused_swiglu, args.distributed_backend) == (3, True, "hccl")


@pytest.mark.parametrize(
    ("text", "base"), [("1e6", 1000000), ("500000.0", 500000), ("100.5", 100.5)]
)
def test_rotary_base_takes_a_float(parse, text, base):
    assert repr(parse(f"--rotary-base {text}").rotary_base) == repr(base)


@pytest.mark.parametrize(
    ("flags", "builds_mask"),
    [
        ("", False),
        ("--reset-attention-mask", True),
        ("--reset-position-ids", False),
        ("--position-embedding-type alibi", False),
        ("--is-instruction-dataset", False),
        ("--is-instruction-dataset --tokenizer-padding-side left", True),
        ("--tokenizer-padding-side left", False),
        ("--reset-attention-mask --no-create-attention-mask-in-dataloader", True),
    ],
)
def test_the_loader_builds_no_needless_mask(parse, flags, builds_mask):
    assert parse(flags).create_attention_mask_in_dataloader is builds_mask


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--square-alibi-mask", "see those after it"),
        ("--pre-tockens 8", "pass --sliding-window 8"),
        ("--is-instruction-dataset --eod-mask-loss", "--eod-mask-loss does not apply"),
        ("--tokenizer-type PretrainedFromHF", "needs --tokenizer-name-or-path"),
        ("--tokenizer-name-or-path gpt2", "not NullTokenizer"),
        ("--use-partial-rope --rotary-percent 0.25", "means --rotary-percent 0.5"),
    ],
)
def test_flags_that_would_change_the_maths_are_refused(parse, flags, message):
    with pytest.raises(ValueError, match=message):
        parse(flags)


def test_what_we_lack_is_refused_in_one_message_before_any_printout(parse, capsys):
    with pytest.raises(UnsupportedError, match=r"(?s)fp8=hybrid.*enable_cuda_graph"):
        parse("--fp8-format hybrid --enable-cuda-graph")
    assert "-- arguments --" not in capsys.readouterr().out


def test_a_virtual_pipeline_of_one_is_none_in_the_one_printout(parse, capsys):
    args = parse("--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 1", 2)
    assert (args.virtual_pipeline_model_parallel_size, args.overlap_p2p_comm) == (None, False)
    lines = [
        line
        for line in capsys.readouterr().out.splitlines()
        if "virtual_pipeline_model_parallel_size ." in line
    ]
    assert [line.split()[-1] for line in lines] == ["None"]


def test_virtual_stages_that_interleave_nothing_are_refused(parse):
    flags = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
    with pytest.raises(OptionError, match="nothing is interleaved"):
        parse(flags, 2)
    assert parse(f"{flags} --num-layers 4", 2).virtual_pipeline_model_parallel_size == 2


@not_on_cuda
def test_tensor_parallelism_validates_without_cudas_variable(parse, monkeypatch):
    from megatron.training.utils import get_device_arch_version

    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    assert get_device_arch_version() == 8
    assert parse("--tensor-model-parallel-size 2", 2).tensor_model_parallel_size == 2
    assert "CUDA_DEVICE_MAX_CONNECTIONS" not in os.environ


def test_a_yaml_config_gets_the_same_checks():
    from megatron.training.yaml_arguments import validate_yaml

    args = Namespace(
        language_model=Namespace(fp8="e4m3"), model_parallel=Namespace(cpu_offloading=True)
    )
    with pytest.raises(UnsupportedError, match=r"(?s)fp8=e4m3.*cpu_offloading"):
        validate_yaml(args)


@not_on_cuda
def test_cudas_memory_history_is_refused_early(parse):
    with pytest.raises(UnsupportedError, match="--profile-with-memory"):
        parse("--record-memory-history")


def test_an_empty_profiling_window_is_refused_early(parse):
    with pytest.raises(OptionError, match="must be above --profile-step-start 12"):
        parse("--profile --profile-step-start 12")


@pytest.mark.releases(since="0.13", reason="0.12 has this dispatcher")
def test_the_flag_alltoall_seq_means_its_successor(parse):
    args = parse("--num-experts 2 --moe-token-dispatcher-type alltoall_seq")
    assert args.moe_token_dispatcher_type == "alltoall"


def test_uneven_stages_pass_megatrons_validation(parse):
    flags = "--num-layers 5 --pipeline-model-parallel-size 2 --num-layer-list"
    args = parse(f"{flags} 2,3", 2)
    assert (config_of(args).num_layer_list, args.decoder_first_pipeline_num_layers) == (
        [2, 3],
        None,
    )
    with pytest.raises(OptionError, match="add up to the 5 layers"):
        parse(f"{flags} 2,2", 2)


@needs_no_legacy
def test_legacy_models_say_what_to_install(parse):
    with pytest.raises(SetupError, match=r"Megatron-LM checkout of 0\.12 to 0\.17"):
        parse("--use-legacy-models")


HA = "--enable-high-availability --save run --save-interval 4"


def test_high_availability_pairs_megatrons_own_replicas(parse):
    args = parse(f"{HA} --global-batch-size 8", world_size=2)
    assert (args.use_distributed_optimizer, args.num_distributed_optimizer_instances) == (True, 2)
    assert args.load == "run"


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        (HA, 3, "the data-parallel size is 3"),
        (
            f"{HA} --num-experts 2 --expert-model-parallel-size 2",
            2,
            "expert.*(size is 1|on Megatron 0.12)",
        ),
        (f"{HA} --load base", 2, "pass --pretrained-checkpoint"),
        (f"{HA} --use-torch-fsdp2", 2, "does not combine with --use-torch-fsdp2"),
        ("--enable-high-availability", 2, "writes to --save"),
        ("--enable-optimizer-state-local-copy", 2, "needs --enable-high-availability"),
    ],
)
def test_what_high_availability_refuses(parse, flags, ranks, message):
    with pytest.raises((OptionError, UnsupportedError), match=message):
        parse(flags, world_size=ranks)
