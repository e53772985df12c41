/*
 * The interface between a unikernel and its host, compatible with Solo5's.
 *
 * A guest has one thread, and nothing here interrupts it. No call keeps a
 * pointer after it returns. Our additions are in solo5_nabla.h.
 */
#ifndef SOLO5_H
#define SOLO5_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    SOLO5_R_OK = 0,
    SOLO5_R_AGAIN = 1,  /* Nothing to do yet: yield, then ask again. */
    SOLO5_R_EINVAL = 2, /* The caller's mistake. */
    SOLO5_R_EUNSPEC = 3 /* The host failed. */
} solo5_result_t;

typedef uint64_t solo5_time_t;       /* Nanoseconds. */
typedef uint64_t solo5_off_t;        /* Bytes. */
typedef uint64_t solo5_handle_t;     /* A device, 1 to 63. */
typedef uint64_t solo5_handle_set_t; /* Bit h stands for handle h. */

/* Start and end */

#define SOLO5_EXIT_SUCCESS 0
#define SOLO5_EXIT_FAILURE 1
#define SOLO5_EXIT_ABORT 255

struct solo5_start_info {
    const char *cmdline;  /* The arguments, joined by spaces. */
    uintptr_t heap_start; /* Zeroed memory for the guest's own allocator. */
    size_t heap_size;
};

/* You write this one. What it returns is the exit status. */
int solo5_app_main(const struct solo5_start_info *info);

void solo5_exit(int status) __attribute__((noreturn));

/* Says so on the console, and exits with SOLO5_EXIT_ABORT. */
void solo5_abort(void) __attribute__((noreturn));

/*
 * Thread-local storage. A guest starts with none. For each of its own threads
 * it passes solo5_tls_size() bytes to solo5_tls_init(), and switches to them
 * with solo5_set_tls_base(solo5_tls_tp_offset(tls)).
 */

size_t solo5_tls_size(void);

/* Gives the thread-local variables in tls their first values. */
solo5_result_t solo5_tls_init(uintptr_t tls);

/* The thread pointer of tls: an address, in spite of the name. */
uintptr_t solo5_tls_tp_offset(uintptr_t tls);

solo5_result_t solo5_set_tls_base(uintptr_t base);

/* Time */

/* Never goes back; its origin means nothing. Deadlines use this clock. */
solo5_time_t solo5_clock_monotonic(void);

/* UTC, counted from 1970. */
solo5_time_t solo5_clock_wall(void);

/*
 * Sleeps until the deadline, or until a network device has a frame to read.
 * Stores the ready devices in *ready_set, unless that is NULL. With a deadline
 * in the past it only looks.
 */
void solo5_yield(solo5_time_t deadline, solo5_handle_set_t *ready_set);

/* Console */

/* Writes to the host's standard output. Failures aren't reported. */
void solo5_console_write(const char *buf, size_t size);

/* Network devices, which carry Ethernet frames */

#define SOLO5_NET_ALEN 6  /* The length of an address. */
#define SOLO5_NET_HLEN 14 /* The length of a frame's header. */

struct solo5_net_info {
    uint8_t mac_address[SOLO5_NET_ALEN];
    size_t mtu; /* The longest frame is SOLO5_NET_HLEN more. */
};

/* SOLO5_R_EINVAL unless the manifest has a NET_BASIC device of this name. */
solo5_result_t solo5_net_acquire(const char *name, solo5_handle_t *handle, struct solo5_net_info *info);

/* Sends one frame without waiting. A busy network may drop it. */
solo5_result_t solo5_net_write(solo5_handle_t handle, const uint8_t *buf, size_t size);

/* Takes one frame, or returns SOLO5_R_AGAIN. buf must hold the longest frame. */
solo5_result_t solo5_net_read(solo5_handle_t handle, uint8_t *buf, size_t size, size_t *read_size);

/* Block devices */

struct solo5_block_info {
    solo5_off_t capacity;
    solo5_off_t block_size; /* A power of two, 512 or more. */
};

/* SOLO5_R_EINVAL unless the manifest has a BLOCK_BASIC device of this name. */
solo5_result_t solo5_block_acquire(const char *name, solo5_handle_t *handle, struct solo5_block_info *info);

/*
 * Both wait for the transfer. offset and size are multiples of block_size,
 * size isn't 0, and the range lies inside the device; otherwise they return
 * SOLO5_R_EINVAL. buf needs no alignment.
 */
solo5_result_t solo5_block_write(solo5_handle_t handle, solo5_off_t offset, const uint8_t *buf, size_t size);
solo5_result_t solo5_block_read(solo5_handle_t handle, solo5_off_t offset, uint8_t *buf, size_t size);

#ifdef __cplusplus
}
#endif

#endif
