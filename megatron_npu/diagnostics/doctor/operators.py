"""Check each fused operator against its formula, at a size within its kernel's limits."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from megatron_npu.diagnostics.doctor.accuracy import compare, error_of, in_each_dtype
from megatron_npu.diagnostics.doctor.attention import attention_errors, decoding_errors
from megatron_npu.diagnostics.doctor.sparse_attention import sparse_attention_errors
from megatron_npu.ops import main_grad, usage
from megatron_npu.ops.adamw import adamw_
from megatron_npu.ops.gelu import exact_gelu, geglu
from megatron_npu.ops.grouped_matmul import grouped_linear
from megatron_npu.ops.groups import Groups
from megatron_npu.ops.layer_norm import layer_norm
from megatron_npu.ops.linear_cross_entropy import linear_cross_entropy
from megatron_npu.ops.permutation import Permutation
from megatron_npu.ops.rms_norm import rms_norm
from megatron_npu.ops.rotary import rotary
from megatron_npu.ops.softmax import scaled_masked_softmax
from megatron_npu.ops.swiglu import swiglu

LENGTH, BATCH, HEADS, WIDTH, HIDDEN = 128, 2, 4, 128, 512
EPS = 1e-2  # an epsilon large enough to be missed


def _random(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape).to(dtype) for shape in shapes]


def _rms_norm(dtype: torch.dtype) -> Iterator[float]:
    def formula(x: Tensor, weight: Tensor) -> Tensor:
        return weight * x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()

    x, weight, upstream = _random(
        dtype, (LENGTH, BATCH, HIDDEN), (HIDDEN,), (LENGTH, BATCH, HIDDEN)
    )
    yield compare(partial(rms_norm, eps=EPS), formula, x, weight)
    trained = weight.cuda().requires_grad_()
    if trained.device.type == "npu":
        # Under DDP the kernel's gradient of the weight goes straight to `main_grad`.
        total = torch.zeros_like(trained, dtype=torch.float32)
        trained.main_grad = total  # type: ignore[attr-defined]
        setattr(trained, main_grad.MARK, True)
        rms_norm(x.cuda(), trained, EPS).backward(upstream.cuda())
        expected = (formula(x.double(), torch.ones(())) * upstream).sum((0, 1))
        total = total if trained.grad is None else trained.grad  # the PyTorch form's
        yield error_of("the gradient in main_grad", total, expected, dtype)


def _layer_norm(dtype: torch.dtype) -> Iterator[float]:
    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        return (x - mean) / (variance + EPS).sqrt() * weight + bias

    inputs = _random(dtype, (LENGTH, BATCH, HIDDEN), (HIDDEN,), (HIDDEN,))
    yield compare(partial(layer_norm, eps=EPS), formula, *inputs)


def _swiglu(dtype: torch.dtype) -> Iterator[float]:
    def formula(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return gate / (1 + (-gate).exp()) * up

    x, weights = _random(dtype, (LENGTH, BATCH, HIDDEN), (LENGTH, BATCH, 1))
    yield compare(swiglu, formula, x)
    # An expert's rows are weighted, in fp32 under an fp32 router.
    yield compare(lambda x, w: swiglu(x, None, w), lambda x, w: formula(x) * w, x, weights.float())


def _gelu(dtype: torch.dtype) -> Iterator[float]:
    # Below zero the values are small, so that the tanh form would stand out.
    x = torch.linspace(-4, 1, LENGTH * HIDDEN).view(LENGTH, HIDDEN).to(dtype)
    yield compare(exact_gelu, lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2, x)

    def formula(approximate: str, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.gelu(gate, approximate=approximate) * up

    both = torch.cat([x, torch.randn_like(x)], -1)
    for form in ("none", "tanh"):
        yield compare(partial(geglu, tanh=form == "tanh"), partial(formula, form), both)


def _rotary(dtype: torch.dtype) -> Iterator[float]:
    angles = torch.rand(LENGTH, 1, 1, WIDTH // 2) * 6

    def formula(pair_axis: int, x: Tensor) -> Tensor:
        pairs = x.unflatten(-1, (-1, 2) if pair_axis == -1 else (2, -1))
        turned = torch.complex(*pairs.unbind(pair_axis)) * (1j * angles.double()).exp()
        return torch.stack([turned.real, turned.imag], pair_axis).flatten(-2)

    for axis in (-2, -1):
        both = torch.stack([angles, angles], axis).flatten(-2).cuda()
        turn = partial(rotary, angles=both, interleaved=axis == -1)
        yield compare(turn, partial(formula, axis), *_random(dtype, (LENGTH, BATCH, HEADS, WIDTH)))


def _softmax(dtype: torch.dtype) -> Iterator[float]:
    mask = torch.rand(BATCH, 1, LENGTH, LENGTH) < 0.3
    yield compare(
        partial(scaled_masked_softmax, mask=mask.cuda(), scale=0.5),
        lambda x: (x * 0.5).masked_fill(mask, -10000).softmax(-1),
        *_random(dtype, (BATCH, HEADS, LENGTH, LENGTH)),
    )


def _grouped_matmul(dtype: torch.dtype) -> Iterator[float]:
    sizes = [100, 0, 1, 155]

    def formula(x: Tensor, stack: Tensor) -> Tensor:
        return torch.cat([rows @ w.t() for rows, w in zip(x.split(sizes), stack, strict=True)])

    groups = Groups(torch.tensor(sizes).cuda())
    inputs = _random(dtype, (sum(sizes), HIDDEN), (len(sizes), WIDTH, HIDDEN))
    yield compare(lambda x, stack: grouped_linear(x, stack.unbind(), groups), formula, *inputs)
    if dtype != torch.float32:  # the kernel also takes 16-bit weights that lie apart
        yield compare(
            lambda x, s: grouped_linear(x, [w.clone() for w in s], groups), formula, *inputs
        )


def _weight_gradient(dtype: torch.dtype) -> Iterator[float]:
    """Dense and grouped GEMMs add to an fp32 total that 16 bits could not hold."""
    sizes, start = [300, 0, 1, 155], 4097.0
    grad, x = _random(dtype, (sum(sizes), HIDDEN), (sum(sizes), HIDDEN))
    total = torch.full((HIDDEN, HIDDEN), start).cuda()
    main_grad.add_product_(total, grad.cuda().t(), x.cuda())
    yield error_of("the dense gradient", total - start, grad.double().t() @ x.double(), dtype)

    weights = [w.requires_grad_() for w in torch.zeros(len(sizes), HIDDEN, HIDDEN).to(dtype).cuda()]
    totals = torch.full((len(sizes), HIDDEN, HIDDEN), start).cuda()
    for weight, total in zip(weights, totals, strict=True):
        vars(weight).update(main_grad=total, grad_added_to_main_grad=False)
    groups = Groups(torch.tensor(sizes).cuda())
    grouped_linear(x.cuda(), weights, groups, accumulate=True).backward(grad.cuda())
    pairs = zip(grad.double().split(sizes), x.double().split(sizes), strict=True)
    expected = torch.stack([left.t() @ right for left, right in pairs])
    yield error_of("the experts' gradients", totals - start, expected, dtype)


def _permutation(dtype: torch.dtype) -> Iterator[float]:
    keys = torch.rand(LENGTH, 8).topk(2).indices
    # Each sorted row is scaled by its key, as an expert would change it.
    scales = (keys.flatten().sort().values[:, None] + 1).to(dtype)

    def there_and_back(x: Tensor) -> Tensor:
        permutation = Permutation(keys.cuda(), x)
        return permutation.unpermute(permutation.permute(x) * scales.cuda())

    total = (keys + 1).sum(1, keepdim=True)
    yield compare(there_and_back, lambda x: x * total, *_random(dtype, (LENGTH, HIDDEN)))


def _cross_entropy(dtype: torch.dtype) -> Iterator[float]:
    vocabulary = 600
    targets = torch.randint(vocabulary, (LENGTH, BATCH))
    x, weight = _random(dtype, (LENGTH, BATCH, WIDTH), (vocabulary, WIDTH))
    weight *= WIDTH**-0.5  # so that the logits are of the order of 1

    def fused(logits_per_chunk: int | None, x: Tensor, weight: Tensor) -> Tensor:
        losses = linear_cross_entropy(
            x,
            weight,
            targets.cuda(),
            logits_per_chunk=logits_per_chunk,
            use_kernels=dtype.itemsize == 2,
        )
        return losses.to(dtype)

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        logits = x @ weight.t()
        return logits.logsumexp(-1) - logits.gather(-1, targets[..., None]).squeeze(-1)

    yield compare(partial(fused, None), formula, x, weight)
    # A real vocabulary is too large for one chunk. This one then takes three.
    yield compare(partial(fused, LENGTH * BATCH * 256), formula, x, weight)


def _adamw(dtype: torch.dtype) -> Iterator[float]:
    usage.ran("adamw", "_fused_adamw_")
    lr, decay = 0.1, 0.1
    beta1, beta2 = 0.9, 0.95
    start, *grads = (torch.randn(LENGTH, HIDDEN).to(dtype) for _ in range(4))
    param, m, v = (x.cuda().clone() for x in (start, start * 0, start * 0))
    exact, exact_m, exact_v = start.double(), torch.tensor(0.0), torch.tensor(0.0)
    for step, grad in enumerate(grads, 1):
        adamw_(
            [param],
            [grad.cuda()],
            [m],
            [v],
            step=step,
            lr=lr,
            betas=(beta1, beta2),
            eps=EPS,
            weight_decay=decay,
        )
        exact_m = beta1 * exact_m + (1 - beta1) * grad.double()
        exact_v = beta2 * exact_v + (1 - beta2) * grad.double() ** 2
        update = exact_m / (1 - beta1**step) / ((exact_v / (1 - beta2**step)).sqrt() + EPS)
        exact = exact - lr * (update + decay * exact)
        yield error_of(f"step {step}", param.cpu() - start, exact - start, dtype)


# By the operator's name in the registry. Those that need several ranks are in `collectives`.
CHECKS: dict[str, Callable[[], str]] = {
    "attention": partial(in_each_dtype, attention_errors),
    "sparse_attention": partial(in_each_dtype, sparse_attention_errors, [torch.bfloat16]),
    "decoding": partial(in_each_dtype, decoding_errors, [torch.float16, torch.bfloat16]),
    "rms_norm": partial(in_each_dtype, _rms_norm),
    "layer_norm": partial(in_each_dtype, _layer_norm),
    "swiglu": partial(in_each_dtype, _swiglu),
    "gelu": partial(in_each_dtype, _gelu),
    "rotary": partial(in_each_dtype, _rotary),
    "softmax": partial(in_each_dtype, _softmax),
    "grouped_matmul": partial(in_each_dtype, _grouped_matmul),
    "permutation": partial(in_each_dtype, _permutation, [torch.bfloat16]),
    "cross_entropy": partial(in_each_dtype, _cross_entropy),
    "weight_gradient": partial(in_each_dtype, _weight_gradient, [torch.float16, torch.bfloat16]),
    "adamw": partial(in_each_dtype, _adamw, [torch.float32]),  # Megatron steps fp32 copies
}
