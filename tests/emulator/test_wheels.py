"""Every call that we make, held against torch_npu's wheels: their schemas and Meta kernels."""

import os
import re
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_npu.cli.doctor import operators
from tests.support import needs_emulator

pytestmark = [pytest.mark.npu, needs_emulator]
ROOT = Path(__file__).parents[2]
LIBRARY = "torch_npu/lib/libtorch_npu.so"
# The wheel's own derivatives call these, each wheel in its own way.
CALLED_BY_AUTOGRAD = re.compile("npu_(?!swiglu).*_(grad|backward)")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.name().startswith("npu::npu_"):
            self.calls.append(
                (op.name(), *tree_map_only(torch.Tensor, meta, (args, kwargs or {}, result)))
            )
        return result


def meta(tensor):
    return torch.empty_like(tensor, device="meta")


def record_mc2():
    from megatron.core import parallel_state

    from megatron_npu.ops.matmul_collectives import all_gather_matmul, matmul_reduce_scatter
    from tests.harness.workload import model_parallel

    x, weight = (torch.ones(n, 256, device="npu", dtype=torch.bfloat16) for n in (4, 256))
    with model_parallel(tp=2), Recorder() as recorder:
        group = parallel_state.get_tensor_model_parallel_group()
        for keep in (False, True):
            all_gather_matmul(x, weight, group, keep_gathered=keep)
        matmul_reduce_scatter(x, weight, group)
    return recorder.calls


@pytest.fixture(scope="module")
def calls(ranks):
    with Recorder() as recorder:
        for check in operators.CHECKS.values():
            check()
    return recorder.calls + ranks(2).call(record_mc2)


def operator(name):
    return getattr(torch.ops.npu, name.removeprefix("npu::")).default


def test_these_are_all_the_operators_that_our_source_names(calls):
    source = "".join(path.read_text() for path in (ROOT / "megatron_npu/ops").glob("*.py"))
    called = {name.removeprefix("npu::") for name, *_ in calls}
    assert set(re.findall(r"torch\.ops\.npu\.(\w+)", source)) == {
        name for name in called if not CALLED_BY_AUTOGRAD.fullmatch(name)
    }


def test_the_reference_kernels_return_what_the_wheels_meta_kernels_do(calls):
    def described(results):
        tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.numel()]
        return [(tuple(x.shape), x.dtype) for x in tensors]

    has_meta = torch._C._dispatch_has_kernel_for_dispatch_key
    checked = [call for call in calls if has_meta(call[0], "Meta")]
    for name, args, kwargs, results in checked:
        assert described(results) == described(operator(name)(*args, **kwargs)), name
    assert {name for name, *_ in calls} - {name for name, *_ in checked} == set()


def library_of(version):
    if version == "2.13.0":
        import torch_npu

        return (Path(torch_npu.__file__).parents[1] / LIBRARY).read_bytes()
    if "TORCH_NPU_WHEELS" not in os.environ:
        pytest.skip("tox downloads the older wheels")
    (wheel,) = Path(os.environ["TORCH_NPU_WHEELS"]).glob(f"torch_npu-{version}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(LIBRARY)


@pytest.mark.parametrize("version", ["2.7.1", "2.9.0", "2.13.0"])
def test_our_calls_fit_the_schemas_and_derivatives_of_each_wheel(calls, version):
    library = library_of(version)
    texts = re.findall(rb"\0(npu_\w+)(\(Tensor[ -~]*? -> [ -~]+)(?=\0)", library)
    schemas = {name.decode(): f"npu::{(name + rest).decode()}" for name, rest in texts}
    for full_name, args, kwargs, _ in calls:
        name, ours = full_name.removeprefix("npu::"), operator(full_name)._schema
        if CALLED_BY_AUTOGRAD.fullmatch(name):
            forward = name.rpartition("_")[0].title().replace("_", "")
            assert f"{forward}Backward0".encode() in library
            continue
        theirs = torch._C.parse_schema(schemas[name])
        assert list(map(signature, theirs.arguments[: len(args)])) == list(
            map(signature, ours.arguments[: len(args)])
        )
        named = {signature(argument) for argument in ours.arguments if argument.name in kwargs}
        assert named <= set(map(signature, theirs.arguments))
        left_out = {a.name: a.default_value for a in ours.arguments[len(args) :]}
        for argument in theirs.arguments[len(args) :]:
            assert argument.name in kwargs or argument.default_value == left_out[argument.name]
        assert [str(r.type) for r in theirs.returns] == [str(r.type) for r in ours.returns]


def signature(argument):
    return argument.name, str(argument.type)
