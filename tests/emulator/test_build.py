"""The emulator compiles once, whatever happens to other builds."""

import os
import subprocess
import sys
import time

import pytest

from tests.harness.launch import end
from tests.skips import needs_emulator
from tests.support import before_python_path, command_line, write_files

EMULATE = [sys.executable, "-m", "megatron_npu", "emulate", "--"]


@pytest.mark.newest
@pytest.mark.npu
@needs_emulator
@pytest.mark.exhaustive
def test_a_killed_build_is_redone_once_by_ranks_that_start_together(tmp_path):
    environment = os.environ | {"MEGATRON_NPU_CACHE": str(tmp_path)}
    killed = subprocess.Popen([*EMULATE, "true"], env=environment, stderr=subprocess.DEVNULL)
    while not list(tmp_path.glob("*/cann/lib64/libgraph.so")):
        assert killed.poll() is None
        time.sleep(0.05)
    end(killed)

    compute = [
        sys.executable,
        "-c",
        "import torch_npu, torch; print(torch.ones(3).npu().sum().item())",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*EMULATE, *compute], env=environment, **pipes) for _ in range(2)]
    outputs = [rank.communicate(timeout=600) for rank in ranks]
    assert [out for out, _ in outputs] == ["3.0\n", "3.0\n"]
    assert sum("compiling the emulator" in errors for _, errors in outputs) == 1
    assert all("This is not an NPU" in errors for _, errors in outputs)
    assert [path.suffix for path in tmp_path.iterdir() if path.is_dir()] == [""]


@pytest.mark.npu
@needs_emulator
def test_the_exit_code_and_the_users_sitecustomize_pass_through(tmp_path):
    write_files(tmp_path, {"sitecustomize.py": "print('mine')"})
    command = (sys.executable, "-c", "raise SystemExit(7)")
    result = command_line(
        "emulate", "--", *command, check=False, PYTHONPATH=before_python_path(tmp_path)
    )
    assert (result.returncode, result.stdout) == (
        7,
        "mine\nmine\n",
    )  # the launcher's and the command's


@pytest.mark.npu
@needs_emulator
@pytest.mark.parametrize(
    ("command", "environment", "message"),
    [
        ([], {}, "Name a command"),
        (["no-such-command"], {}, "Cannot run no-such-command"),
        (["true"], {"MEGATRON_NPU_CACHE": "{tmp}", "CXX": "no-such-c++"}, r"needs no-such-c++"),
        (["true"], {"MEGATRON_NPU_CACHE": "{tmp}/file/cache"}, "Set MEGATRON_NPU_CACHE"),
        (
            ["true"],
            {"PYTHONPATH": before_python_path("{tmp}")},
            "needs torch_npu 2.13.0, but 2.9.0 is",
        ),
    ],
)
def test_bad_setups_get_one_message(tmp_path, command, environment, message):
    write_files(
        tmp_path,
        {"file": "", "torch_npu-2.9.0.dist-info/METADATA": "Name: torch_npu\nVersion: 2.9.0\n"},
    )
    environment = {name: value.format(tmp=tmp_path) for name, value in environment.items()}
    result = command_line("emulate", "--", *command, check=False, **environment)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
