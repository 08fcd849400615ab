"""verl's SFT trainer, with the calls that its RL loop makes on the engine between two steps."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from verl.trainer import sft_trainer

TrainingWorker = sft_trainer.TrainingWorker
train_batch = TrainingWorker.train_batch


def train_then_roll_out(self, data):
    output = train_batch(self, data=data)
    held = torch.npu.memory_allocated()
    self.engine.to("cpu")
    offloaded = torch.npu.memory_allocated()
    weights, _ = self.engine.get_per_tensor_param()
    weights = {name: weight.to("cpu", copy=True).contiguous() for name, weight in weights}
    if torch.distributed.get_rank() == 0:
        save_file(weights, "rollout/model.safetensors")
        Path("memory.json").write_text(json.dumps([held, offloaded]))
    self.engine.to("cpu")
    self.engine.to("npu")
    return output


if __name__ == "__main__":  # saving spawns a process, which imports this file
    TrainingWorker.train_batch = train_then_roll_out
    sft_trainer.main()
