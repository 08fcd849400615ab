"""`megatron-npu rehearse` on jobs that this machine could never hold."""

import json
import os
import re
import signal
import sys
import time
from argparse import Namespace

import psutil
import pytest

from megatron_npu.backends import EMULATOR_VARIABLE
from megatron_npu.backends.chips import CHIPS
from megatron_npu.rehearsal.clock.costs import Constants
from megatron_npu.rehearsal.job import final_batch_size
from tests.harness.forkserver import ROOT
from tests.planner.runs import plans
from tests.rehearsal.runs import LLAMA_8B, TINY, rehearse, rehearsed
from tests.skips import needs_emulator, needs_training, release_in
from tests.support import command_line, forked, run

pytestmark = [pytest.mark.npu, needs_emulator, needs_training]

GIB = 2**30
# Four of Llama 3 8B's layers, in two stages.
JOB = f"{LLAMA_8B} --num-layers 4 --pipeline-model-parallel-size 2 --use-distributed-optimizer"
LAYER = 4096 * (6144 + 4096 + 3 * 14336)  # its parameters in GEMMs
TABLE = 128256 * 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rehearsal")


@pytest.fixture(scope="module")
def report(folder):
    """Its 24 micro-batches are more than are rehearsed, and none of its files exists."""
    files = (
        f"--data-path {folder}/corpus_text_document --split 99,1,0 --load {folder}/run "
        f"--save {folder}/run --save-interval 1 --tensorboard-dir {folder}/boards "
        f"--tokenizer-type PretrainedFromHF --tokenizer-name-or-path {folder}/tokenizer"
    )
    flags = f"{JOB} --global-batch-size 96 {files}"
    return rehearsed(flags, 8, f"--trace {folder}/trace.json --host-memory 3GiB")


def test_the_state_is_that_of_the_parameters(report, folder):
    assert report["fits"]
    assert [stage["rank"] for stage in report["stages"]] == [0, 4]
    parameters = 2 * LAYER + TABLE
    for stage in report["stages"]:
        parts = [stage[f"{name}_bytes"] for name in ("weight", "gradient", "optimizer")]
        assert parts == pytest.approx([2 * parameters, 4 * parameters, 3 * parameters], rel=1e-3)
        assert (
            0 <= stage["resting_bytes"] - sum(parts) < 0.1 * GIB
        )  # Megatron's buffers, and caches
        assert sum(parts) + stage["activation_bytes"] == stage["peak_bytes"]
        assert stage["resting_bytes"] <= stage["first_peak_bytes"] < stage["peak_bytes"]
    assert [path.name for path in folder.iterdir()] == ["trace.json"]


def test_the_time_is_that_of_the_flops(report):
    tokens, peak = 96 * 4096, 8 * CHIPS["910B2"].bf16_tflops * 1e12
    gemms = 6 * tokens * (4 * LAYER + TABLE)
    recomputed_logits = 2 * tokens * TABLE
    attention = 4 * 2 * tokens * 4096 * 4096  # forward, and causal
    seconds = report["seconds"]
    assert list(seconds) == ["matmul", "attention", "other", "communication", "bubble", "host"]
    assert sum(seconds.values()) == pytest.approx(report["step_seconds"])
    expected = (gemms + recomputed_logits) / peak / Constants().matmul
    assert seconds["matmul"] == pytest.approx(expected, rel=0.01)
    expected = 3.5 * attention / peak / Constants().attention
    assert seconds["attention"] == pytest.approx(expected, rel=0.01)
    expected = (gemms + 3 * attention) / peak / report["step_seconds"]
    assert report["mfu"] == pytest.approx(expected, rel=0.01)
    # The first stage has no output layer, and waits for the second.
    assert 0.2 < seconds["bubble"] / report["step_seconds"] < 0.4


def test_the_trace_has_the_whole_step(report, folder):
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    end = max(event["ts"] + event["dur"] for event in slices)
    assert end / 1e6 == pytest.approx(report["step_seconds"], rel=1e-3)
    for stage in (0, 1):
        names = [event["name"] for event in slices if event["pid"] == stage]
        assert names.count("npu_fusion_attention") == 2 * 24
        assert report["operations"][stage]["npu_fusion_attention"] == 2 * 24
    assert {"send to 4", "reduce_scatter"} <= {event["name"] for event in slices}


