"""Ways for the optimizer's state and the activations to take less of the device's memory."""
