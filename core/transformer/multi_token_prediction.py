"""Multi-token prediction (MTP), on our layers and with right gradients under tensor parallelism."""

from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer import multi_token_prediction

from megatron_npu.core.extensions import transformer_engine
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def patch(patcher: Patcher) -> None:
    patcher.add(
        multi_token_prediction.__name__,
        transformer_engine.names_for_specs(),
        why="TE specs build our layers",
        releases=Releases(before="0.20"),
    )
    name = "all_gather_last_dim_from_tensor_parallel_region"
    patcher.apply(
        f"{multi_token_prediction.__name__}.{name}",
        "replace",
        # Here only: the function's other callers do need the sum.
        lambda: patcher.assign(
            multi_token_prediction, name, gather_from_tensor_model_parallel_region
        ),
        why="Its backward sums equal gradients, which multiplies MTP's by the tensor ranks",
        releases=Releases(before="0.13"),
    )
