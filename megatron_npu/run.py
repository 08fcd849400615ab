"""Run an unedited script on adapted Megatron: `python -m megatron_npu.run SCRIPT [ARGS ...]`."""

import os
import sys
import types
from pathlib import Path
from typing import Any

from megatron_npu import MegatronNpuError, exec_adaptation

_SCRIPT_VARIABLE = "MEGATRON_NPU_RUN_SCRIPT"
_USAGE = "usage: python -m megatron_npu.run SCRIPT [ARGS ...]"


def _execute(script: str, namespace: dict[str, Any]) -> None:
    namespace["__file__"] = script
    exec(compile(Path(script).read_bytes(), script, "exec"), namespace)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
        print(f"{_USAGE}\n\nAdapt Megatron, and then run SCRIPT with ARGS as `python` would.")
        sys.exit(0 if sys.argv[1:] else 2)
    script = os.path.abspath(sys.argv[1])
    if not os.path.isfile(script):
        sys.exit(f"megatron_npu: there is no script {script}\n{_USAGE}")

    # As `python SCRIPT` does, and before adapting: the script's folder may hold Megatron.
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    del sys.argv[0]
    try:
        exec_adaptation()
    except MegatronNpuError as error:
        sys.exit(f"megatron_npu: {error}")

    # multiprocessing rebuilds __main__ from its spec. With ours, a spawned child adapts first.
    module = types.ModuleType("__main__")
    module.__spec__ = __spec__
    os.environ[_SCRIPT_VARIABLE] = script
    sys.modules["__main__"] = module
    _execute(script, vars(module))


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    exec_adaptation()
    _execute(os.environ[_SCRIPT_VARIABLE], globals())