EVERY_MICRO_BATCH = """
import sys
from megatron_npu.cli.main import main
from megatron_npu.rehearsal import job
job._ALWAYS_RUN = 1000
sys.exit(main(sys.argv[1:]))
"""
SCHEDULES = {
    "one stage": "--global-batch-size 80",
    "1F1B": "--pipeline-model-parallel-size 4 --num-layers 4 --global-batch-size 30",
    "interleaved": "--pipeline-model-parallel-size 2 --num-layers 4 --global-batch-size 48 "
    "--num-layers-per-virtual-pipeline-stage 1",
    "interleaved on four": "--pipeline-model-parallel-size 4 --num-layers 12 "
    "--num-layers-per-virtual-pipeline-stage 1 --global-batch-size 48",
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.variations(*(SCHEDULES.keys() - {"interleaved"}))
def test_a_few_micro_batches_stand_for_all(name):
    overlap = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
    flags = f"{LLAMA_8B} --num-layers 2 --vocab-size 1024 {overlap} {SCHEDULES[name]}"
    shortened = rehearsed(flags, 4)
    command = f"rehearse --devices 4 --json -- {flags}"
    whole = json.loads(forked("-c", EVERY_MICRO_BATCH, *command.split()).stdout)
    assert shortened["seconds"] == pytest.approx(whole["seconds"], rel=1e-3, abs=2e-3)
    for ours, theirs in zip(shortened["stages"], whole["stages"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=2**22)
    assert shortened["host_syncs"] == whole["host_syncs"]


@pytest.mark.releases(since="0.18", reason="has the schedule")
def test_a_growing_batch_is_rehearsed_at_its_last_size():
    assert final_batch_size(Namespace(step_batch_size_schedule="250B:2K 0:768")) == 2000


def test_a_job_that_does_not_fit_gets_advice_that_helps():
    flags = f"{LLAMA_8B} --num-layers 2 --global-batch-size 8"
    result = rehearse(flags, "--devices 8 --memory 20GiB")
    assert result.returncode == 1
    needed, excess = map(
        float, re.search(r"needs (\S+) GiB, (\S+) GiB too", result.stdout).groups()
    )
    assert needed - excess == pytest.approx(20, abs=0.011)
    assert "Modelled time" in result.stdout
    flag, saving = re.search(r"^  (.*) saves up to (\S+) GiB", result.stdout, re.M).groups()
    assert flag == "--use-distributed-optimizer"
    advised = rehearsed(f"{flags} {flag}", 8, "--memory 20GiB")
    assert advised["fits"]
    (stage,) = advised["stages"]
    saved = needed - (stage["peak_bytes"] + stage["hccl_bytes"]) / GIB
    assert saved == pytest.approx(float(saving), rel=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("megabytes", "share"), [(640, 0.9), (64, 0)])
def test_the_advice_on_hccls_buffers_starts_from_their_size(megabytes, share):
    options = "--devices 2 --memory 0.2GiB --json"
    report = json.loads(rehearse(TINY, options, HCCL_BUFFSIZE=megabytes).stdout)
    saving = re.search(r"HCCL_BUFFSIZE=64 saves up to (\S+) GiB", " ".join(report["advice"]))
    expected = share * report["stages"][0]["hccl_bytes"] / GIB
    assert not report["fits"]
    assert (float(saving[1]) if saving else 0) == pytest.approx(expected, abs=0.01)


def test_no_advice_is_a_job_that_megatron_refuses():
    """Three layers make no two stages, one query group no two tensor ranks, nor 4 samples 8."""
    flags = (
        f"{LLAMA_8B} --num-layers 3 --num-attention-heads 1 --num-query-groups 1 --kv-channels 128 "
        "--global-batch-size 4 --use-distributed-optimizer --recompute-activations"
    )
    advice = rehearsed(flags, 4, "--memory 10GiB")["advice"]
    assert not re.search("pipeline|tensor|Twice", " ".join(advice))
    assert any("full" in each and "in place of --recompute-activations" in each for each in advice)


@pytest.mark.releases(since="0.21", reason="which has all of these flags")
def test_a_job_that_writes_as_it_trains_leaves_the_users_files_alone(tmp_path):
    (kept := tmp_path / "rejected.txt").write_text("mine")
    flags = (
        f"{TINY} --num-experts 4 --moe-routing-trace-path {tmp_path} --save {tmp_path}/run "
        f"--save-interval 1 --save-wgrads-interval 1 --result-rejected-tracker-filename {kept} "
        f"--dump-param-to-param-group-map {kept}"
    )
    assert rehearsed(flags)["fits"]
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(kept, "mine")]


@pytest.mark.exhaustive
def test_no_process_and_no_file_outlives_a_kill(tmp_path):
    command = ["-m", "megatron_npu", "rehearse", "--devices", "8", "--", *JOB.split()]
    process = psutil.Popen([sys.executable, *command], env=os.environ | {"TMPDIR": str(tmp_path)})
    while not (logs := list(tmp_path.glob("*-rehearsal/*/log"))[1:]) and process.poll() is None:
        time.sleep(0.02)  # until both stages are being played
    forks = process.children()
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert forks
    assert not any(fork.is_running() for fork in forks)
    assert not logs[0].parents[1].exists()


EXPERTS = (
    f"{LLAMA_8B} --num-layers 1 --num-experts 8 --moe-grouped-gemm --expert-model-parallel-size 8 "
    "--moe-token-dispatcher-type alltoall --global-batch-size 16"
)


def test_limits_are_checked_at_the_real_shapes():
    report = rehearsed(f"{EXPERTS} --moe-ffn-hidden-size 32768", 8)
    assert report["fallbacks"] == ["npu_grouped_matmul needs matrices narrower than 65536"]
    assert "npu_grouped_matmul" in report["operations"][0]  # for the second, narrower GEMM
    assert report["on_ai_cpu"] == []
    syncs = [each for each in report["host_syncs"] if "/ops/transfer.py:" in each["line"]]
    assert [(each["what"], each["count"]) for each in syncs] == [("synchronize an event", 2)]


UNGUARDED = """
import sys
from megatron_npu.cli.main import main
from megatron_npu.ops import grouped_matmul
grouped_matmul._takes_kernel = lambda *args: True
sys.exit(main(sys.argv[1:]))
"""


def test_a_kernel_refuses_what_our_own_check_has_let_through():
    command = f"rehearse --devices 8 -- {EXPERTS} --moe-ffn-hidden-size 32768"
    result = forked("-c", UNGUARDED, *command.split(), check=False)
    assert result.returncode == 2
    assert "npu::npu_grouped_matmul: 'x' and 'weight' must be narrower than 65536" in result.stderr


WITH_A_SLOW_OPERATOR = """
import sys, torch, megatron_npu
megatron_npu.exec_adaptation()
from megatron_npu.cli.main import main
from megatron_npu.features import gpt_script
forward_step = gpt_script.forward_step
def slower(*args, **kwargs):
    places = torch.arange(4096, device="npu")
    torch.empty_like(places).scatter_(0, places, places)
    return forward_step(*args, **kwargs)
gpt_script.forward_step = slower
sys.exit(main(sys.argv[1:]))
"""


def test_an_operator_on_the_ai_cpu_is_listed_with_its_place():
    command = f"rehearse --devices 1 --json -- {TINY} --micro-batch-size 2"
    report = json.loads(forked("-c", WITH_A_SLOW_OPERATOR, *command.split()).stdout)
    expected = {"what": "scatter_ in torch.int64", "line": "<string>:9", "count": 4}
    assert report["on_ai_cpu"] == [expected]


def test_offloaded_state_is_counted_and_never_touched(tmp_path):
    (config := tmp_path / "fsdp.yaml").write_text("offload_to_cpu: true\n")
    flags = f"{LLAMA_8B} --num-layers 2 --use-torch-fsdp2 --fsdp2-config-path {config}"
    report = rehearsed(flags, 2, "--host-memory 2GiB")
    (stage,), shard = report["stages"], 4 * (LAYER + TABLE)
    assert stage["resting_bytes"] < 0.1 * GIB
    # The weights and the gradients, each rounded up to a power of two at most.
    assert 2 * shard <= stage["pinned_host_bytes"] < 4 * shard
    assert report["seconds"]["host"] > 7 * shard / 20e9  # Adam reads four, and writes three


def test_a_swapped_optimizer_takes_three_slices_of_the_device():
    flags = f"{LLAMA_8B} --num-layers 2 --use-distributed-optimizer --swap-optimizer"
    (stage,) = rehearsed(f"{flags} --seq-length 128", 1, "--host-memory 2GiB")["stages"]
    parameters = 2 * (LAYER + TABLE)
    assert stage["resting_bytes"] == pytest.approx(6 * parameters, rel=0.01)
    assert stage["peak_bytes"] - stage["resting_bytes"] < 0.75 * GIB
    assert 12 * parameters <= stage["pinned_host_bytes"] < 15 * parameters


def test_it_stops_before_it_exhausts_the_machine():
    """This mask takes 16 GiB on the host, in floats."""
    flags = f"{TINY} --seq-length 65536 --max-position-embeddings 65536 --reset-attention-mask"
    # With either of these the mask is dense.
    flags += " --allow-ambiguous-pad-tokens" if release_in(since="0.16") else " --use-legacy-models"
    result = rehearse(flags, "--devices 1 --host-memory 1.5GiB")
    assert result.returncode == 2
    assert "held more than 1.50 GiB" in result.stderr


BAD_INPUT = {
    "vocabulary": ("--devices 1", LLAMA_8B.replace("--vocab-size 128256", ""), "Give --vocab-size"),
    "launcher": ("--devices 1", f"torchrun pretrain_gpt.py {TINY}", "without torchrun"),
    "no flags": ("--devices 1", "", "Give the job's flags"),
    "unknown flag": ("--devices 1", f"{TINY} --num-layerz 2", "did you mean --num-layers?"),
    "ModelOpt": ("--devices 1", f"{TINY} --export-kd-cfg a", "need ModelOpt, which we lack"),
    "layout": ("--devices 3", f"{TINY} --tensor-model-parallel-size 2", "not divisible"),
    "config": ("--devices 1", f"{TINY} --recompute-granularity full", "Megatron refuses these"),
    "batch": ("--devices 3", TINY, "must be divisible by"),
    "chip": ("--devices 1 --chip H100", TINY, "give A2, A3, 910B2"),
    "dense skew": ("--devices 1 --routing-skew 2", TINY, "needs experts on several ranks"),
    "skew": ("--devices 8 --routing-skew 5", EXPERTS, "--routing-skew is at most 4"),
    "documents": ("--devices 1 --document-length 8", TINY, "has no effect without"),
    "trace": ("--devices 1 --trace /no/such/trace.json", TINY, "in a folder that exists"),
    "terabytes": ("--devices 1", f"{LLAMA_8B} --ffn-hidden-size 67108864", "more than 2 TiB"),
    "stragglers": ("--devices 1", f"{TINY} --log-straggler", "log_straggler=True: use False"),
    "no step": ("--devices 1", f"{TINY} --skip-train", "nothing to rehearse"),
}


@pytest.mark.parametrize("name", BAD_INPUT)
@pytest.mark.variations(
    "launcher",
    "no flags",
    "ModelOpt",
    "config",
    "chip",
    "dense skew",
    "documents",
    "trace",
    "stragglers",
    "no step",
)
def test_bad_input_is_named(name):
    options, flags, message = BAD_INPUT[name]
    result = rehearse(flags, options)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_the_planner_takes_its_profile_and_agrees_with_it(tmp_path):
    flags = f"{JOB} --global-batch-size 8"
    report = rehearsed(flags, 2, f"--prof-path {tmp_path}")
    layout = "--exactly --pipeline-model-parallel-size 2 --use-distributed-optimizer"
    (plan,) = plans(tmp_path, f"--memory 61GiB --global-batch-size 8 {layout}")
    assert plan["basis"]["layers"] == "modelled"
    assert plan["step_seconds"] == pytest.approx(report["step_seconds"], rel=0.1)
    peaks = [stage["peak_bytes"] for stage in report["stages"]]
    assert plan["memory_bytes"] == pytest.approx(peaks, rel=0.02)


def test_it_starts_the_emulator_itself():
    plain = {EMULATOR_VARIABLE: None, "LD_LIBRARY_PATH": None, "MEGATRON_NPU_BACKEND": "cpu"}
    folders = os.environ["PYTHONPATH"].split(os.pathsep)
    plain["PYTHONPATH"] = os.pathsep.join(each for each in folders if not each.endswith("site"))
    result = command_line("rehearse", "--devices", 2, "--json", "--", *TINY.split(), **plain)
    assert json.loads(result.stdout)["fits"]
    assert result.stderr == ""


# With the nodes of 8 devices that each one says it needs.
RECIPES = {
    "llama3_8b": 1,
    "qwen3_8b": 1,
    "deepseek_mla": 1,
    "qwen3_30b_a3b": 2,
    "mixtral_8x7b": 4,
    "deepseek_v3": 128,
    "deepseek_v32": 128,
    "qwen3_next": 8,
}
NEEDS_0_19 = pytest.mark.releases(since="0.19", reason="has the attention variants")
MARKS = {"deepseek_v32": NEEDS_0_19, "qwen3_next": NEEDS_0_19}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [pytest.param(x, marks=MARKS.get(x, ())) for x in RECIPES])
def test_a_recipe_fits_at_full_size(name):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    variables = {"REHEARSE": 1, "NNODES": RECIPES[name], "PATH": path}
    if name == "deepseek_v3" and release_in(before="0.21"):  # as the recipe says
        variables["PLAIN"] = 1
    result = run(ROOT / f"examples/{name}.sh", timeout=3600, **variables)
    assert result.stdout.startswith(f"The job fits on {8 * RECIPES[name]} x 910B2")
    assert "fall back to PyTorch: none" in result.stdout


def test_every_recipe_is_rehearsed():
    assert {path.stem for path in (ROOT / "examples").glob("*.sh")} == {*RECIPES, "launch"}
