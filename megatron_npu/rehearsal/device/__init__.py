"""An emulated NPU that allocates every tensor and computes none, among imagined peers.

Import these modules only under the emulator.
"""
