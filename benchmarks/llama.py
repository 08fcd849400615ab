"""A job as Transformers trains it: its Llama with SDPA, and PyTorch's fused AdamW."""

import math
import time


def train(job):
    """Train the job's model, and return the loss and the seconds of each step."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=job.vocabulary,
        hidden_size=job.hidden,
        intermediate_size=job.ffn,
        num_hidden_layers=job.layers,
        num_attention_heads=job.heads,
        num_key_value_heads=job.groups,
        max_position_embeddings=job.length,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").train()
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):  # as Megatron initializes them
            weight.data /= math.sqrt(2 * job.layers)
    optimizer = torch.optim.AdamW(model.parameters(), job.lr, weight_decay=0.1, fused=True)
    history = {"loss": [], "seconds": []}
    for step in range(job.steps):
        started = time.perf_counter()
        tokens = job.tokens(step)
        labels = tokens[:, 1:].contiguous()
        loss = model(tokens[:, :-1], labels=labels, shift_labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        history["loss"].append(loss.item())
        history["seconds"].append(time.perf_counter() - started)
    return history
