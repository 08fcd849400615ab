/* CANN's devices, streams and events. */
#include <stdint.h>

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

/* Streams and events: distinct handles to work that is always complete. */

static int new_handle(void **handle) {
  static intptr_t last = 0x1000;
  *handle = (void *)__sync_add_and_fetch(&last, 16);
  return SUCCESS;
}

int aclrtCreateStream(void **stream) { return new_handle(stream); }
int aclrtCreateStreamWithConfig(void **stream) { return new_handle(stream); }
int aclrtCreateEventWithFlag(void **event) { return new_handle(event); }
int aclrtCreateEventExWithFlag(void **event) { return new_handle(event); }

int aclrtQueryEventStatus(void *event, int *status) {
  *status = 1; /* recorded and complete */
  return SUCCESS;
}

int aclrtStreamQuery(void *stream, int *status) {
  *status = 0; /* complete */
  return SUCCESS;
}

int aclrtEventElapsedTime(float *milliseconds) {
  *milliseconds = 0;
  return SUCCESS;
}
