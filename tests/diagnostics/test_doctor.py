import json
import os
import socket
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch

from megatron_npu.diagnostics.doctor import collectives, installation, machine, operators, training
from megatron_npu.diagnostics.doctor.findings import Finding, WrongResultError
from megatron_npu.diagnostics.doctor.team import Team
from megatron_npu.ops import linear_cross_entropy
from megatron_npu.ops.registry import OPERATORS
from tests.skips import needs_emulator, needs_torch_npu
from tests.support import ADAPTATION, command_line, forked, write_files

COLLECTIVES = {"all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "send_recv"}
COLLECTIVES |= {"gloo"}


@pytest.mark.host
def test_it_passes_and_says_where_it_ran():
    report = command_line("doctor").stdout.splitlines()
    assert report[-1] == f"No check failed on the {ADAPTATION.backend} backend."
    lines = {line[6:22].strip(): line for line in report[:-1]}
    assert all(lines[name].startswith("ok") for name in {*OPERATORS, "training"} - {"mc2"})
    assert ADAPTATION.megatron_version in lines["Megatron"]
    assert "nothing below ran on an NPU" in lines["devices"]
    assert "torchrun" in lines["collectives"]


BREAK_RANK_1 = """
import os, sys, torch_npu
from megatron_npu.cli.main import main
from megatron_npu.emulator.kernels.registration import _kernels
if os.environ["RANK"] == "1":
    right = _kernels["npu_swiglu_backward"]
    _kernels["npu_swiglu_backward"] = lambda **arguments: right(**arguments) * 1.01
sys.exit(main(["doctor", "--json"]))
"""


@pytest.mark.newest
@pytest.mark.npu
@needs_emulator
def test_on_two_ranks_it_names_a_kernel_that_is_wrong_on_one_rank_and_passes_the_rest(tmp_path):
    write_files(tmp_path, {"script.py": BREAK_RANK_1})
    result = forked(tmp_path / "script.py", ranks=2, check=False)
    report = json.loads(result.stdout.splitlines()[0])
    assert (result.returncode, report["version"], report["ok"]) == (1, 1, False)
    assert (report["backend"], report["emulated"]) == ("npu", True)
    checks = {check["name"]: check for check in report["checks"]}
    wrong = checks.pop("swiglu")
    assert wrong["status"] == "fail"
    assert wrong["detail"].startswith("on rank 1: npu_swiglu: the gradient of input 1 in fp32")
    assert "MEGATRON_NPU_DISABLE_OPS=swiglu" in wrong["remedy"]
    passed = {name for name, check in checks.items() if check["status"] == "ok"}
    assert passed >= {*OPERATORS, *COLLECTIVES, "device order", "training"} - {"swiglu"}
    for name in OPERATORS.keys() - {"swiglu"}:
        assert checks[name]["detail"].startswith(", ".join(sorted(OPERATORS[name].kernels)))
    assert "without swiglu" in checks["training"]["detail"]
    assert "nothing below ran on an NPU" in checks["CANN"]["detail"]


def check_collectives():
    found = {name: check() for name, check in collectives.CHECKS.items()}
    reduce, torch.distributed.all_reduce = torch.distributed.all_reduce, lambda tensor: None
    try:
        with pytest.raises(WrongResultError, match="wrong values in float32"):
            collectives.CHECKS["all_reduce"]()
    finally:
        torch.distributed.all_reduce = reduce
    return found


def test_the_collectives_pass_and_a_silent_one_fails(ranks):
    assert ranks(2).call(check_collectives).keys() == COLLECTIVES


def merge_versions():
    team = Team.__new__(Team)
    team.store = torch.distributed.distributed_c10d._get_default_store()
    team.rank, team.size, team._round = torch.distributed.get_rank(), 2, 0
    return team.merge(Finding("torch", "ok", f"2.{team.rank}"), must_agree=True)


def test_nodes_that_differ_are_a_warning(ranks):
    finding = ranks(2).call(merge_versions)
    assert (finding.status, finding.detail) == ("warn", "2.0; on other ranks 2.1")


def test_nothing_collective_follows_a_failed_collective(monkeypatch):
    failure = Finding("mc2", "fail", "closed by peer [192.0.2.7]:80, torch 2.7.1.post8")
    monkeypatch.setattr(operators, "CHECKS", {})
    monkeypatch.setattr(machine, "_examine_group", lambda *args: [failure])
    *_, last = machine.examine(ADAPTATION, Team(), [])
    assert last.detail == "closed by peer [ADDRESS]:80, torch 2.7.1.post8"


def examine(name):
    return machine._operator(Team(), name, operators.CHECKS[name], [])


@pytest.mark.npu
@needs_emulator
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        (name, OPERATORS[name].kernels[0] + suffix)
        for name in ("attention", "rms_norm", "swiglu", "gelu", "rotary", "softmax")
        for suffix in ("", "_grad" if name == "attention" else "_backward")
    ]
    + [("grouped_matmul", "npu_grouped_matmul"), ("permutation", "_npu_moe_token_unpermute")],
)
def test_each_kernel_that_is_slightly_wrong_fails(monkeypatch, name, kernel):
    from megatron_npu.emulator.kernels.registration import _kernels

    def wrong(**arguments):
        results, error = right(**arguments), 1.1 if name == "permutation" else 1.001  # bf16 only
        is_one = isinstance(results, torch.Tensor)
        return results * error if is_one else type(results)([results[0] * error, *results[1:]])

    right = _kernels[kernel]
    monkeypatch.setitem(_kernels, kernel, wrong)
    finding = examine(name)
    assert (finding.status, "is off by" in finding.detail) == ("fail", True)
    assert f"--disable-ops {name}" in finding.remedy


