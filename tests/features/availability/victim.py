"""A pretraining script that suffers the fault which FAULTS lists for this attempt of torchrun's."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil

import megatron_npu

megatron_npu.exec_adaptation()

import torch  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.training import training  # noqa: E402

from megatron_npu.checkpoints.formats import rescue  # noqa: E402
from megatron_npu.features.availability import progress  # noqa: E402
from megatron_npu.features.gpt_script import pretrain_gpt  # noqa: E402
from megatron_npu.stubs import adam  # noqa: E402


def before(owner, name, action):
    original = getattr(owner, name)

    def call(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, call)


def step():
    counters = progress.counters()
    return getattr(counters, "curr_iteration", counters.iteration) + 1


def arm(fault, rank, held):
    """`how` is kill, hang or memory. `during_dump` is kill, a full disk or a slow one."""
    pending = [rank in fault["ranks"]]

    def die():
        # Megatron's checkpoint queue would outlive the rank and hold the test's pipes open.
        for child in psutil.Process(own).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "--multiprocessing-fork" in child.cmdline():
                    child.kill()
        os.kill(own, signal.SIGKILL)

    def strike(*args, at=None):
        if not (pending[0] and (at or step()) == fault["step"]):
            return
        pending[0] = False
        if fault.get("how") == "memory":
            from megatron_npu.emulator.faults import memory_error

            moments = [
                t
                for m in held[1].chained_optimizers
                for s in m.optimizer.state.values()
                for t in s.values()
            ]
            main_weights = [p for m in held[1].chained_optimizers for p in m.get_parameters()]
            memory_error(*held[0][0].parameters(), *main_weights, *moments)
        if fault.get("how") == "memory of CANN":
            from megatron_npu.emulator.faults import memory_error

            memory_error(torch.zeros(1))  # the device's allocator does not know this address
        if fault.get("how") == "hang":
            time.sleep(600)
        die()

    def in_backward(model, *args):
        layer = model.decoder.layers[0]
        hook = layer.mlp.register_forward_hook(
            lambda *call: (hook.remove(), call[2][0].register_hook(strike))[0]
        )

    def after_first_group(*args, **kwargs):
        update(*args, **kwargs)
        strike()

    def save(iteration, *args):
        if iteration == fault["step"] and pending[0]:
            before(torch, "save", lambda *args: die())

    def second_fault(*args):
        if fault["during_dump"] == "slow":
            return time.sleep(12)
        if fault["during_dump"] == "kill":
            die()
        raise OSError(28, "No space left on device")

    update, own = adam.adamw_, os.getpid()
    if fault["where"] == "forward":
        before(GPTModel, "forward", strike)
    elif fault["where"] == "backward":
        before(GPTModel, "forward", in_backward)
    elif fault["where"] == "optimizer":
        adam.adamw_ = after_first_group
    elif fault["where"] == "save":
        before(training, "save_checkpoint", save)
    if "during_dump" in fault:
        before(
            os,
            "fsync",
            lambda *args: sys._getframe(2).f_code is rescue.write.__code__ and second_fault(),
        )


def main():
    folder, rank = Path(os.environ["FAULT_FOLDER"]), int(os.environ["RANK"])
    attempt, held = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), []
    for fault in json.loads(os.environ["FAULTS"])[attempt : attempt + 1]:
        arm(fault, rank, held)
    train_step = training.train_step

    def note(**event):
        with (folder / f"events-{rank}").open("a") as file:
            print(json.dumps({"attempt": attempt, "step": step(), **event}), file=file)

    def noted_step(*args, **kwargs):
        held[:] = args[2:4]
        note()
        result = train_step(*args, **kwargs)
        note(loss=float(result[0]["lm loss"]) if result[0] else None, norm=result[5])
        return result

    training.train_step = noted_step
    pretrain_gpt()


if __name__ == "__main__":
    main()
