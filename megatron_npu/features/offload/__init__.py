"""Ways for the optimizer's state to take less of the device's memory."""