@pytest.mark.host
def test_each_operator_of_the_registry_has_one_check():
    assert sorted([*operators.CHECKS, *collectives.OPERATOR_CHECKS]) == sorted(OPERATORS)


def test_the_fused_loss_passes_and_a_slightly_wrong_merge_of_its_chunks_fails(monkeypatch):
    def wrong(*args):
        peak, target, total = right(*args)
        return peak, target, total * 1.01

    assert examine("cross_entropy").status == "ok"
    right = linear_cross_entropy._merge
    monkeypatch.setattr(linear_cross_entropy, "_merge", wrong)
    finding = examine("cross_entropy")
    assert (finding.status, "is off by" in finding.detail) == ("fail", True)
    assert "--disable-ops cross_entropy" in finding.remedy


def test_a_kernel_that_raises_fails_and_the_remedy_works(monkeypatch):
    def missing(*args, **kwargs):
        raise RuntimeError(f"aclnnApplyAdamWV2 is not in\n{Path.home()}/libopapi.so")

    monkeypatch.setattr(torch, "_fused_adamw_", missing)
    finding = examine("adamw")
    assert finding.status == "fail"
    assert finding.detail.endswith("RuntimeError: aclnnApplyAdamWV2 is not in ~/libopapi.so")
    monkeypatch.setenv("MEGATRON_NPU_DISABLE_OPS", "adamw")
    assert examine("adamw").status == "off"
    assert "without adamw" in training.check(["adamw"])


def test_training_passes_where_bf16_has_random_numbers_of_its_own(monkeypatch):
    """As on torch 2.7, whose `normal_` does not round fp32's."""
    normal = torch.Tensor.normal_

    def drawing_by_dtype(tensor, *args, **kwargs):
        drawn = normal(tensor, *args, **kwargs)
        return drawn if tensor.dtype == torch.float32 else drawn.copy_(drawn.flip(0) * 4)

    monkeypatch.setattr(torch.Tensor, "normal_", drawing_by_dtype)
    assert "follow plain operators" in training.check([])


def test_training_that_goes_astray_fails(monkeypatch):
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, **kwargs: None)
    with pytest.raises(WrongResultError, match="the fused losses in fp32"):
        training.check([])


@pytest.mark.npu
def test_a_kernel_that_this_torch_npu_lacks_is_a_warning(monkeypatch):
    monkeypatch.setattr(torch.ops, "npu", object())
    finding = examine("rms_norm")
    assert (finding.status, "needs a newer torch_npu" in finding.detail) == ("warn", True)


