"""The modelled time of a recorded step. Nothing here needs torch or the emulator."""
