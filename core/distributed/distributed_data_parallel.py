"""DDP lets our operators add to `main_grad`, as Megatron's linear layers do."""

from collections.abc import Callable
from typing import Any

from megatron_npu.checkpoints.weights import innermost
from megatron_npu.ops import main_grad
from megatron_npu.patching import Patcher, shadowing
from megatron_npu.settings import options


def make_backward_post_hook(
    original: Callable[..., Callable[..., None]], self: Any, param: Any
) -> Callable[..., None]:
    hook = original(self, param)
    fuses = options.value(self.config, "optimization_level") > 0
    if not (fuses and self.config.gradient_accumulation_fusion):
        vars(param).pop(main_grad.MARK, None)
        return hook
    setattr(param, main_grad.MARK, True)
    if not self.ddp_config.overlap_grad_reduce:
        return hook

    def tolerant_hook(*args: Any) -> None:
        if param.grad is not None:
            hook(*args)
            return
        # Megatron insists on a gradient, so show it one that it will not add.
        param.grad = param.detach()
        with shadowing(param, grad_added_to_main_grad=True, zero_out_wgrad=False):
            hook(*args)
        param.grad = None

    return tolerant_hook


def _is_an_end(chunk: Any) -> bool:
    return getattr(chunk, "pre_process", False) or getattr(chunk, "post_process", False)


def reduce_embedding_grads(
    original: Callable[..., None], model: list[Any], *args: Any, **kwargs: Any
) -> None:
    tying = [
        m for m in map(innermost, model) if getattr(m, "share_embeddings_and_output_weights", False)
    ]
    weights = [m.shared_embedding_or_output_weight() for m in tying if _is_an_end(m)]
    if all(weight is None or weight.requires_grad for weight in weights):
        original(model, *args, **kwargs)


def patch_distributed(patcher: Patcher) -> None:
    patcher.wrap(
        "megatron.core.distributed.finalize_model_grads._allreduce_word_embedding_grads",
        reduce_embedding_grads,
        why="A frozen embedding has no gradient for the stages to sum",
    )
    patcher.wrap(
        "megatron.core.distributed.DistributedDataParallel._make_backward_post_hook",
        make_backward_post_hook,
        why="Gradient accumulation fusion also for RMSNorm, the embedding and the fused loss",
    )