@pytest.fixture
def installed(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(write_files(tmp_path, {"torch/__init__.py": ""}))
    monkeypatch.setattr(torch, "__spec__", PathFinder.find_spec("torch"))
    monkeypatch.delenv("MEGATRON_NPU_BACKEND", raising=False)
    return lambda **versions: monkeypatch.setattr(installation, "_version", versions.get)


@pytest.mark.parametrize(
    ("torch_version", "wheel", "status", "words"),
    [
        ("2.7.1+cpu", "2.7.1.post8", "ok", "release 26.1.0"),
        ("2.9.0", "2.9.0", "ok", "release 7.3.0"),
        ("2.14.0+cpu", "2.14.0", "ok", "2.14.0"),
        ("2.8.0+cpu", "2.9.0", "fail", "Install the CPU build of torch 2.9.0"),
        ("2.9.0+cu128", "2.9.0", "fail", "Install the CPU build"),
        ("2.6.0+cpu", "2.6.0", "fail", "release 7.2.0 or later"),
        ("2.9.0", None, "off", "not installed"),
    ],
)
def test_torch_and_torch_npu_must_fit(installed, torch_version, wheel, status, words):
    installed(torch=torch_version, torch_npu=wheel)
    finding = next(finding for finding in installation.examine() if finding.name == "torch_npu")
    assert (finding.status, words in finding.detail + finding.remedy) == (status, True)


def test_a_cuda_build_is_known_by_its_library(installed, tmp_path):
    installed(torch="2.9.0", torch_npu="2.9.0")
    write_files(tmp_path, {"torch/lib/libtorch_cuda.so": ""})
    assert "Install the CPU build" in installation._torch_npu().remedy


@pytest.mark.parametrize(
    ("wheel", "cann", "status"),
    [
        ("2.7.1", "8.3.RC2", "ok"),
        ("2.7.1.post4", "8.5.0", "fail"),
        ("2.7.1", "9.0.0", "warn"),
        ("2.7.1", "", "warn"),
        ("2.13.0", "9.2.0", "warn"),
    ],
)
def test_cann_must_be_as_new_as_the_wheel_was_built_for(installed, wheel, cann, status):
    installed(torch_npu=wheel)
    finding = installation.cann(cann)
    assert (finding.status, bool(finding.remedy)) == (status, status != "ok")


def test_a_port_of_hccls_that_is_taken_is_a_warning(monkeypatch):
    monkeypatch.delenv("HCCL_HOST_SOCKET_PORT_RANGE", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        monkeypatch.setenv("HCCL_IF_BASE_PORT", str(port - 3))
        finding = installation.hccl_ports()
    assert (finding.status, str(port) in finding.detail) == ("warn", True)


def test_saturating_arithmetic_is_a_warning_and_other_variables_stay_private(monkeypatch):
    monkeypatch.setattr(os, "environ", {"INF_NAN_MODE_ENABLE": "0", "HCCL_IF_IP": "127.0.0.1"})
    assert installation.examine()[-1] == Finding(
        "environment", "warn", "INF_NAN_MODE_ENABLE=0", installation.examine()[-1].remedy
    )


@pytest.mark.host
@needs_torch_npu
def test_without_cann_it_still_reports_the_versions():
    unset = dict.fromkeys(
        ("MEGATRON_NPU_BACKEND", "TORCH_DEVICE_BACKEND_AUTOLOAD", "LD_LIBRARY_PATH")
    )
    result = command_line("doctor", "--json", check=False, **unset)
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert (result.returncode, checks["torch_npu"]["detail"][:4]) == (1, "2.13")
    assert "set_env.sh" in checks["start-up"]["detail"]


def test_it_warns_of_nodes_whose_devices_are_not_all_used():
    from megatron_npu.diagnostics.doctor.machine import device_order

    assert device_order(rank=12, local_rank=4, devices=8).status == "ok"
    second_node_of_four_ranks = device_order(rank=5, local_rank=1, devices=8)
    assert second_node_of_four_ranks.status == "warn"
    assert "sends on device 5" in second_node_of_four_ranks.detail
