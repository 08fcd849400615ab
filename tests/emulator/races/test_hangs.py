"""Ranks that would hang on hardware are named with their lines, within seconds."""

import re
import sys
import time

import pytest

from megatron_npu.emulator.environment import FINDINGS_FILE, RACES_VARIABLE
from tests.harness.launch import torchrun
from tests.skips import needs_emulator
from tests.support import command_line, forked, write_files

pytestmark = [pytest.mark.npu, needs_emulator, pytest.mark.newest]

START = """\
import os, time, torch, torch.distributed as dist
from tests.emulator.races.watching import install
install()
rank, is_repaired = int(os.environ["RANK"]), os.environ["REPAIRED"] == "True"
torch.npu.set_device(rank)
dist.init_process_group("hccl")
x, y, peer = torch.ones(4).npu(), torch.ones(4).npu(), 1 - rank
is_odd_one = rank == 1 and not is_repaired
groups = [dist.new_group(), dist.new_group()]
"""
WARM = "for group in groups: dist.all_reduce(x, group=group)\n"
IN_TWO_ORDERS = """\
for group in groups[::-1] if is_odd_one else groups:
    dist.all_reduce(x, group=group); x[0].item()  # named
"""
# For each, the program and what its finding says.
CASES = {
    "two groups in different orders": (WARM + IN_TWO_ORDERS, "every rank waits for another"),
    "their first use in different orders": (IN_TWO_ORDERS, "every rank waits for another"),
    "different orders without waiting": (
        WARM + "pairs = list(zip((x, y), groups))[:: -1 if is_odd_one else 1]\n"
        "works = [dist.all_reduce(z, group=group, async_op=True) for z, group in pairs]  # named\n"
        "for work in works: work.wait()\n",
        "enter collectives in different orders",
    ),
    "two sends before their receives": (
        "if rank == 1 and is_repaired: dist.recv(y, peer)\n"
        "dist.send(x, peer)  # named\n"
        "if rank == 0 or not is_repaired: dist.recv(y, peer)\n",
        "until rank 1 joins its send of 4 float32",
    ),
    "different sizes": (
        "dist.all_reduce(x[:3] if is_odd_one else x)  # named\n",
        "rank 1: all_reduce (sum) of 3 float32",
    ),
    "different collectives": (
        "dist.broadcast(x, 0) if is_odd_one else dist.all_reduce(x)  # named\n",
        "rank 1: broadcast of 4 float32 from rank 0",
    ),
    "splits that do not match": (
        "dist.all_to_all_single(y, x, [2, 2], [1, 3] if is_odd_one else [2, 2])  # named\n",
        "that sends it 4 bytes",
    ),
    "a receive of another size": (
        "dist.recv(y[:3] if is_odd_one else y, 0) if rank else dist.send(x, 1)  # named\n",
        "rank 1: receive of 3 float32",
    ),
    "gloo against HCCL": (
        WARM + 'groups[1] = dist.new_group(backend="gloo")\n'
        "for z, group in list(zip((x, y.cpu()), groups))[:: -1 if is_odd_one else 1]:\n"
        "    dist.all_reduce(z, group=group); z[0].item()  # named\n",
        "every rank waits for another",
    ),
}
QUICK = (
    "their first use in different orders",
    "two sends before their receives",
    "different sizes",
)


def run(folder, program, is_repaired, ranks=2):
    folder.mkdir()
    script = write_files(folder, {"job.py": START + program + "dist.barrier()\n"}) / "job.py"
    variables = {RACES_VARIABLE: folder, "REPAIRED": is_repaired}
    result = forked(script, ranks=ranks, check=False, timeout=60, **variables)
    path = folder / FINDINGS_FILE
    return result, path.read_text() if path.exists() else ""


@pytest.mark.parametrize("name", CASES)
@pytest.mark.variations(*(CASES.keys() - QUICK))
def test_it_is_found_and_its_repair_is_not(tmp_path, name):
    program, words = CASES[name]
    result, findings = run(tmp_path / "repaired", program, True)
    assert (result.returncode, findings) == (0, "")

    started = time.monotonic()
    _, findings = run(tmp_path / "planted", program, False)
    assert time.monotonic() - started < 20
    assert words in findings
    line = 1 + (START + program).partition("# named")[0].count("\n")
    assert findings.count(f"job.py:{line}") >= 2
    assert {"0", "1"} <= set(re.findall(r"rank (\d)", findings))


@pytest.mark.exhaustive
def test_a_slow_rank_is_no_hang(tmp_path):
    result, findings = run(tmp_path / "run", "time.sleep(6 * rank)\n", True)
    assert (result.returncode, findings) == (0, "")


@pytest.mark.exhaustive
def test_a_thread_that_listens_while_the_main_one_sleeps_is_no_hang(tmp_path):
    program = (
        'import threading; gloo, z = dist.new_group(backend="gloo"), torch.ones(1)\n'
        "listener = threading.Thread(target=dist.recv, args=(z, 1, gloo))\n"
        "if rank == 0: listener.start(); time.sleep(6)\n"
        "dist.barrier()\n"
        "listener.join() if rank == 0 else dist.send(z, 0, gloo)\n"
    )
    result, findings = run(tmp_path / "run", program, True)
    assert (result.returncode, findings) == (0, "")


@pytest.mark.exhaustive
def test_two_ranks_hang_after_a_third_has_finished(tmp_path):
    program = "if rank == 2: raise SystemExit\ndist.send(x, peer)\n"
    _, findings = run(tmp_path / "run", program, True, ranks=3)
    assert "every rank waits for another" in findings
    assert set(re.findall(r"rank (\d) waits", findings)) == {"0", "1"}


def test_a_rank_that_has_exited_is_named(tmp_path):
    program = WARM + "if rank: os._exit(0)\ndist.all_reduce(x, group=groups[0]); x[0].item()\n"
    result, _ = run(tmp_path / "run", program, True)
    assert "Rank 1 has exited, and the all_reduce (sum) of 4 float32" in result.stderr


PLAIN_TORCH_NPU = """\
import sys, torch
x, side = torch.ones(4, device="npu"), torch.npu.Stream()
if sys.argv[1] == "repaired":
    side.wait_stream(torch.npu.current_stream())
with torch.npu.stream(side):
    x.neg()
"""


@pytest.mark.parametrize("form", ["planted", "repaired"])
@pytest.mark.variations("repaired")
def test_the_command_fails_for_a_program_that_has_no_megatron(tmp_path, form):
    script = write_files(tmp_path, {"plain.py": PLAIN_TORCH_NPU}) / "plain.py"
    result = command_line("emulate", "--races", "--", sys.executable, script, form, check=False)
    if form == "repaired":
        assert (result.returncode, "no race or hang was found" in result.stderr) == (0, True)
        return
    assert result.returncode == 1
    assert f"write by ones at {script}:2, on the default stream" in result.stderr
    assert f"read by neg at {script}:6, on side stream 1" in result.stderr


@pytest.mark.exhaustive
def test_the_command_ends_a_hang_under_torchrun(tmp_path):
    program = re.sub(".*install.*", "", START) + IN_TWO_ORDERS
    script = write_files(tmp_path, {"job.py": program}) / "job.py"
    command = ("emulate", "--races", "--", *torchrun(2), script)
    result = command_line(*command, check=False, REPAIRED=False)
    assert result.returncode
    assert "every rank waits for another" in result.stderr.rpartition("found: ")[2]
