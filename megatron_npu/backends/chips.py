"""Peak dense TFLOP/s of Ascend chips, from the constants of Ascend's msmodeling."""

# By the start of the device's name: fp16, then bf16. An Atlas A3 device is one die of a card, and
# we infer which of its two grades a name means from the number of cores.
_PEAKS = {
    ("Ascend910B2", "Ascend910_938"): (376.0, 353.9),
    ("Ascend910B3",): (313.0, 294.9),
    ("Ascend910B4", "Ascend910_937", "Ascend910_936"): (280.0, 245.8),
}


def peak_tflops(device_name: str, *, bf16: bool) -> float | None:
    """Return a device's peak in bf16 or else in fp16, or None for a device that we do not know."""
    for names, (in_fp16, in_bf16) in _PEAKS.items():
        if device_name.startswith(names):
            return in_bf16 if bf16 else in_fp16
    return None
