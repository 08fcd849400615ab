"""Each bad set-up gets one clear message."""

import sys

import pytest

import megatron_npu
from megatron_npu.errors import OptionError
from tests.skips import needs_torch_npu
from tests.support import (
    ADAPTATION,
    DEVICE,
    before_python_path,
    command_line,
    python,
    run,
    write_files,
)

pytestmark = pytest.mark.host


def failure(**environment):
    result = command_line("patches", check=False, **environment)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def test_an_old_megatron(tmp_path):
    files = {"__init__.py": "raise SystemError", "package_info.py": "__version__ = '0.11.0'"}
    write_files(tmp_path / "megatron/core", files)
    message = failure(PYTHONPATH=before_python_path(tmp_path))
    assert f"Megatron 0.11.0 in {tmp_path}" in message
    assert "from 0.12 to 0.21" in message


def test_no_megatron(tmp_path):
    write_files(tmp_path, {"megatron/__init__.py": ""})
    assert "megatron.core is not installed" in failure(PYTHONPATH=before_python_path(tmp_path))


def test_an_old_torch(tmp_path):
    write_files(tmp_path, {"torch-2.1.0.dist-info/METADATA": "Name: torch\nVersion: 2.1.0\n"})
    assert "torch 2.1.0 is too old" in failure(PYTHONPATH=before_python_path(tmp_path))


def test_an_unknown_backend():
    assert "Unknown backend 'tpu'" in failure(MEGATRON_NPU_BACKEND="tpu")


def test_cuda_without_a_gpu():
    assert "sees no GPU" in failure(MEGATRON_NPU_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")


@needs_torch_npu
@pytest.mark.parametrize("autoload", [None, "0"])
@pytest.mark.variations("0")
def test_torch_npu_without_cann_is_never_a_quiet_run_on_the_cpu(autoload):
    message = failure(
        MEGATRON_NPU_BACKEND=None, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload, LD_LIBRARY_PATH=None
    )
    assert "libhccl.so" in message
    assert "set_env.sh" in message


def test_the_cpu_backend_can_be_asked_for_beside_such_a_torch_npu():
    source = "from megatron_npu import backends; print(backends.activate('cpu'))"
    assert python(source, TORCH_DEVICE_BACKEND_AUTOLOAD=None).stdout == "cpu\n"


def test_the_backend_cannot_change():
    assert megatron_npu.exec_adaptation(backend=DEVICE) is ADAPTATION
    with pytest.raises(OptionError, match=f"already runs on the {DEVICE} backend"):
        megatron_npu.exec_adaptation(backend="npu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimisation_level": 1}, "Did you mean optimization_level"),
        ({"colour": 1}, "There are: optimization_level"),
        ({"optimization_level": 3}, r"one of \(0, 1, 2\), not 3"),
        ({"optimization_level": True}, "not True"),
        ({"use_fused_swiglu": "no"}, "must be a bool"),
        ({"config": {"optimization_level": 1}}, 'no "patch" object'),
        ({"config": "missing.json"}, "Cannot read the config missing.json"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OptionError, match=message):
        megatron_npu.exec_adaptation(**options)


def test_run_without_a_script():
    result = run(sys.executable, "-m", "megatron_npu.run", "missing.py", check=False)
    assert result.returncode == 1
    assert "there is no script" in result.stderr
