"""Multi-token prediction (MTP), on our layers and with right gradients under tensor parallelism."""

from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer import multi_token_prediction

from megatron_npu.core.extensions import transformer_engine
from megatron_npu.patching import Patcher
from megatron_npu.releases import Releases


def patch(patcher: Patcher) -> None:
    patcher.supply(
        multi_token_prediction.__name__,
        transformer_engine.IS_INSTALLED,
        if_used=transformer_engine.names_for_specs(),
        why="TE specs build our layers",
        releases=Releases(before="0.20"),
    )
    patcher.rebind(  # here only: the function's other callers do need the sum
        f"{multi_token_prediction.__name__}.all_gather_last_dim_from_tensor_parallel_region",
        gather_from_tensor_model_parallel_region,
        why="Its backward sums equal gradients, which multiplies MTP's by the tensor ranks",
        releases=Releases(before="0.13"),
    )
