def count_layer(job):
    """One forward and backward pass of a sparse layer in a model that is set up to train."""
    import torch

    from megatron_npu.emulator.tally import Tally
    from tests.harness import workload

    with workload.layout(job):
        trainer = workload.Trainer(job.but(layers=1))
        layer = trainer.models[0].decoder.layers[0].mlp
        x = torch.randn(job.length, job.micro_batch, job.hidden, dtype=trainer.config.params_dtype)
        x = x.cuda()
        for _ in range(2):  # the first fills caches
            with Tally() as tally:
                layer(x.detach().requires_grad_())[0].backward(x)
    return tally.counts
