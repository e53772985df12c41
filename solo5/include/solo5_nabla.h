/* What solo5-nabla adds to solo5.h. A guest that calls these runs only here. */
#ifndef SOLO5_NABLA_H
#define SOLO5_NABLA_H

#include "solo5.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Fills buf with random bytes that are fit for keys. */
solo5_result_t solo5_entropy(void *buf, size_t size);

/* Waits until every completed write would survive a power cut. */
solo5_result_t solo5_block_flush(solo5_handle_t handle);

/*
 * Queued block I/O: submit requests, do something else, collect completions.
 * While a device has a completion to collect, solo5_yield() reports it ready.
 */

/* Requests between submission and collection. Large ones fill a queue sooner. */
#define SOLO5_BLOCK_QUEUE_DEPTH 128
/* The longest queued read or write. */
#define SOLO5_BLOCK_MAX_QUEUED_SIZE (1u << 20)

enum solo5_block_operation {
    SOLO5_BLOCK_READ = 0,
    SOLO5_BLOCK_WRITE = 1,
    /* Covers the writes that had completed when it was submitted. */
    SOLO5_BLOCK_FLUSH = 2,
    /* Until it is written again, the range reads as its old bytes or as zeroes. */
    SOLO5_BLOCK_DISCARD = 3,
    /* Goes to the storage server and back, and does nothing. */
    SOLO5_BLOCK_PING = 4
};

struct solo5_block_request {
    uint64_t tag;       /* Any value; the completion repeats it. */
    solo5_off_t offset; /* For a read, write or discard, as is size. */
    void *buf;          /* For a read or write. Leave it alone until collected. */
    size_t size;
    uint32_t operation; /* An enum solo5_block_operation. */
    uint32_t reserved;  /* Zero. */
};

struct solo5_block_completion {
    uint64_t tag;
    uint32_t result; /* A solo5_result_t. */
    uint32_t reserved;
};

/*
 * Takes requests in order, and always stores how many in *taken. It stops when
 * the queue is full (SOLO5_R_AGAIN) or at a bad request (SOLO5_R_EINVAL). Those
 * taken run and complete in any order. The array is free for reuse at once.
 */
solo5_result_t solo5_block_submit(solo5_handle_t handle, const struct solo5_block_request *requests, size_t count,
                                  size_t *taken);

/* Stores up to room completions, and their number in *collected. Never waits. */
solo5_result_t solo5_block_collect(solo5_handle_t handle, struct solo5_block_completion *completions, size_t room,
                                   size_t *collected);

#ifdef __cplusplus
}
#endif

#endif
