"""What Megatron keeps of a model for the whole process, and the next model would trip over."""

import gc
import sys

from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from tests.skips import release_in


def forget_the_model():
    """Drop the scale of the auxiliary loss, each layer's logs and the order of the offloads."""
    moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = None
    MTPLossLoggingHelper.tracker.clear()
    if dsa := sys.modules.get("megatron.core.transformer.experimental_attention_variant.dsa"):
        dsa.DSAIndexerLossLoggingHelper.tracker.clear()
    if moe_logging := sys.modules.get("megatron.core.transformer.moe.moe_logging"):
        moe_logging.destroy_moe_metrics_tracker()
    elif release_in(since="0.13"):
        moe_utils.get_moe_layer_wise_logging_tracker().clear()
    offload = sys.modules.get("megatron.core.pipeline_parallel.fine_grained_activation_offload")
    if offload and offload.PipelineOffloadManager.OFFLOAD_MGR:
        offload.PipelineOffloadManager.OFFLOAD_MGR = None
        gc.collect()  # now, since its pool empties the device's cache as it goes
