"""Legacy layers against Transformers and against formulas."""

import math

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.checkpoints.formats.torch_dist import Reader
from tests.checkpoints import families
from tests.legacy.support import load_core_weights, megatron_with, write
from tests.skips import needs_legacy
from tests.support import ON_NPU, Calls, assert_close, check_against_fp64

pytestmark = needs_legacy
ROTARY = (
    "--ffn-hidden-size 96 --group-query-attention --num-query-groups 2 --normalization RMSNorm "
    "--norm-epsilon 0.03 --position-embedding-type rope --rotary-base 300 --disable-bias-linear"
)
UNTIED = "--untie-embeddings-and-output-weights"
FAMILIES = {
    "llama": f"{ROTARY} {UNTIED} --swiglu --add-qkv-bias --add-dense-bias --rotary-base 9000 "
    "--use-rope-scaling --rope-scaling-factor 4",
    "qwen2": f"{ROTARY} --swiglu --add-qkv-bias",
    "gemma": f"{ROTARY} --kv-channels 32 --geglu --gelu-tanh "
    "--add-rmsnorm-offset --input-embeds-norm",
    "mixtral": f"{ROTARY} {UNTIED} --swiglu --num-experts 4 --moe-train-capacity-factor 4 "
    "--sliding-window 6 --use-flash-attn",
    "bloom": "--hidden-size 96 --num-attention-heads 6 --norm-epsilon 0.03 --embed-layernorm "
    "--position-embedding-type alibi --square-alibi-mask --fill-neg-inf",
    "gpt2": "--ffn-hidden-size 96 --norm-epsilon 0.03 --max-position-embeddings 128",
}
SIZE = f"--vocab-size {families.VOCABULARY}"
POSITIONS = torch.arange(24).repeat(2, 1)


def logits_of(model, length=24):
    tokens, positions = families.TOKENS[:, :length].cuda(), POSITIONS[:, :length].cuda()
    return model(tokens, positions, None)[..., : families.VOCABULARY]


def saved(model, folder):
    from megatron.training import get_args

    state = {"model": model.state_dict_for_save_checkpoint(), "args": get_args()}
    return write(folder, {"mp_rank_00": state})


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *FAMILIES.items(),
        ("llama", f"{FAMILIES['llama']} --skip-bias-add"),
        ("bloom", f"{FAMILIES['bloom']} --apply-query-key-layer-scaling"),
    ],
    ids=[*FAMILIES, "skip-bias-add", "layer-scaling"],
)
def test_logits_and_gradients_equal_transformers_before_and_after_conversion(
    tmp_path, family, flags
):
    reference = families.reference(families.published(family)).requires_grad_()
    expected = reference(families.TOKENS).logits
    expected.square().mean().backward()
    with megatron_with(f"{SIZE} {flags} --no-gradient-accumulation-fusion") as provider:
        load_core_weights(model := provider().cuda(), families.converted(family))
        (logits := logits_of(model)).square().mean().backward()
        torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=0)
        # RoPE follows the length.
        torch.testing.assert_close(logits_of(model, 9).cpu(), expected[:, :9], atol=1e-4, rtol=0)
        grad = model.language_model.embedding.word_embeddings.weight.grad[: families.VOCABULARY]
        assert_close(grad, reference.get_input_embeddings().weight.grad)
        saved(model, tmp_path / "legacy")
    core = families.convert(tmp_path / "legacy", tmp_path / "core")
    assert not Reader(core).args["use_legacy_models"]
    families.assert_logits(families.our_logits(core), reference)


@pytest.mark.parametrize(
    ("flags", "kernels"),
    [
        (
            FAMILIES["qwen2"],
            {"npu_rms_norm", "npu_swiglu", "npu_rotary_mul", "npu_fusion_attention"},
        ),
        (f"{FAMILIES['qwen2']} --optimization-level 0", set()),
        (f"{FAMILIES['bloom']} --no-bias-gelu-fusion", {"npu_gelu", "npu_fusion_attention_v2"}),
    ],
)
def test_the_fused_kernels_run(flags, kernels):
    with megatron_with(f"{SIZE} {flags} --bf16") as provider, Calls() as calls:
        logits_of(provider().bfloat16().cuda())
    assert calls.npu == (kernels if ON_NPU else set())


