"""Rehearse a full-size job without a device: `megatron-npu rehearse`.

One process plays one rank of each pipeline stage, and runs the real training step on the emulator.
`device` lets that step run on shapes alone among imagined peers, and records what it launches.
`clock` gives the recorded launches their modelled times, and joins the stages into one schedule.
"""
