/* CANN's memory: the host's, with a limit for each device. */
#define _DEFAULT_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "acl_runtime.h"

enum { ALIGNMENT = 512 };

/* What an allocation has taken from a device. It stands before the bytes, or is their handle. */
typedef struct {
  int device;
  size_t bytes;
} Charge;

static size_t used[DEVICE_COUNT];

static size_t capacity(void) { return strtoull(getenv("MEGATRON_NPU_EMULATOR_MEMORY"), NULL, 10); }

static void refund(const Charge *charge) { __sync_sub_and_fetch(&used[charge->device], charge->bytes); }

/* Take `bytes` from the current device, and return the charge with `extra` bytes after it. */
static Charge *take(size_t bytes, size_t extra) {
  Charge charge = {0, bytes};
  void *block = NULL;
  aclrtGetDevice(&charge.device);
  if (__sync_add_and_fetch(&used[charge.device], bytes) > capacity() ||
      posix_memalign(&block, ALIGNMENT, ALIGNMENT + extra) != 0) {
    refund(&charge);
    return NULL;
  }
  return memcpy(block, &charge, sizeof charge);
}

int aclrtMallocPhysical(Charge **handle, size_t bytes) {
  return (*handle = take(bytes, 0)) ? SUCCESS : OUT_OF_MEMORY;
}

int aclrtFreePhysical(Charge *handle) {
  refund(handle);
  free(handle);
  return SUCCESS;
}

int aclrtMalloc(char **pointer, size_t bytes) {
  Charge *charge = take(bytes, bytes);
  if (!charge) return OUT_OF_MEMORY;
  *pointer = (char *)charge + ALIGNMENT;
  return SUCCESS;
}

int aclrtMallocAlign32(char **pointer, size_t bytes) { return aclrtMalloc(pointer, bytes); }

int aclrtFree(char *pointer) { return pointer ? aclrtFreePhysical((Charge *)(pointer - ALIGNMENT)) : SUCCESS; }

int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total_bytes) {
  int device = 0;
  aclrtGetDevice(&device);
  *total_bytes = capacity();
  *free_bytes = *total_bytes - used[device];
  return SUCCESS;
}

/* Expandable segments. The host's own paging backs a range, so mapping it has nothing to do. */

int aclrtReserveMemAddress(char **pointer, size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *range = mmap(NULL, ALIGNMENT + bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (range == MAP_FAILED) return OUT_OF_MEMORY;
  *(size_t *)range = ALIGNMENT + bytes;
  *pointer = range + ALIGNMENT;
  return SUCCESS;
}

int aclrtReleaseMemAddress(char *pointer) {
  return munmap(pointer - ALIGNMENT, *(size_t *)(pointer - ALIGNMENT));
}

int aclrtMapMem(void) { return SUCCESS; }
int aclrtUnmapMem(void) { return SUCCESS; }

/* Pinned memory, and copies. */

int aclrtMallocHost(void **pointer, size_t bytes) {
  return posix_memalign(pointer, ALIGNMENT, bytes) == 0 ? SUCCESS : OUT_OF_MEMORY;
}

int aclrtFreeHost(void *pointer) {
  free(pointer);
  return SUCCESS;
}

int aclrtMemcpy(void *to, size_t room, const void *from, size_t bytes) {
  memmove(to, from, bytes);
  return SUCCESS;
}

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t bytes) {
  return aclrtMemcpy(to, room, from, bytes);
}

int aclrtMemset(void *to, size_t room, int value, size_t bytes) {
  memset(to, value, bytes);
  return SUCCESS;
}
