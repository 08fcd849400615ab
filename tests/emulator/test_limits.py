"""The emulator refuses what Ascend rules out, naming the operator, the argument and the limit."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import distributed_c10d as c10d  # past our redirect

from tests.skips import needs_emulator
from tests.support import check_against_fp64, python

pytestmark = [pytest.mark.npu, needs_emulator]
npu = torch.ops.npu


def x(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def mask(*shape):
    return torch.zeros(shape, dtype=torch.bool, device="npu")


def attend(q=(4, 1, 16), k=(4, 1, 16), v=None, heads=2, layout="SBH", **keywords):
    q, k, v = (t if isinstance(t, torch.Tensor) else x(*t) for t in (q, k, k if v is None else v))
    return npu.npu_fusion_attention(q, k, v, heads, layout, **keywords)


def packed(ends=(1, 4), key_ends=None, **keywords):
    lengths = {"actual_seq_qlen": list(ends), "actual_seq_kvlen": list(key_ends or ends)}
    return attend((4, 2, 8), (4, 2, 8), layout="TND", **lengths, **keywords)


def decode(width=16, dtype=torch.half, layout="BSND", **keywords):
    q, k = x(1, 1, 2, width, dtype=dtype), x(1, 4, 2, width, dtype=dtype)
    return npu.npu_fused_infer_attention_score(
        q, k, k, num_heads=2, input_layout=layout, **keywords
    )


def rotate(shape, table, *mode):
    return npu.npu_rotary_mul(x(*shape), x(*table), x(*table), *mode)


def adamw(grad=None, step=None, lr=0.1):
    state = [x(2)], [x(2) if grad is None else grad], [x(2)], [x(2)], []
    flags = {"weight_decay": 0.0, "eps": 1e-8, "amsgrad": False, "maximize": False}
    torch._fused_adamw_(
        *state, [x(1) if step is None else step], lr=lr, beta1=0.9, beta2=0.9, **flags
    )


def mc2(a=None, hcom="", **keywords):
    a = x(2, 256, dtype=torch.half) if a is None else a
    return npu.npu_all_gather_base_mm(a, x(a.shape[1], 4, dtype=a.dtype), hcom, 2, **keywords)


def grouped(a=None, w=None, ends=(1, 4), group_type=0, **keywords):
    a, ends = x(4, 4) if a is None else a, torch.tensor(ends, device="npu")
    how = {"group_list": ends, "split_item": 3, "group_type": group_type}
    return npu.npu_grouped_matmul([a], w or [x(2, 4, 3)], **how, **keywords)[0]


HALF, DOUBLE = torch.float16, torch.float64
REFUSALS = {
    "npu_rms_norm: 'input' must have 2 to 8": lambda: npu.npu_rms_norm(x(4), x(4)),
    "npu_rms_norm: 'input' must be fp16, bf16 or fp32": lambda: npu.npu_rms_norm(
        x(2, 4, dtype=DOUBLE), x(4)
    ),
    "npu_rms_norm: 'gamma' must be fp32 or": lambda: npu.npu_rms_norm(x(2, 4), x(4, dtype=HALF)),
    "npu_rms_norm: 'gamma' must be on npu:0": lambda: npu.npu_rms_norm(x(2, 4), torch.ones(4)),
    "npu_swiglu: 'input' must be contiguous": lambda: npu.npu_swiglu(x(4, 4).t()),
    "npu_swiglu: 'input' must not be empty": lambda: npu.npu_swiglu(x(0, 4)),
    "npu_swiglu: 'input' must have an even": lambda: npu.npu_swiglu(x(2, 3)),
    "npu_gelu: 'input' must have at most 8": lambda: npu.npu_gelu(x(*[1] * 9)),
    "npu_gelu: 'approximate' must be": lambda: npu.npu_gelu(x(2), approximate="erf"),
    "npu_rotary_mul: 'input' must have an even head size below 896": lambda: rotate(
        (1, 1, 1, 896), (1, 1, 1, 896)
    ),
    "npu_rotary_mul: 'r1' must have the input's rank and width": lambda: rotate(
        (2, 1, 1, 8), (2, 1, 1, 4)
    ),
    "npu_rotary_mul: 'r1' must broadcast as mode 'interleave'": lambda: rotate(
        (3, 2, 2, 4), (3, 2, 1, 4), "interleave"
    ),
    "npu_rotary_mul: 'r1' .* B and N below 1000": lambda: rotate((2, 1000, 1, 2), (2, 1, 1, 2)),
    "npu_rotary_mul: 'r1' .* up to 1024 if r1 or r2 needs a gradient": lambda: npu.npu_rotary_mul(
        x(2, 40, 40, 2), x(2, 1, 1, 2).requires_grad_(), x(2, 1, 1, 2)
    ),
    "npu_rotary_mul: 'rotary_mode' must be": lambda: rotate(
        (2, 1, 1, 4), (2, 1, 1, 4), "interleaved"
    ),
    "npu_rotary_mul: 'rotate' must be None": lambda: rotate(
        (2, 1, 1, 4), (2, 1, 1, 4), "half", x(4, 4)
    ),
    "npu_rotary_mul: 'r1' must have the input's dtype": lambda: npu.npu_rotary_mul(
        x(2, 1, 1, 4, dtype=HALF), x(2, 1, 1, 4), x(2, 1, 1, 4)
    ),
    "softmax: 'x' must end in two multiples of 32": lambda: npu.npu_scaled_masked_softmax(
        x(1, 1, 48, 48), mask(1, 1, 48, 48)
    ),
    "softmax: 'fixed_triu_mask' must be False": lambda: npu.npu_scaled_masked_softmax(
        x(1, 1, 32, 32), mask(1, 1, 32, 32), 1.0, True
    ),
    "attention: 'key' must have the query's dtype": lambda: attend(k=x(4, 1, 16, dtype=HALF)),
    "attention: 'value' must have the key's dtype and shape": lambda: attend(v=(4, 1, 32)),
    "attention: 'query' must have a head size up to 768": lambda: attend(
        *[(1, 1, 769)] * 2, heads=1
    ),
    "attention: 'head_num' must be from 1 to 256": lambda: attend(*[(1, 1, 257)] * 2, heads=257),
    "attention: 'key' must have a number of heads that divides": lambda: attend(
        (4, 1, 24), heads=3
    ),
    "attention: 'key' must have at most 1000000": lambda: attend(
        (1, 1, 1), (10**6 + 1, 1, 1), heads=1
    ),
    "attention: 'query' must not be empty": lambda: attend((0, 1, 16)),
    "attention: 'input_layout' must be one of": lambda: attend(layout="SBND"),
    "attention: 'padding_mask' must be left out": lambda: attend(padding_mask=mask(1, 4)),
    "attention: 'atten_mask' must be bool or uint8": lambda: attend(atten_mask=x(4, 4)),
    r"attention: 'atten_mask' must be \[Sq,Skv\]": lambda: attend(atten_mask=mask(1, 1, 1, 4)),
    "attention: 'atten_mask' must be on npu:0": lambda: attend(atten_mask=mask(4, 4).cpu()),
    "attention: 'atten_mask' must be the 2048 by 2048": lambda: attend(
        atten_mask=(~mask(2048, 2048)).tril(), sparse_mode=2
    ),
    "attention: 'atten_mask' must hide all that": lambda: attend(
        atten_mask=mask(4, 4), next_tockens=0
    ),
    "attention: 'inner_precise' must be 2": lambda: attend(atten_mask=~mask(4, 4)),
    "attention: 'keep_prob' must be in": lambda: attend(keep_prob=0.0),
    "attention: 'actual_seq_qlen' must rise to 4": lambda: packed((1, 3)),
    "attention: 'actual_seq_qlen' must have 1 to 2048": lambda: packed([4] * 2049),
    "attention: 'actual_seq_qlen' must be left out unless": lambda: attend(actual_seq_qlen=[4]),
    "attention: 'actual_seq_kvlen' must be as long as": lambda: packed(key_ends=[4]),
    "attention: 'actual_seq_kvlen' must give every query": lambda: packed(key_ends=[0, 4]),
    "attention: 'pse' must have the query's dtype": lambda: attend(pse=x(1, 2, 4, 4, dtype=HALF)),
    r"attention: 'pse' must be \[B,N,Sq,Skv\]": lambda: attend(pse=x(1, 1, 4, 4)),
    "attention_score: 'query' must be fp16 or bf16": lambda: decode(dtype=torch.float32),
    "attention_score: 'query' must have a head size of 16": lambda: decode(8),
    "attention_score: 'input_layout' must be BSH": lambda: decode(layout="SBH"),
    "attention_score: 'inner_precise' must be 0 or 1": lambda: decode(inner_precise=2),
    "attention_score: 'atten_mask' must be shared": lambda: decode(atten_mask=mask(1, 2, 1, 4)),
    "base_mm: 'input' must be fp16 or bf16": lambda: mc2(x(2, 256)),
    "base_mm: 'input' must have k from 256": lambda: mc2(x(2, 128, dtype=HALF)),
    "base_mm: 'input' must be a contiguous": lambda: mc2(x(256, 2, dtype=HALF).t()),
    "base_mm: 'bias' must be zero": lambda: mc2(bias=x(4, dtype=HALF)),
    "base_mm: 'gather_index' must be 0": lambda: mc2(gather_index=1),
    "base_mm: 'hcom' must come from": mc2,
    "grouped_matmul: 'group_type' must be 0 or 2": lambda: grouped(group_type=None),
    "grouped_matmul: 'group_list' must rise to 4": lambda: grouped(ends=(2, 2)),
    "grouped_matmul: 'x' must not be empty": lambda: grouped(x(0, 4), ends=(0, 0)),
    "grouped_matmul: 'x' must be contiguous, and not transposed": lambda: grouped(x(4, 4).t()),
    "grouped_matmul: 'x' must be a transposed view": lambda: grouped(w=[x(4, 3)], group_type=2),
    "grouped_matmul: 'weight' must be a list of at most 128": lambda: grouped(w=[x(4, 3)] * 129),
    "grouped_matmul: 'weight' must be one tensor in fp32": lambda: grouped(w=[x(4, 3)] * 2),
    "grouped_matmul: 'weight' must have x's dtype": lambda: grouped(x(4, 4, dtype=HALF)),
    "grouped_matmul: 'group_list' must have more than one count": lambda: grouped(
        w=[x(1, 4, 3)], ends=(4,), group_list_type=1
    ),
    "token_permute: 'tokens' must be fp16, bf16 or fp32": lambda: npu.npu_moe_token_permute(
        x(2, 4, dtype=torch.int32), x(2, dtype=torch.int32)
    ),
    "token_permute: 'padded_mode' must be False": lambda: npu.npu_moe_token_permute(
        x(2, 4, dtype=torch.bfloat16), x(2, dtype=torch.int32), None, True
    ),
    "derivative for npu::npu_grouped_matmul is not": lambda: (
        grouped(x(4, 4).requires_grad_()).sum().backward()
    ),
    "_fused_adamw_: 'state_steps' must be .* on the device": lambda: adamw(step=torch.ones(1)),
    "_fused_adamw_: 'grads' must have the parameters'": lambda: adamw(x(2, dtype=HALF)),
    "_fused_adamw_: 'lr' must be a number": lambda: adamw(lr=x()),
    "aten::add: 'self' must not be float64": lambda: x(2, dtype=DOUBLE) + 1,
    "aten::cumsum: 'dtype' must not be float64": lambda: x(2).cumsum(0, dtype=DOUBLE),
    "aten::add: 'other' is on cpu": lambda: x(2) + torch.ones(2),
    "aten::add: 'other' is on npu:1": lambda: x(2) + torch.ones(2, device="npu:1"),
    "aten::topk: 'sorted' must be True": lambda: x(4).topk(2, sorted=False),
    "aten::sort: 'self' must not be bool": lambda: mask(4).argsort(),
    "aten::histc: 'self' must be fp16 or fp32": lambda: x(4, dtype=torch.bfloat16).histc(2, 0, 2),
    "aten::repeat_interleave: 'repeats' must give fewer": lambda: x(1).repeat_interleave(
        torch.tensor([2**22], device="npu")
    ),
    "Only contiguous_format or preserve_format": lambda: x(1, 2, 2, 2).to(
        memory_format=torch.channels_last
    ),
    "no reference kernel for npu::npu_mish": lambda: npu.npu_mish(x(4)),
    "HCCL allreduce: Unsupported data type": lambda: c10d.all_reduce(x(1, dtype=DOUBLE)),
    "Tensors must be contiguous": lambda: c10d.all_reduce(x(2, 3).t()),
    "Cannot use ReduceOp.BOR with HCCL": lambda: c10d.all_reduce(
        x(1, dtype=torch.int32), dist.ReduceOp.BOR
    ),
    "HCCL _reduce_scatter_base: Unsupported data type": lambda: c10d.reduce_scatter_tensor(
        x(1, dtype=torch.uint8), x(1, dtype=torch.uint8)
    ),
    "HCCL all_gather: .* must not be torch.float64": lambda: dist.all_gather(
        [x(1, dtype=DOUBLE)], x(1, dtype=DOUBLE)
    ),
    "Scalar tensors .* are not supported in alltoall": lambda: dist.all_to_all_single(x(), x()),
    "ProcessGroupHCCL does not support recv": lambda: dist.recv(x(1)),
    "No backend type associated with device type cpu": lambda: c10d.all_reduce(torch.ones(2)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_it_refuses(message):
    with pytest.raises(RuntimeError, match=message):
        REFUSALS[message]()


def test_the_same_calls_pass_within_the_limits():
    assert attend(atten_mask=mask(4, 4))[0].eq(1).all()
    assert packed()[0].eq(1).all() and decode()[0].eq(1).all()
    assert rotate((2, 40, 40, 2), (2, 1, 1, 2)).sum() == 2 * 40 * 40 * 2
    assert x(2, dtype=DOUBLE).sum().item() == 2
    assert (x(2) * torch.tensor(3.0)).tolist() == [3, 3]


@pytest.mark.parametrize("layout", ["SBH", "BNSD"])
def test_values_may_be_narrower_than_keys(layout):
    shapes = [(2, 4, 5, 12), (2, 2, 5, 12), (2, 2, 5, 8)]

    def kernel(*operands):
        if layout == "SBH":
            operands = [operand.permute(2, 0, 1, 3).flatten(2) for operand in operands]
        out = npu.npu_fusion_attention(*operands, 4, layout, scale=12**-0.5)[0]
        return out.unflatten(2, (4, 8)).permute(1, 2, 0, 3) if layout == "SBH" else out

    formula = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    kernels = ["npu_fusion_attention", "npu_fusion_attention_grad"]
    check_against_fp64(kernel, formula, *map(torch.randn, shapes), kernels=kernels)


def test_it_takes_what_canns_source_takes():
    assert packed([*[0] * 2046, 1, 4])[0].eq(1).all()
    weights = torch.arange(24.0, device="npu").view(2, 4, 3)
    by_counts = grouped(w=[weights], ends=(1, 3), group_list_type=1)
    assert by_counts.tolist() == [[18, 22, 26], *[[66, 70, 74]] * 3]
    empty, full = grouped(x(4, 4).t(), [x(4, 3)], ends=(0, 4), group_type=2)
    assert empty.eq(0).all() and full.eq(4).all()
    for dtype in (HALF, torch.float32):
        tokens, experts = torch.tensor([[1], [2]], dtype=dtype).npu(), torch.tensor([1, 0]).npu()
        assert npu.npu_moe_token_permute(tokens, experts)[0].tolist() == [[2], [1]]
    a, b = x(1, 257, dtype=torch.bfloat16), x(257, 1, dtype=torch.bfloat16)
    assert x(1, 1).addmm_(a, b).item() == 258  # in bf16, 257 would round to 256


def use_mc2_carelessly():
    def name(group):
        return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())

    from megatron.core import parallel_state

    from tests.harness.workload import model_parallel

    with model_parallel(tp=2):
        a = x(2, 256, dtype=HALF).requires_grad_()
        product, _ = mc2(a, name(parallel_state.get_tensor_model_parallel_group()))
        with pytest.raises(RuntimeError, match="derivative for npu::npu_all_gather_base_mm is not"):
            product.sum().backward()
        with pytest.raises(RuntimeError, match="'hcom' must be the same in all"):
            mc2(a, name(dist.group.WORLD))
    return product.shape


def test_mc2_has_no_derivative_and_takes_one_communicator(ranks):
    assert ranks(2).call(use_mc2_carelessly) == (4, 4)


@pytest.mark.newest
def test_an_operator_that_npus_lack_runs_on_the_cpu_only_where_that_is_allowed():
    source = "import torch; torch.linalg.eigh(torch.eye(2, device='npu'))"
    result = python(source, check=False, TORCH_NPU_FALLBACK_CPU_DISABLE=1)
    assert (result.returncode, "_linalg_eigh" in result.stderr) == (1, True)
