/* The part of CANN's runtime that must do something: devices, memory and handles.
 * Work is synchronous. Every other symbol is a generated weak stub (see cann.py). */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum {
  SUCCESS = 0,
  INVALID_DEVICE = 107001,
  NO_CONTEXT = 107002,
  OUT_OF_MEMORY = 207001,
  DEVICE_COUNT = 8,
  ALIGNMENT = 512,
};
static const size_t DEVICE_BYTES = (size_t)64 << 30;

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

/* Memory. */

static int allocate(void **pointer, size_t bytes) {
  return posix_memalign(pointer, ALIGNMENT, bytes) == 0 ? SUCCESS : OUT_OF_MEMORY;
}

static int release(void *pointer) {
  free(pointer);
  return SUCCESS;
}

int aclrtMalloc(void **pointer, size_t bytes) { return allocate(pointer, bytes); }
int aclrtMallocAlign32(void **pointer, size_t bytes) { return allocate(pointer, bytes); }
int aclrtMallocHost(void **pointer, size_t bytes) { return allocate(pointer, bytes); }
int aclrtFree(void *pointer) { return release(pointer); }
int aclrtFreeHost(void *pointer) { return release(pointer); }

int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = *total_bytes = DEVICE_BYTES;
  return SUCCESS;
}

int aclrtMemcpy(void *to, size_t capacity, const void *from, size_t bytes) {
  memmove(to, from, bytes);
  return SUCCESS;
}

int aclrtMemcpyAsync(void *to, size_t capacity, const void *from, size_t bytes) {
  return aclrtMemcpy(to, capacity, from, bytes);
}

int aclrtMemset(void *to, size_t capacity, int value, size_t bytes) {
  memset(to, value, bytes);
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
