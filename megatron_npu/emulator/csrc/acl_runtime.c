/* CANN's devices and its version. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "acl_runtime.h"

/* Devices. A context is its device's index plus one. */

static __thread int current_device = -1;

const char *aclrtGetSocName(void) { return "Ascend910B3"; }

int aclrtGetDeviceCount(uint32_t *count) {
  *count = DEVICE_COUNT;
  return SUCCESS;
}

int aclrtSetDevice(int device) {
  if (device < 0 || device >= DEVICE_COUNT) return INVALID_DEVICE;
  current_device = device;
  return SUCCESS;
}

int aclrtGetDevice(int *device) {
  if (current_device < 0) return NO_CONTEXT;
  *device = current_device;
  return SUCCESS;
}

int aclrtGetCurrentContext(void **context) {
  *context = (void *)(intptr_t)(current_device + 1);
  return current_device < 0 ? NO_CONTEXT : SUCCESS;
}

int aclrtSetCurrentContext(void *context) {
  current_device = (int)(intptr_t)context - 1;
  return SUCCESS;
}

int aclrtGetSysParamOpt(int option, int64_t *value) {
  *value = 0;
  return SUCCESS;
}

/* The version, whose text is the first field of the caller's structure. */
int aclsysGetCANNVersion(int package, char *version) {
  strcpy(version, getenv("MEGATRON_NPU_EMULATOR_CANN"));
  return SUCCESS;
}
