/* CANN's streams and events.
 *
 * Kernels run at once, on the thread that launches them. Only HCCL's calls are queued, and Python
 * runs those on a thread for each stream. So whoever must wait for a stream or an event, be it the
 * host or another stream, waits on the host. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "acl_runtime.h"

enum { MESSAGE_BYTES = 4096 };

typedef struct Stream {
  atomic_long queued, finished;
  int error; /* of a queued call, until someone has waited for it */
  char message[MESSAGE_BYTES];
  struct Stream *next;
} Stream;

typedef struct {
  Stream *stream;
  long position;
} Event;

static Stream *_Atomic streams;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static __thread char last_message[MESSAGE_BYTES];
static __thread Event *last_queried;

atomic_long emulator_waiting_threads;

/* The queued calls need Python's lock, which the waiting thread may hold. */
extern int PyGILState_Check(void) __attribute__((weak));
extern void *PyEval_SaveThread(void) __attribute__((weak));
extern void PyEval_RestoreThread(void *) __attribute__((weak));

static void sleep_until(Stream *stream, long position) {
  void *python = PyGILState_Check && PyGILState_Check() ? PyEval_SaveThread() : NULL;
  emulator_waiting_threads++;
  pthread_mutex_lock(&lock);
  while (stream->finished < position) pthread_cond_wait(&progress, &lock);
  pthread_mutex_unlock(&lock);
  emulator_waiting_threads--;
  if (python) PyEval_RestoreThread(python);
}

static int wait_for(Stream *stream, long position) {
  if (!stream) return SUCCESS;
  if (stream->finished < position) sleep_until(stream, position);
  int error = __sync_lock_test_and_set(&stream->error, SUCCESS);
  if (error) emulator_set_message(stream->message);
  return error;
}

/* For the Python side. */
void emulator_set_message(const char *message) { snprintf(last_message, MESSAGE_BYTES, "%s", message); }

void emulator_queue_call(Stream *stream) { stream->queued++; }

void emulator_finish_call(Stream *stream, int error, const char *message) {
  pthread_mutex_lock(&lock);
  if (error && !stream->error) {
    snprintf(stream->message, MESSAGE_BYTES, "%s", message);
    stream->error = error;
  }
  stream->finished++;
  pthread_cond_broadcast(&progress);
  pthread_mutex_unlock(&lock);
}

void emulator_forget_errors(void) {
  for (Stream *stream = streams; stream; stream = stream->next) wait_for(stream, stream->queued);
}

Event *emulator_take_queried_event(void) {
  Event *event = last_queried;
  last_queried = NULL;
  return event;
}

/* For torch_npu. */
const char *aclGetRecentErrMsg(void) { return last_message; }

int aclrtCreateStream(Stream **created) {
  Stream *stream = *created = calloc(1, sizeof(Stream));
  stream->next = streams;
  while (!atomic_compare_exchange_weak(&streams, &stream->next, stream)) continue;
  return SUCCESS;
}

int aclrtCreateStreamWithConfig(Stream **created) { return aclrtCreateStream(created); }

int aclrtSynchronizeStream(Stream *stream) { return wait_for(stream, stream ? stream->queued : 0); }
int aclrtSynchronizeStreamWithTimeout(Stream *stream) { return aclrtSynchronizeStream(stream); }

int aclrtSynchronizeDevice(void) {
  for (Stream *stream = streams; stream; stream = stream->next) {
    int error = aclrtSynchronizeStream(stream);
    if (error) return error;
  }
  return SUCCESS;
}

int aclrtStreamQuery(Stream *stream, int *is_busy) {
  *is_busy = stream && stream->finished < stream->queued;
  return SUCCESS;
}

int aclrtCreateEventWithFlag(Event **created) {
  *created = calloc(1, sizeof(Event));
  return SUCCESS;
}

int aclrtCreateEventExWithFlag(Event **created) { return aclrtCreateEventWithFlag(created); }

int aclrtDestroyEvent(Event *event) {
  free(event);
  return SUCCESS;
}

int aclrtRecordEvent(Event *event, Stream *stream) {
  *event = (Event){stream, stream ? stream->queued : 0};
  return SUCCESS;
}

int aclrtSynchronizeEvent(Event *event) { return wait_for(event->stream, event->position); }

int aclrtStreamWaitEvent(Stream *stream, Event *event) {
  return stream == event->stream ? SUCCESS : aclrtSynchronizeEvent(event);
}

int aclrtQueryEventStatus(Event *event, int *is_complete) {
  last_queried = event;
  *is_complete = !event->stream || event->stream->finished >= event->position;
  return SUCCESS;
}

int aclrtEventElapsedTime(float *milliseconds) {
  *milliseconds = 0;
  return SUCCESS;
}
