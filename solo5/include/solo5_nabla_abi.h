/*
 * The binary contract under solo5.h, for bindings, runtimes and tests; an
 * application has no need of it. The crate solo5-abi defines and documents it,
 * and a test holds this file to that.
 */
#ifndef SOLO5_NABLA_ABI_H
#define SOLO5_NABLA_ABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NABLA_ABI_TARGET 0x4e41
#define NABLA_ABI_VERSION 1
#define NABLA_ABI_NOTE_TYPE 0x31494241

enum nabla_call {
    NABLA_EXIT = 0,
    NABLA_CONSOLE_WRITE = 1,
    NABLA_CLOCK = 2,
    NABLA_POLL = 3,
    NABLA_NET_READ = 4,
    NABLA_NET_WRITE = 5,
    NABLA_BLOCK_READ = 6,
    NABLA_BLOCK_WRITE = 7,
    NABLA_BLOCK_FLUSH = 8,
    NABLA_ENTROPY = 9,
    NABLA_BLOCK_SUBMIT = 10,
    NABLA_BLOCK_COLLECT = 11,
    NABLA_SET_TRAP_HANDLER = 12
};

enum nabla_clock { NABLA_CLOCK_WALL = 0, NABLA_CLOCK_MONOTONIC = 1 };

enum nabla_device_kind { NABLA_DEVICE_BLOCK = 1, NABLA_DEVICE_NET = 2 };

struct nabla_reply {
    uint64_t status;
    uint64_t value;
};

struct nabla_timespec {
    int64_t seconds;
    int64_t nanoseconds;
};

struct nabla_device {
    char name[68];
    uint32_t kind;
    union {
        struct {
            uint64_t capacity;
            uint16_t block_size;
        } block;
        struct {
            uint8_t mac[6];
            uint16_t mtu;
        } net;
    } properties;
    int32_t token;
    uint32_t reserved;
    uint8_t attached;
};

struct nabla_manifest {
    uint32_t version;
    uint32_t entries;
    struct nabla_device devices[];
};

struct nabla_boot_info {
    struct nabla_reply (*gate)(uint64_t call, uint64_t a, uint64_t b, uint64_t c, uint64_t d);
    int (*clock_gettime)(int clock, struct nabla_timespec *time);
    const char *command_line;
    const struct nabla_manifest *manifest;
    uint64_t heap_start;
    uint64_t heap_size;
    uint64_t stack_start;
    uint64_t stack_size;
};

/* What the tender passed to the entry point. */
const struct nabla_boot_info *solo5_nabla_boot_info(void);

#ifdef __cplusplus
}
#endif

#endif
