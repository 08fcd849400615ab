"""The rules of the four stages, and the table of features that exclude each other."""

import copy
import dataclasses
import functools
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron_npu import backends
from megatron_npu.backends import npu
from megatron_npu.errors import CheckpointError, DataError, MegatronNpuError, OptionError
from megatron_npu.settings import exclusions, options, resolve, unsupported
from megatron_npu.settings.check import check
from megatron_npu.settings.translate import translate
from tests.harness.parsing import cache_help_texts
from tests.patching.test_release_changes import REVIEWED
from tests.skips import needs_training
from tests.training.scripts import SMALL

pytestmark = [pytest.mark.host, needs_training]

# Between them, these lines make every resolver decide something.
LINES = (
    "--use-torch-fsdp2 --profile --use-partial-rope --valid-vocab-size 250 --use-deter-comp "
    "--position-embedding-type rope",
    "--enable-high-availability --save run --save-interval 2 --global-batch-size 8",
    "--num-experts 2 --moe-router-load-balancing-type softmax_topk --lora-target-modules "
    "linear_qkv,linear_proj --tokenizer-type PretrainedFromHF --tokenizer-name-or-path nowhere",
)
# Arguments of Megatron's that the newest release no longer has.
GONE = {"hybrid_context_parallel", "logits_load_dir", "use_custom_fsdp"}


@pytest.fixture
def parse(monkeypatch):
    from megatron.training import arguments, global_vars

    cache_help_texts()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(global_vars, "_GLOBAL_ARGS", None)

    def parse(flags=""):
        monkeypatch.setattr(sys, "argv", ["pretrain.py", *SMALL.split(), *flags.split()])
        return arguments.parse_args()

    return parse


@pytest.mark.parametrize("line", LINES)
def test_checking_and_resolving_change_nothing(parse, line):
    args = parse(line)
    translate(args)
    before = copy.deepcopy(vars(args))
    assert list(check(args)) == []
    assert resolve.resolve(args)
    assert vars(args) == before


@pytest.mark.parametrize("line", LINES)
def test_no_two_resolvers_decide_one_argument_and_each_is_declared(parse, line):
    args = parse(line)
    decided = [name for resolver in resolve.RESOLVERS for name in resolver(args)]
    assert len(decided) == len(set(decided))
    assert set(decided) <= resolve.Decisions.__annotations__.keys()


def test_all_problems_come_in_one_message(parse):
    from megatron.training.arguments import validate_args

    args = parse(
        "--use-torch-fsdp2 --fp16 --fp8-param-gather --square-alibi-mask --num-layer-list 1,2 "
        "--enable-optimizer-state-local-copy --group-query-attention --num-query-groups 3"
    )
    with pytest.raises(MegatronNpuError) as caught:
        validate_args(args)
    for words in ("with fp16", "fp8_param_gather", "--fill-neg-inf", "add up to", "local copy"):
        assert words in str(caught.value)
    assert "--num-query-groups 3 must divide" in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--pretrained-checkpoint nowhere", CheckpointError),
        ("--lora-load nowhere", OptionError),
        ("--use-torch-fsdp2 --fsdp2-config-path nowhere", OptionError),
        (
            "--data-path ./nowhere --handler-name GeneralPretrainHandler "
            "--tokenizer-type PretrainedFromHF --tokenizer-name-or-path nowhere",
            DataError,
        ),
    ],
)
def test_validation_needs_no_file_and_a_missing_one_is_refused_right_after(parse, flags, error):
    from megatron.training.arguments import validate_args
    from megatron.training.global_vars import set_args

    args = validate_args(parse(flags))
    with pytest.raises(error, match="nowhere"):
        set_args(args)


@pytest.mark.parametrize("line", LINES[:2])
def test_we_add_no_undeclared_attribute_to_args(parse, line):
    from megatron.training import arguments, global_vars

    args = parse(line)
    declared = set(vars(args))
    global_vars.set_args(arguments.validate_args(args))
    megatrons = Path(arguments.__file__).read_text()
    assert [name for name in vars(args).keys() - declared if f".{name}" not in megatrons] == []


@pytest.mark.newest
def test_every_name_in_the_tables_is_megatrons_or_ours(parse):
    """A misspelt or renamed name would refuse nothing."""
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import MLATransformerConfig

    configs = (MLATransformerConfig, OptimizerConfig)
    fields = {field.name for config in configs for field in dataclasses.fields(config)}
    known = vars(parse()).keys() | fields | options.OPTIONS.keys()
    names = {
        name
        for row in exclusions.TABLE
        for setting in (*row.feature, *row.excluded)
        for name in setting.names
    }
    names |= {name for group in unsupported.MUST_BE_OFF.values() for name in group}
    names |= unsupported.MUST_BE_AMONG.keys() | unsupported.IDLE.keys()
    assert names - known == GONE | {"cp_partition_mode"}  # which is ms-swift's
    assert set(REVIEWED.read_text().splitlines()) >= GONE - {"logits_load_dir"}  # a flag only


@pytest.mark.parametrize(
    ("flags", "words", "is_told"),
    [
        ("--apply-residual-connection-post-layernorm", "core layers ignore", True),
        ("--hetero-parallel-cp", "A GPT has none", True),
        ("--no-shuffle", "is for conversations", True),
        ("--no-shuffle --is-instruction-dataset", "is for conversations", False),
        ("--fix-sub-seq-length 8", "is for --reset-attention-mask", True),
        ("--fix-sub-seq-length 8 --reset-attention-mask", "is for --reset", False),
        ("--fix-sub-seq-length 9999 --reset-attention-mask", "above --seq-length", True),
    ],
)
def test_a_setting_without_effect_is_told_where_it_has_none(parse, notices, flags, words, is_told):
    resolve.resolve(parse(flags))
    assert any(words in notice for notice in notices()) == is_told


def test_grouped_experts_are_refused_on_a_torch_npu_without_their_backward(parse, monkeypatch):
    args = parse("--num-experts 2 --moe-grouped-gemm")
    monkeypatch.setattr(backends, "activate", lambda: backends.Backend("npu"))
    for version, refusals in (("2.6.0", 1), ("2.6.0.post3", 0)):
        monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(__version__=version))
        monkeypatch.setattr(
            npu,
            "splits_inner_dimension",
            functools.cache(inspect.unwrap(npu.splits_inner_dimension)),
        )
        assert sum("needs torch_npu 2.6.0.post3" in str(error) for error in check(args)) == refusals


def test_a_copy_of_the_validated_arguments_is_prepared_too(parse):
    from megatron.training.arguments import validate_args
    from megatron.training.global_vars import set_args

    with pytest.raises(OptionError, match=r"has no adapter\.json"):
        set_args(copy.copy(validate_args(parse("--lora-load nowhere"))))
