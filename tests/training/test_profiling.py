"""The profiler and the MFU, through Megatron's own loop."""

import gzip
import json
import re
from types import SimpleNamespace
from unittest import mock

import pytest

from megatron_npu.backends import Backend
from megatron_npu.backends.chips import peak_tflops
from megatron_npu.features import profiling, throughput
from tests.harness.pretraining import printed_and_weights, run_pretrain
from tests.skips import needs_training
from tests.support import ADAPTATION, ON_NPU
from tests.training.scripts import data_flags

pytestmark = pytest.mark.each_backend
WINDOW = "--train-iters 6 --eval-iters 0 --profile --profile-step-start 2 --profile-step-end 4"


def run_profiled(flags):
    """The run, and what the profiler was doing during each step."""
    actions, create = [], profiling.create_profiler

    def spying(*args, **kwargs):
        profiler = create(*args, **kwargs)
        step = profiler.step
        profiler.step = lambda: (actions.append(profiler.current_action.name), step())
        return profiler

    with mock.patch.object(profiling, "create_profiler", spying):
        return run_pretrain(flags), actions


@needs_training
def test_the_window_is_recorded_on_the_chosen_rank_and_the_losses_stay(pretrainers, tmp_path):
    expected = pretrainers.call_all(run_pretrain, f"{data_flags()} --train-iters 6 --eval-iters 0")
    collection = "--profile-level level1 --profile-record-shapes"
    flags = f"{data_flags()} {WINDOW} {collection} --profile-ranks 1 --profile-save-path {tmp_path}"
    runs, actions = zip(*pretrainers.call_all(run_profiled, flags), strict=True)
    assert list(runs) == expected
    assert actions == ([], ["NONE", "NONE", "WARMUP", "RECORD", "RECORD_AND_SAVE", "NONE"])

    (result,) = tmp_path.iterdir()
    assert result.name.startswith("rank1")
    if ON_NPU:
        settings = json.loads(next(result.glob("profiler_info*.json")).read_text())["config"]
        assert settings["experimental_config"]["_profiler_level"] == "Level1"
        assert settings["common_config"]["record_shapes"]
        assert not settings["common_config"]["with_stack"]
        result = result / "ASCEND_PROFILER_OUTPUT" / "trace_view.json"
    with gzip.open(result, "rt") if result.suffix == ".gz" else result.open() as file:
        trace = file.read()
    assert set(re.findall(r"ProfilerStep#(\d+)", trace)) == {"3", "4"}
    assert "Input Dims" in trace
    assert ("npu_fusion_attention" in trace) == ON_NPU


@needs_training
def test_the_mfu_joins_megatrons_throughput(pretrainers):
    flags = f"{data_flags()} --eval-iters 0 --log-throughput --peak-tflops 0.5"
    printed, _ = pretrainers.call_all(printed_and_weights, flags)[-1]
    assert printed.count("(TFLOP/s/GPU)") == 4
    assert len(re.findall(r"GPU\): \S+ \| MFU: [\d.]+% \| ", printed)) == (
        0 if ADAPTATION.emulated else 4
    )


@pytest.mark.parametrize(
    ("device", "settings", "addition"),
    [
        ("Ascend910B3", {"bf16": True}, " MFU: 50.0% |"),
        ("Ascend910B3", {"fp16": True}, " MFU: 47.1% |"),
        ("Ascend910B3", {}, ""),
        ("Ascend950", {"bf16": True}, ""),
        ("Ascend950", {"bf16": True, "peak_tflops": 590}, " MFU: 25.0% |"),
    ],
)
def test_the_mfu_is_the_throughput_over_the_chips_peak(notices, device, settings, addition):
    args, lines = SimpleNamespace(**{"bf16": False, "fp16": False} | settings), []
    head, tail = "throughput per GPU (TFLOP/s/GPU): 147.5 |", " learning rate: 1E-3 |"
    with (
        mock.patch("megatron_npu.settings.options.parsed_arguments", lambda: args),
        mock.patch("torch.cuda.get_device_name", lambda: device),
    ):
        throughput.print_rank_last(Backend("npu"), lines.append, head + tail)
    assert lines == [head + addition + tail]
    assert any("--peak-tflops" in notice for notice in notices()) == (not addition)


def test_variants_of_a_chip_have_its_peak():
    assert peak_tflops("Ascend910B4-1", bf16=True) == 245.8
    assert (
        peak_tflops("Ascend910_9382", bf16=False) == peak_tflops("Ascend910B2C", bf16=False) == 376
    )


@needs_training
@pytest.mark.parametrize(
    ("flag", "event"),
    [("stack", "python_function"), ("memory", "[memory]"), ("cpu", "aten::")],
)
def test_each_profile_with_flag_records_its_events(pretrainers, tmp_path, flag, event):
    def profiled(folder, more):
        window = "--train-iters 2 --eval-iters 0 --num-layers 1 --profile"
        window += " --profile-step-start 0 --profile-step-end 1"
        flags = f"{data_flags()} {window} --profile-ranks 0 --profile-save-path {folder} {more}"
        pretrainers.call(run_pretrain, flags)
        (result,) = folder.iterdir()
        if ON_NPU:  # the emulator has no device trace, so see what torch_npu was told to collect
            config = json.loads(next(result.glob("profiler_info*.json")).read_text())["config"][
                "common_config"
            ]
            told = {
                "stack": config["with_stack"],
                "memory": config["profile_memory"],
                "cpu": "CPU" in str(config["activities"]),
            }
            return told[flag]
        with gzip.open(result, "rt") if result.suffix == ".gz" else result.open() as file:
            return event in file.read()

    assert profiled(tmp_path / "with", f"--profile-with-{flag}")
    if ON_NPU or flag != "cpu":  # the cpu backend has only the host's operators
        assert not profiled(tmp_path / "without", "")
