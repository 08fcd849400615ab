/* The one operator that torch_npu calls past PyTorch's dispatcher: its list form of all_gather
 * pads a single row with zeros on the right. A tensor here is just that row. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "acl_runtime.h"

typedef struct {
  char *start;
  size_t bytes;
} Row;

typedef struct {
  Row input, output;
} Padding;

static size_t element_bytes(int dtype) {
  enum { FP16 = 1, INT8 = 2, UINT8 = 4, INT16 = 6, INT64 = 9, FP64 = 11, BOOL = 12, BF16 = 27 };
  if (dtype == INT8 || dtype == UINT8 || dtype == BOOL) return 1;
  if (dtype == FP16 || dtype == INT16 || dtype == BF16) return 2;
  return dtype == INT64 || dtype == FP64 ? 8 : 4;
}

Row *aclCreateTensor(const int64_t *sizes, uint64_t rank, int dtype, const int64_t *strides, int64_t offset,
                     int format, const int64_t *storage_sizes, uint64_t storage_rank, char *storage) {
  Row *row = malloc(sizeof(Row));
  *row = (Row){storage + offset * element_bytes(dtype), element_bytes(dtype)};
  for (uint64_t i = 0; i < rank; i++) row->bytes *= sizes[i];
  return row;
}

int aclDestroyTensor(Row *row) {
  free(row);
  return SUCCESS;
}

void *aclCreateIntArray(void) { return NULL; }
void *aclCreateScalar(void) { return NULL; }
int aclDestroyIntArray(void) { return SUCCESS; }
int aclDestroyScalar(void) { return SUCCESS; }

int aclnnConstantPadNdGetWorkspaceSize(Row *input, void *pad, void *value, Row *output, uint64_t *workspace_bytes,
                                       Padding **padding) {
  *workspace_bytes = 0;
  *padding = malloc(sizeof(Padding));
  **padding = (Padding){*input, *output};
  return SUCCESS;
}

int aclnnConstantPadNd(void *workspace, uint64_t workspace_bytes, Padding *padding) {
  memset(padding->output.start, 0, padding->output.bytes);
  memcpy(padding->output.start, padding->input.start, padding->input.bytes);
  free(padding);
  return SUCCESS;
}
