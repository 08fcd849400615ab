"""Every call that we make, held against torch_npu's wheels: their schemas and Meta kernels."""

import os
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_npu.diagnostics.doctor import operators
from tests.skips import needs_emulator, needs_older_wheels
from tests.support import fresh_trials

pytestmark = [pytest.mark.npu, needs_emulator]
ROOT = Path(__file__).parents[2]
# The shapes of their results are those that op-plugin's C++ gives them.
WITHOUT_A_META_KERNEL = {
    "npu_fused_linear_online_max_sum",
    "npu_fused_cross_entropy_loss_with_max_sum",
    "npu_fused_linear_cross_entropy_loss_with_max_sum_backward",
}
LIBRARY = "torch_npu/lib/libtorch_npu.so"
# The wheel's own derivatives call these, each wheel in its own way.
DERIVATIVE = re.compile("npu_.*_(grad|backward)")


class _Spy:
    def __init__(self, namespace, calls):
        self._namespace, self._calls = namespace, calls

    def __getattr__(self, name):
        def call(*args, **kwargs):
            self._calls.append((name, len(args), set(kwargs)))
            return packet(*args, **kwargs)

        packet = getattr(self._namespace, name)
        caller = sys._getframe().f_back  # None in autograd's threads
        is_ours = caller and caller.f_globals["__name__"].startswith("megatron_npu.ops.")
        return call if is_ours else packet


class Recorder(TorchDispatchMode):
    """`ours` are the calls as our source spells them, and `run` those that reach a kernel."""

    def __init__(self):
        super().__init__()
        self.ours, self.run, self._namespace = [], [], torch.ops.npu

    def __enter__(self):
        torch.ops.npu = _Spy(self._namespace, self.ours)
        return super().__enter__()

    def __exit__(self, *exception):
        torch.ops.npu = self._namespace
        return super().__exit__(*exception)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if re.match("npu::_?npu_", op.name()):
            described = tree_map_only(torch.Tensor, meta, (args, kwargs or {}, result))
            self.run.append((op.name().removeprefix("npu::"), *described))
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
    return recorder.ours, recorder.run


@pytest.fixture(scope="module")
def recorded(ranks):
    """`needed` are our calls where every newer kernel has failed its trial."""
    with Recorder() as recorder:
        for check in operators.CHECKS.values():
            check()
    with fresh_trials(may_pass=False), Recorder() as older:
        for check in operators.CHECKS.values():
            check()
    ours, run = ranks(2).call(record_mc2)
    needed = older.ours + ours
    return SimpleNamespace(
        ours=recorder.ours + needed, run=recorder.run + older.run + run, needed=needed
    )


def operator(name):
    return getattr(torch.ops.npu, name).default


def test_these_are_all_the_operators_that_our_source_names(recorded):
    source = "".join(path.read_text() for path in (ROOT / "megatron_npu/ops").rglob("*.py"))
    assert set(re.findall(r"torch\.ops\.npu\.(\w+)", source)) == {
        name for name, *_ in recorded.ours
    }


def test_the_reference_kernels_return_what_the_wheels_meta_kernels_do(recorded):
    def described(results):
        tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.numel()]
        return [(tuple(x.shape), x.dtype) for x in tensors]

    without = set()
    for name, args, kwargs, results in recorded.run:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"npu::{name}", "Meta"):
            without.add(name)
            continue
        if name == "npu_fusion_attention_grad_v2":  # whose Meta kernel always raises
            results, expected = results[:3], args[:3]
        elif name == "npu_geglu_grad":  # whose Meta kernel returns more than its schema has
            expected = args[1]
        else:
            expected = operator(name)(*args, **kwargs)
        if name == "npu_fusion_attention_v2" and "TND" in args:  # which only its C++ knows of
            statistic = torch.empty(*args[0].shape[:2], 8)
            expected = expected[0], statistic, statistic
        assert described(results) == described(expected), name
    assert without == WITHOUT_A_META_KERNEL


def library_of(version):
    if version == "2.13.0":
        import torch_npu

        return (Path(torch_npu.__file__).parents[1] / LIBRARY).read_bytes()
    (wheel,) = Path(os.environ["TORCH_NPU_WHEELS"]).glob(f"torch_npu-{version}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(LIBRARY)


@pytest.mark.parametrize(
    "version", [*(pytest.param(v, marks=needs_older_wheels) for v in ("2.7.1", "2.9.0")), "2.13.0"]
)
def test_our_calls_fit_the_schemas_and_derivatives_of_each_wheel(recorded, version):
    library = library_of(version)
    texts = re.findall(rb"\0(npu_\w+)(\(Tensor[ -~]*? -> [ -~]+)(?=\0)", library)
    schemas = {name.decode(): f"npu::{(name + rest).decode()}" for name, rest in texts}
    for name, positional, keywords in recorded.ours:
        is_lacking = name not in schemas or any(
            f" {word}=" not in schemas[name] for word in keywords
        )
        if is_lacking and (name, positional, keywords) not in recorded.needed:
            continue  # its trial fails on this wheel
        # The emulator has run the call under the newest schema.
        newest, theirs = operator(name)._schema, torch._C.parse_schema(schemas[name])
        assert given(theirs, positional, keywords) == given(newest, positional, keywords)
        defaults = {argument.name: argument.default_value for argument in newest.arguments}
        for argument in theirs.arguments[positional:]:
            assert argument.name in keywords or argument.default_value == defaults[argument.name]
        used = 3 if name.startswith("npu_fusion_attention_grad") else None  # it has gained results
        results = ([str(r.type) for r in schema.returns[:used]] for schema in (theirs, newest))
        assert next(results) == next(results)
    called_by_autograd = {name for name, *_ in recorded.run} - {name for name, *_ in recorded.ours}
    for name in filter(DERIVATIVE.fullmatch, called_by_autograd):
        forward = name.rpartition("_")[0]
        if forward in schemas or any(forward == needed for needed, *_ in recorded.needed):
            assert f"{forward.title().replace('_', '')}Backward0".encode() in library


def given(schema, positional, keywords):
    named = [argument for argument in schema.arguments if argument.name in keywords]
    arguments = (*schema.arguments[:positional], *named)
    # Sparse attention's value, which we always pass, has become optional.
    excused = "value" if "npu_sparse_flash_attention" in schema.name else None
    return [(a.name, "Tensor" if a.name == excused else str(a.type)) for a in arguments]