def test_partial_rope_turns_pairs_in_the_first_half_of_each_head():
    with megatron_with(f"{SIZE} {ROTARY} --use-partial-rope") as provider:
        language_model, seen = provider().cuda().language_model, []
        layer = language_model.encoder.layers[0].self_attention
        layer.query_key_value.register_forward_hook(lambda m, x, y: seen.append(y[0]))
        layer.core_attention.register_forward_pre_hook(lambda m, x: seen.append(x[1]))
        language_model(families.TOKENS.cuda(), POSITIONS.cuda(), None)
    keys = seen[0].cpu().view(24, 2, 2, 4, 16)[..., 2, :]
    angles = torch.arange(24.0)[:, None, None, None] * 300 ** (-torch.arange(4) / 4)
    pairs = torch.view_as_complex(keys[..., :8].unflatten(-1, (4, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.polar(torch.ones(()), angles)).flatten(-2)
    assert_close(seen[1], torch.cat([turned, keys[..., 8:]], -1))


def test_the_classes_that_scripts_build_themselves():
    with megatron_with("--sliding-window 3 --add-rmsnorm-offset --normalization RMSNorm"):
        from megatron.legacy import model
        from megatron.legacy.model import enums, fused_softmax, transformer

        x, scores = torch.randn(32, 2, 1024), torch.randn(2, 2, 32, 32).bfloat16()
        for persist in (False, True):
            norm = model.LayerNorm(1024, no_persist_layer_norm=persist).cuda()
            check_against_fp64(norm, lambda x: F.layer_norm(x, (1024,)), x)
        kernels = ("npu_rms_norm", "npu_rms_norm_backward")
        norm = model.RMSNorm(1024).cuda()
        check_against_fp64(norm, lambda x: 2 * F.rms_norm(x, (1024,), eps=1e-6), x, kernels=kernels)

        causal, later = enums.AttnMaskType.causal, torch.ones(32, 32).triu(1).bool()
        softmax = fused_softmax.FusedScaleMaskSoftmax(False, True, causal, True, None, True, 2.0)
        check_against_fp64(
            lambda x: softmax(x, None),
            lambda x: (2 * x).masked_fill(later, -math.inf).softmax(-1),
            scores,
            kernels=("npu_scaled_masked_softmax", "npu_scaled_masked_softmax_backward"),
        )

        q, k, v = torch.randn(3, 2, 32, 4, 16)
        shown = torch.ones(32, 32).tril().triu(-3).bool()
        expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), shown)
        actual = transformer.FlashSelfAttention(causal=True)(q.cuda(), k.cuda(), v.cuda())
        assert_close(actual, expected.transpose(1, 2))


def one_token_at_a_time(layer, x, k, capacity):
    """The output, and the balancing loss."""
    gates, experts = F.linear(x, layer.router.weight).softmax(-1), layer.experts.local_experts
    ranked, load, kept = gates.topk(k).indices.tolist(), [0] * len(experts), [[] for _ in x]
    for choice in range(k):
        for token, choices in enumerate(ranked):
            load[choices[choice]] += 1
            if load[choices[choice]] <= capacity:
                kept[token].append(choices[choice])
    assert max(load) > capacity
    rows = []
    for token, chosen in enumerate(kept):
        rows.append(torch.zeros_like(x[token]))
        for e in chosen:
            gate, up = F.linear(x[token], experts[e].linear_fc1.weight).chunk(2)
            weight = gates[token, e] / (sum(gates[token, i] for i in chosen) if k > 1 else 1)
            rows[-1] = rows[-1] + weight * F.linear(F.silu(gate) * up, experts[e].linear_fc2.weight)
    firsts = [sum(choices[0] == e for choices in ranked) / len(x) for e in range(len(experts))]
    return torch.stack(rows), len(experts) * sum(
        gates[:, e].mean() * f for e, f in enumerate(firsts)
    )


