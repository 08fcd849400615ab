"""Build a folder that torch_npu takes for an installation of CANN."""

import re
from pathlib import Path

from megatron_npu.emulator.toolchain import SOURCES, run_tool

_OTHER_LIBRARIES = (
    "hccl",
    "hcomm",
    "opapi",
    "acl_op_compiler",
    "acl_tdt_channel",
    "ge_runner",
    "graph",
    "msprofiler",
    "ascend_hal",
)
# torch_npu looks these up as it runs, so they are not in its symbol table.
_LOOKED_UP = (
    "aclSetCompileopt",
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyStreamForce",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetOpWaitTimeout",
    "aclrtSetStreamFailureMode",
    "aclrtSetSysParamOpt",
    # With these the Ascend profiler runs, and records the host's side only.
    "aclprofCreateConfig",
    "aclprofDestroyConfig",
    "aclprofFinalize",
    "aclprofInit",
    "aclprofSetConfig",
    "aclprofStart",
    "aclprofStop",
    "aclprofWarmup",
)
# An operator that reaches CANN has computed nothing, and must not report success.
_FAILING = ("aclopCompileAndExecute", "aclopCompileAndExecuteV2", "aclopExecuteV2")
_INTERNAL_ERROR = 500000
_STUB = "__attribute__((weak)) long %s() { return %d; }\n"


def build_cann(home: Path, torch_npu: Path) -> None:
    """Compile CANN's libraries into `home`: our runtime, and a stub for every other symbol."""
    for folder in ("lib64", "opp", "runtime", "compiler"):
        (home / folder).mkdir(parents=True)
    stubs = "".join(
        _STUB % (name, _INTERNAL_ERROR if name in _FAILING else 0)
        for name in sorted({*_imported_symbols(torch_npu), *_LOOKED_UP})
    )
    libraries = home / "lib64"
    _link(libraries, "ascendcl", *sorted(SOURCES.glob("acl_*.c")), source=stubs)
    for name in _OTHER_LIBRARIES:  # empty, and they find every symbol in the first
        _link(libraries, name, "-Wl,--no-as-needed", f"-L{libraries}", "-lascendcl", source="")


def _imported_symbols(torch_npu: Path) -> list[str]:
    binaries = [*torch_npu.glob("_C*.so"), *torch_npu.glob("lib/*.so")]
    listing = run_tool("NM", "--dynamic", "--undefined-only", *binaries)
    return re.findall(r" U ((?:acl|rt[A-Z]|Msprof)\w+)", listing)


def _link(folder: Path, name: str, *inputs: object, source: str) -> None:
    library = f"lib{name}.so"
    flags = ("-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", folder / library)
    run_tool("CC", *flags, *inputs, "-xc", "-", stdin=source)
