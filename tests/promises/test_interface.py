"""A program that was written against a release keeps working."""

import os

import pytest
import torch
import yaml
from megatron.core import distributed

from tests.harness import workload
from tests.harness.forkserver import ROOT
from tests.harness.job import Job
from tests.promises import interface
from tests.promises.examples import recorded
from tests.skips import needs_emulator, needs_training
from tests.support import ADAPTATION, command_line, run


@pytest.mark.host
@needs_training
@pytest.mark.parametrize("part", interface.PARTS)
@recorded
def test_nothing_that_a_release_offered_is_gone_or_narrower(record, part):
    promised = yaml.safe_load((record / interface.RECORD).read_text())[part]
    assert promised
    assert interface.narrowed(promised, interface.describe(part)) == []


def promise(a, b=1, *, c=2): ...


@pytest.mark.host
@pytest.mark.parametrize(
    ("offer", "complaints"),
    [
        (lambda a, b=1, d=3, *, c=2, **more: None, []),
        (lambda a=0, b=1, c=2: None, []),
        (lambda a, b=1: None, ["/defaults/c is gone", "/takes has lost c="]),
        (lambda a, d=3, b=1, *, c=2: None, ["/takes has lost b at 1"]),
        (lambda a, /, b=1, *, c=2: None, ["/takes has lost a="]),
        (lambda a, b=1, *, c=2, d: None, ["/required has gained d"]),
        (lambda a, b=5, *, c=2: None, ["/defaults/b was '1', and is '5'"]),
    ],
)
def test_adding_is_allowed_and_narrowing_is_not(offer, complaints):
    promised, offered = interface.signature(promise), interface.signature(offer)
    assert sorted(interface.narrowed(promised, offered)) == complaints


@pytest.mark.host
def test_the_variable_that_names_the_backend():
    assert (
        "Unknown backend" in command_line("patches", check=False, MEGATRON_NPU_BACKEND="x").stderr
    )


@pytest.mark.host
def test_the_variable_that_switches_operators_off(monkeypatch):
    monkeypatch.setenv("MEGATRON_NPU_DISABLE_OPS", "swiglu,npu_rotary_mul")
    assert workload.make_config(Job()).disable_ops == ["swiglu", "rotary"]


@pytest.mark.npu
@needs_emulator
def test_the_variable_that_names_the_emulators_cache(tmp_path):
    built = os.environ["ASCEND_HOME_PATH"].removesuffix("/cann")
    (tmp_path / os.path.basename(built)).symlink_to(built)
    result = command_line(
        "emulate", "--", "printenv", "ASCEND_HOME_PATH", MEGATRON_NPU_CACHE=tmp_path
    )
    assert result.stdout.startswith(str(tmp_path))


@pytest.mark.host
def test_the_variables_of_the_recipes(tmp_path):
    cluster = {"DEVICES_PER_NODE": 4, "NNODES": 3, "NODE_RANK": 2}
    cluster |= {"MASTER_ADDR": "localhost", "MASTER_PORT": 29501}
    inputs = {"DATA": "corpus", "TOKENIZER": "folder", "RUN": "saves"}
    recipe = ROOT / "examples/llama3_8b.sh"
    line = run(recipe, cwd=tmp_path, TORCHRUN="echo", **cluster, **inputs).stdout
    assert line.startswith(
        "--nproc-per-node 4 --nnodes 3 --node-rank 2 --master-addr localhost --master-port 29501 "
    )
    for words in ("--data-path corpus", "--tokenizer-name-or-path folder", "--save saves"):
        assert words in line


class ShardsItself(torch.nn.Linear):
    """With its own names for the hook's two parameters, which come by position."""

    def fully_shard(self, ranks, file):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        self.given = ranks.size(), file
        fully_shard(self, mesh=DeviceMesh.from_group(ranks, ADAPTATION.backend))
        return True


def shard_through_the_hook():
    with workload.model_parallel():
        model, config = ShardsItself(8, 8).cuda(), workload.make_config(Job())
        ddp = distributed.DistributedDataParallelConfig(fsdp2_config_path="its own file")
        distributed.TorchFullyShardedDataParallel(config, ddp, model)
        return *model.given, tuple(model.weight.to_local().shape)


def test_a_models_fully_shard_hook_gets_the_group_and_the_path(ranks):
    assert ranks(2).call(shard_through_the_hook) == (2, "its own file", (4, 8))


def test_the_names_that_lora_code_reads(model_parallel):
    model = workload.make_model(Job(config={"lora_target_modules": ["linear_qkv"], "lora_r": 4}))
    layer = model.decoder.layers[0].self_attention.linear_qkv
    assert type(layer).__name__ == "TELayerNormColumnParallelLinear"
    assert (layer.in_features, layer.out_features) == (64, 128)
    assert layer.return_layernorm_output is True  # the adapter reads it
    assert (layer.lora_A.shape, layer.lora_B.shape) == ((4, 64), (128, 4))
