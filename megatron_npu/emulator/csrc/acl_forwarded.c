/* The functions of HCCL and CANN that Python implements (see runtime.py). */
#include <stdint.h>
#include <stdlib.h>

#include "acl_runtime.h"

/* Each has at most ten parameters, and all are integers or pointers. So one type forwards them. */
#define PARAMETERS \
  uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f, uintptr_t g, uintptr_t h, \
      uintptr_t i, uintptr_t j
#define FORWARD(name)                 \
  int (*name##_in_python)(PARAMETERS); \
  int name(PARAMETERS) { return name##_in_python(a, b, c, d, e, f, g, h, i, j); }

FORWARD(HcclGetRootInfo)
FORWARD(HcclCommInitRootInfoConfig)
FORWARD(HcclGetCommName)
FORWARD(HcclCommResume)
FORWARD(HcclAllGather)
FORWARD(HcclAllReduce)
FORWARD(HcclAlltoAll)
FORWARD(HcclAlltoAllV)
FORWARD(HcclBroadcast)
FORWARD(HcclReduce)
FORWARD(HcclReduceScatter)
FORWARD(HcclScatter)
FORWARD(HcclSend)
FORWARD(HcclRecv)
FORWARD(HcclBatchSendRecv)
FORWARD(HcclGroupStart)
FORWARD(HcclGroupEnd)
FORWARD(aclrtDeviceTaskAbort)
FORWARD(aclrtGetMemUceInfo)
FORWARD(aclrtMemUceRepair)

/* These stay in C, since torch_npu calls them from its watchdog and while Python shuts down.
 * A communicator's handle is a flag of Python's, which says whether it is destroyed. */
int HcclCommDestroy(char *is_destroyed) {
  *is_destroyed = 1;
  return SUCCESS;
}

int HcclGetCommAsyncError(void *communicator, int *error) {
  *error = SUCCESS;
  return SUCCESS;
}

int HcclGetCommConfigCapability(void) { return 12; /* every field of HcclCommConfig */ }
int HcclSetConfig(void) { return SUCCESS; }