@pytest.mark.parametrize("k", [1, 2])
def test_experts_drop_what_exceeds_their_capacity(k):
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

    flags = f"{ROTARY} --swiglu --num-experts 4 --moe-router-topk {k}"
    flags += " --moe-train-capacity-factor 0.7 --moe-aux-loss-coeff 0.5 --moe-z-loss-coeff 0.1"
    flags += " --expert-interval 2 --init-method-std 0.2 --no-gradient-accumulation-fusion"
    with megatron_with(flags) as provider:
        dense, sparse = (layer.mlp for layer in provider().cuda().language_model.encoder.layers)
        assert type(dense).__name__ == "ParallelMLP"
        MoEAuxLossAutoScaler.set_loss_scale(torch.ones(()).cuda())
        x = torch.randn(16, 2, 64).cuda().requires_grad_()
        output, inputs = sparse(x)[0], (x, sparse.router.weight)
        grads = torch.autograd.grad(output.square().mean(), inputs)
        rows = x.flatten(0, 1)
        expected, balance = one_token_at_a_time(sparse, rows, k, math.ceil(k * 0.7 * 32 / 4))
        z_loss = F.linear(rows, sparse.router.weight).logsumexp(-1).square().mean()
        loss = expected.square().mean() + 0.5 * balance + 0.1 * z_loss
    assert_close(output.flatten(0, 1), expected)
    for grad, wanted in zip(grads, torch.autograd.grad(loss, inputs), strict=True):
        assert_close(grad, wanted)


@pytest.mark.releases(since="0.15", reason="Megatron refuses experts with biases")
def test_stocks_experts_convert_with_their_biases(tmp_path):
    flags = "--num-experts 2 --moe-router-topk 1 --moe-router-load-balancing-type sinkhorn"
    with megatron_with(f"{SIZE} {flags} --no-bias-gelu-fusion --init-method-std 0.1") as provider:
        expected = logits_of(model := provider().cuda().eval()).detach().cpu()
        saved(model, tmp_path / "legacy")
    core = families.convert(tmp_path / "legacy", tmp_path / "core")
    torch.testing.assert_close(torch.tensor(families.our_logits(core)), expected, atol=1e-4, rtol=0)


def test_rsample_draws_the_expert_from_the_softmax():
    flags = "--num-experts 2 --moe-router-topk 1 --noisy-gate-policy RSample --disable-bias-linear"
    with megatron_with(f"{flags} --moe-train-capacity-factor 2") as provider:
        router = provider().cuda().language_model.encoder.layers[0].mlp.router
        logits = torch.tensor([0.7, 0.3]).log().repeat(4000, 1, 1).cuda()
        assert router.routing(logits)[1][:, 0].float().mean().item() == pytest.approx(0.7, abs=0.03)
        assert router.eval().routing(logits)[1][:, 0].all()


def test_from_pretrained_and_generate(tmp_path):
    reference, prompt = families.reference(families.published("qwen2")), families.TOKENS[:1, :5]
    how = {"max_new_tokens": 7, "eos_token_id": None, "pad_token_id": 0}
    greedy = prompt
    for _ in range(7):
        greedy = torch.cat([greedy, reference(greedy).logits[:, -1:].argmax(-1)], 1)
    with megatron_with(f"{SIZE} {FAMILIES['qwen2']} --make-vocab-size-divisible-by 1") as provider:
        from megatron.legacy.model import GPTModel

        model = provider().cuda()
        model.language_model.embedding.word_embeddings.weight.data.zero_()
        load_core_weights(model, families.converted("qwen2"))
        model = GPTModel.from_pretrained(provider, saved(model, tmp_path))
        assert model.generate(prompt, max_length=12) == greedy[0, 5:].tolist()
        assert (
            list(model.generate(prompt[0].tolist(), max_length=12, stream=True))
            == greedy[0, 5:].tolist()
        )
        assert (
            model.generate(prompt, max_length=12, do_sample=True, top_k=1) == greedy[0, 5:].tolist()
        )
        beams = model.generate(prompt, max_new_tokens=7, num_beams=3)
    assert beams == reference.generate(prompt, num_beams=3, do_sample=False, **how)[0, 5:].tolist()


@pytest.mark.npu
def test_geglu_is_one_kernel():
    with megatron_with(f"{SIZE} {FAMILIES['gemma']} --no-gradient-accumulation-fusion") as provider:
        model = provider().cuda()
        with Calls() as calls:
            logits_of(model).sum().backward()
    assert {"npu_geglu", "npu_geglu_grad"} <= calls.npu
