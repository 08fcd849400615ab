"""What several test files share."""

import collections
import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_npu
from megatron_npu.ops import trial
from tests.harness.forkserver import ROOT
from tests.harness.launch import RANK_VARIABLES, Launch, end

ADAPTATION = megatron_npu.exec_adaptation()
DEVICE = ADAPTATION.backend
ON_NPU = DEVICE == "npu"
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
# Errors relative to the largest expected value: a few roundings of each type.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
# On the loss of a training step.
LIMITS = {"float32": 1e-4, "bfloat16": 2e-3, "float16": 2e-3}


class Calls(TorchDispatchMode):
    """Counts the operators that are dispatched, in backward too."""

    def __init__(self):
        super().__init__()
        self.counts, self.largest = collections.Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op._schema.name] += 1
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.itemsize)
        return result

    @property
    def npu(self):
        # Some public operators pass through a private one.
        return {name[5:].lstrip("_") for name in self.counts if name.startswith("npu::")}


@contextlib.contextmanager
def fresh_trials(may_pass=True):
    """Have the newer kernels tried anew inside, and after. Unless they `may_pass`, all fail."""
    failing = mock.patch.object(trial.Trial, "_run", return_value="needs a newer torch_npu or CANN")
    try:
        with contextlib.nullcontext() if may_pass else failing:
            for each in trial.TRIALS:
                each.forget()
            yield
    finally:
        for each in trial.TRIALS:
            each.forget()


def assert_close(actual, expected, dtype=torch.float32):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    scale = max(expected.abs().max().item(), 1e-3) if expected.numel() else 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype] * scale)


def assert_trains_like(history, expected, dtype="float32"):
    assert history["loss"] == pytest.approx(expected["loss"], abs=LIMITS[dtype], rel=0)
    relative = 1e-4 if dtype == "float32" else 1e-2
    assert history["grad_norm"] == pytest.approx(expected["grad_norm"], rel=relative)


def check_against_fp64(function, formula, *inputs, kernels=()):
    """Compare the results and the gradients, and on an NPU that just `kernels` ran."""
    ours = [x.to(DEVICE).requires_grad_() for x in map(torch.Tensor.detach, inputs)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    dtype, expected = inputs[0].dtype, formula(*exact)
    upstream = torch.randn(expected.shape).to(dtype)
    with Calls() as calls:
        actual = function(*ours)
        grads = torch.autograd.grad(actual, ours, upstream.to(DEVICE))
    assert calls.npu == (set(kernels) if ON_NPU else set())
    assert actual.dtype == dtype
    assert_close(actual, expected, dtype)
    for grad, wanted in zip(
        grads, torch.autograd.grad(expected, exact, upstream.double()), strict=True
    ):
        # Terms of size 1 that cancel, as in a softmax over one key, leave their rounding behind.
        shift = 1 if (wanted.abs() < 1e-12).all() else 0
        assert_close(grad + shift, wanted + shift, dtype)


def _variables(changes):
    """A variable given as None is taken out of the environment."""
    merged = os.environ | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


def _checked(result, check):
    assert not (check and result.returncode), f"{result.stdout[-2000:]}\n{result.stderr[-6000:]}"
    return result


def forked(*arguments, ranks=1, check=True, cwd=ROOT, timeout=600, **environment):
    """Run `python ARGUMENTS` to its end, on ranks that have adapted Megatron already.

    That saves the imports. So it cannot show a program's start-up, and variables that are read
    during the imports have no effect: use `run` for those.
    """
    variables = _variables(RANK_VARIABLES | environment)
    with contextlib.closing(Launch(ranks, arguments, variables, cwd=cwd)) as launch:
        status = launch.wait(timeout)
        return _checked(subprocess.CompletedProcess(arguments, status, *launch.output()), check)


def run(*command, check=True, cwd=ROOT, timeout=600, **environment):
    """Run a command to its end."""
    variables = _variables(environment)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=variables, **pipes)
    try:
        result = subprocess.CompletedProcess(command, None, *process.communicate(timeout=timeout))
    except BaseException as error:
        end(process)
        print(
            *(
                output[-4000:]
                for output in (getattr(error, "stdout", None), getattr(error, "stderr", None))
                if output
            )
        )
        raise
    result.returncode = process.returncode
    return _checked(result, check)


def python(source, *args, **settings):
    """Run source code in a fresh interpreter."""
    return run(sys.executable, "-c", textwrap.dedent(source), *args, **settings)


def command_line(*args, **settings):
    return run(sys.executable, "-m", "megatron_npu", *args, **settings)


def before_python_path(*folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content))
    return folder
