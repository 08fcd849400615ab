/* The part of CANN's runtime that must do something.
 * Every other symbol is a generated weak stub (see cann.py). */
#pragma once

enum {
  SUCCESS = 0,
  INVALID_DEVICE = 107001,
  NO_CONTEXT = 107002,
  OUT_OF_MEMORY = 207001,
  DEVICE_COUNT = 8,
};

int aclrtGetDevice(int *device);
void emulator_set_message(const char *message);
