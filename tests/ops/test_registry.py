"""The registry of operators agrees with the options and with Megatron, and its switches work."""

import dataclasses
import sys

import pytest
import torch
from megatron.core.transformer import TransformerConfig

import megatron_npu
from megatron_npu.ops.registry import OPERATORS
from megatron_npu.settings import options
from megatron_npu.settings.fusions import choose_fusions
from tests.harness import workload
from tests.harness.job import Job
from tests.skips import needs_training
from tests.support import assert_close, run
from tests.training.scripts import SMALL

JOB = Job(layers=1, config={"use_cpu_initialization": True})


@pytest.mark.host
@pytest.mark.parametrize("operator", OPERATORS.values(), ids=list(OPERATORS))
def test_each_declared_switch_exists_and_turns_its_operator_off(operator):
    def config(**fields):
        made = workload.make_config(Job(config=fields))
        choose_fusions(made)  # as building a module does
        return made

    assert options.fuses(config(), operator.name)
    for name in (operator.name, *operator.kernels):
        assert options.switched_off_by(config(disable_ops=name), operator.name) == "disable_ops"
    if operator.option:
        assert options.OPTIONS[operator.option].default is True
        switched_off = config(**{operator.option: False})
        assert options.switched_off_by(switched_off, operator.name) == operator.option
    if operator.config_switch:
        assert operator.config_switch in {f.name for f in dataclasses.fields(TransformerConfig)}
        assert getattr(config(), operator.config_switch) is True
        assert getattr(config(disable_ops=operator.name), operator.config_switch) is False


@pytest.mark.host
def test_the_registry_and_the_help_import_no_torch():
    script = """
import sys
import megatron_npu.ops.registry
from megatron_npu.cli.main import main
try:
    main(["--help"])
except SystemExit:
    print("torch" in sys.modules)
"""
    assert run(sys.executable, "-c", script).stdout.splitlines()[-1] == "False"


def losses_and_whether_fused(job=JOB):
    torch.manual_seed(0)
    tokens = torch.arange(64).view(2, 32).cuda()
    losses = workload.make_model(job)(tokens, tokens, None, labels=tokens + 1)
    node, names = losses.grad_fn, []
    while node is not None:
        names.append(node.name())
        node = node.next_functions[0][0] if node.next_functions else None
    return losses, "_LinearCrossEntropyBackward" in names


@pytest.mark.parametrize("way", ["keyword", "variable", pytest.param("flag", marks=needs_training)])
def test_disable_ops_turns_the_fused_loss_off(model_parallel, monkeypatch, way):
    expected, is_fused = losses_and_whether_fused()
    assert is_fused

    job = JOB
    monkeypatch.setattr(options, "_defaults", {})
    if way == "keyword":
        megatron_npu.exec_adaptation(disable_ops=["cross_entropy"])
    elif way == "variable":
        monkeypatch.setenv("MEGATRON_NPU_DISABLE_OPS", "cross_entropy")
    else:
        from megatron.training import arguments

        monkeypatch.setattr(sys, "argv", f"train.py {SMALL} --disable-ops cross_entropy".split())
        args = arguments.validate_args(arguments.parse_args())
        disabled = arguments.core_transformer_config_from_args(args).disable_ops
        job = JOB.but(config=JOB.config | {"disable_ops": disabled})

    losses, is_fused = losses_and_whether_fused(job)
    assert not is_fused
    assert_close(losses, expected)
