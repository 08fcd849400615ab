"""`megatron-npu host`, with small packages in the place of the hosts and their bridges."""

import importlib.util
import sys

import pytest

from megatron_npu.errors import SetupError
from megatron_npu.hosts import versions
from tests.support import before_python_path, command_line, write_files

pytestmark = pytest.mark.host

FILES = {
    "mindspeed/__init__.py": "raise ImportError('the installed MindSpeed')",
    "mcore_bridge/__init__.py": """
        import transformer_engine.pytorch as te
        import triton
        from modelopt.torch.quantization.utils import is_quantized

        try:
            import transformer_engine_torch
        except ImportError:
            transformer_engine_torch = None

        class Adapter(te.Linear): ...

        @triton.jit
        def kernel(): ...
    """,
    "other.py": "import transformer_engine",
    "worker.py": """
        import importlib.util, sys
        import pytest
        from mindspeed.megatron_adaptor import repatch
        import mcore_bridge
        from megatron.core.extensions.transformer_engine import TELinear
        from megatron_npu.errors import UnsupportedError

        repatch({"context_parallel_size": 2})
        assert TELinear.__module__.startswith("megatron_npu.")
        assert mcore_bridge.transformer_engine_torch is None
        assert mcore_bridge.is_quantized(None) is False
        for call in (mcore_bridge.te.Linear, mcore_bridge.Adapter, mcore_bridge.te.fp8_autocast):
            with pytest.raises(UnsupportedError):
                call()
        for package in ("transformer_engine", "triton", "modelopt"):
            assert package not in sys.modules and importlib.util.find_spec(package) is None
        with pytest.raises(ImportError):
            import other
        print("adapted")
    """,
}


def test_a_commands_subprocess_is_adapted_and_only_its_bridge_gets_stand_ins(tmp_path):
    write_files(tmp_path, FILES)
    child = (
        "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', 'import worker']))"
    )
    path = before_python_path(tmp_path)
    done = command_line("host", "--", sys.executable, "-c", child, PYTHONPATH=path)
    assert done.stdout.splitlines()[-1] == "adapted"
    assert importlib.util.find_spec("mindspeed") is None


def test_the_launcher_asks_for_a_command():
    assert "Name a command" in command_line("host", check=False).stderr


def installed(monkeypatch, **found):
    monkeypatch.setattr(versions, "_version_of", lambda name: found.get(name.replace("-", "_")))


@pytest.mark.parametrize(
    ("bridge", "megatron", "cause"),
    [("1.8.0", "0.18.2", "mcore-bridge>=1.5,<1.8"), ("1.6.5", "0.21.0", "megatron-core<0.20")],
)
def test_versions_that_cannot_work_are_told_which_do(monkeypatch, bridge, megatron, cause):
    installed(monkeypatch, ms_swift="4.6.0", mcore_bridge=bridge, megatron_core=megatron)
    with pytest.raises(SetupError, match=f"needs {cause}.*mcore-bridge==1.6.5"):
        versions.check("swift")


def test_an_untested_version_gets_a_notice_and_the_tested_one_none(monkeypatch, notices):
    installed(monkeypatch, verl="0.9.1", transformers="5.10.4")
    versions.check("verl")
    assert not notices()
    installed(monkeypatch, verl="1.2.0")
    versions.check("verl")
    assert "verl 1.2.0 is untested" in notices()[0]
