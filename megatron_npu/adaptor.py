"""The table of contents: everything that `exec_adaptation()` does to Megatron, in order."""

from megatron_npu.patching import Patcher
from megatron_npu.stubs.imports import import_megatron


def patch_megatron(patcher: Patcher) -> None:
    import_megatron(patcher)

    # The mirrors subclass Megatron, so they can be imported only now.
    from megatron_npu import availability, core, legacy, lora, training

    core.patch_jit(patcher)
    core.patch_transformer_engine(patcher)
    core.patch_norms(patcher)
    core.patch_fusions(patcher)
    core.patch_parallel_state(patcher)
    core.patch_tensor_parallel(patcher)
    core.patch_pipeline_parallel(patcher)
    core.patch_cross_entropy(patcher)
    core.patch_transformer(patcher)
    core.patch_models(patcher)
    core.patch_moe(patcher)
    core.patch_recomputation(patcher)
    core.patch_distributed(patcher)
    core.patch_fsdp(patcher)
    core.patch_optimizer(patcher)
    core.patch_rerun_state_machine(patcher)
    core.patch_timers(patcher)
    core.patch_dist_checkpointing(patcher)
    core.patch_datasets(patcher)

    lora.patch_lora(patcher)
    legacy.patch_legacy(patcher)

    training.patch_arguments(patcher)
    training.patch_mindspeed_flags(patcher)
    training.patch_initialize(patcher)
    training.patch_model_building(patcher)
    training.patch_checkpointing(patcher)
    training.patch_torch_dcp(patcher)
    training.patch_checkpoint_args(patcher)
    training.patch_tokenizer(patcher)
    training.patch_data_loaders(patcher)
    training.patch_devices(patcher)
    training.patch_logging(patcher)
    training.patch_profiling(patcher)
    training.patch_throughput(patcher)
    training.patch_step_statistics(patcher)

    availability.patch_availability(patcher)
