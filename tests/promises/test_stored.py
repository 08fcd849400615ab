"""What users stored with a release opens whole, and training goes on from it as it did then."""

import dataclasses
import io
import json

import pytest
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing

from megatron_npu.errors import CheckpointError
from megatron_npu.planner.profile import read_profile
from tests.harness import workload
from tests.harness.job import Job
from tests.promises import interface
from tests.promises.examples import EXPECTED, PLAN, command, recorded, train, unpack
from tests.skips import needs_training

# The examples hold the random states of the cpu backend.
pytestmark = [pytest.mark.host, needs_training, recorded]


@pytest.fixture
def examples(record, tmp_path):
    return unpack(record, tmp_path / "examples")


@pytest.fixture
def expected(examples):
    return json.loads((examples / EXPECTED).read_text())


def approximately(steps):
    return {
        step: [pytest.approx(loss, abs=1e-4), pytest.approx(norm, abs=1.1e-3)]  # as printed
        for step, (loss, norm) in steps.items()
    }


RESCUED = pytest.param("rescued", marks=pytest.mark.releases(since="0.13", reason="as recorded"))


@pytest.mark.parametrize(
    "example", ["checkpoint", "fsdp", "converted", "adapter", "config", RESCUED]
)
def test_training_goes_on_with_the_recorded_losses(record, examples, expected, example):
    """Every run reads the recorded instruction dataset."""
    run = expected["runs"][example]
    steps, wanted = train(examples, run["flags"]), run["steps"]
    if example == "fsdp" and record.parts[-2:] == ("3b2ed51", "megatron-0.12"):
        # On that record's torch 2.7, gloo summed the gradients where FSDP asked for their mean.
        first, (loss, doubled_norm) = next(iter(wanted.items()))
        steps, wanted = {first: steps[first]}, {first: (loss, doubled_norm / 2)}
    assert steps == approximately(wanted)


@pytest.mark.parametrize("lost", ["--no-load-optim", "--adaptive-clip-grad-norm 0"])
def test_those_losses_depend_on_the_optimizers_and_the_clippings_state(examples, expected, lost):
    run = expected["runs"]["checkpoint"]
    assert train(examples, f"{run['flags']} {lost}") != approximately(run["steps"])


def optimizer_state(iteration):
    """Less the tensors. Newer releases save it as an object of its own, beside the common state."""
    key = "optimizer.distributed.dp_group_idx_0.optimizer/shard_0_1"
    if key not in dcp.FileSystemReader(iteration).read_metadata().state_dict_metadata:
        return dist_checkpointing.load_common_state_dict(str(iteration))["optimizer"]
    state = {key: io.BytesIO()}
    dcp.load(state, checkpoint_id=iteration, no_dist=True)
    return {"optimizer": state[key][0]}


def test_the_optimizers_record_of_its_layers_is_still_read(examples, model_parallel):
    state = optimizer_state(*examples.glob("checkpoint/iter_*"))
    state["param_state_sharding_type"] = "dp_zero_gather_scatter"  # where the record matters
    optimizer = workload.Trainer(Job(impl="local", distributed_optimizer=True)).optimizer
    with pytest.raises(CheckpointError, match="Pass --transformer-impl transformer_engine"):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize("example", ["converted", "checkpoint"])
def test_the_published_models_configs_come_back(examples, expected, example):
    command(examples, f"convert {example} exported")
    for name, config in expected["published"].items():
        exported = json.loads((examples / "exported" / name).read_text())
        for written in (exported, config):
            written.pop("transformers_version", None)
        assert exported == config
    assert (examples / "exported/tokenizer.json").exists()


def test_an_adapter_finds_a_base_that_has_moved(examples, expected):
    path = examples / "adapter/adapter.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base": "../converted/release"}))
    run = expected["runs"]["adapter"]
    assert train(examples, f"{run['flags']} --load adapter") == approximately(run["steps"])
    command(examples, "convert adapter peft")
    config = json.loads((examples / "peft/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (
        2,
        5,
        "tiny-llama",
    )


def test_a_profile_is_read_whole_and_its_plan_trains(examples, expected):
    measurements = json.loads((examples / "profile/profile.json").read_text())
    del measurements["version"]
    read = dataclasses.asdict(read_profile(examples / "profile"))
    assert interface.narrowed(measurements, read) == []
    [plan] = json.loads(command(examples, PLAN))
    run = expected["runs"]["converted"]
    assert train(examples, f"{run['flags']} {plan['flags']}") == approximately(run["steps"])


def test_a_releases_records_stay_under_a_megabyte(record):
    files = [path for path in record.parent.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 1_000_000
