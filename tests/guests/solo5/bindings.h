/*
 * Small bindings of our own for Solo5's spt and hvt ABIs, so that those are
 * tested without Solo5. Solo5's own tenders run the images too. The build sets
 * TARGET and VERSION.
 */
#ifndef BINDINGS_H
#define BINDINGS_H

#include <solo5.h>
#include <solo5_nabla_abi.h>

extern const struct nabla_manifest *manifest;

/* Null unless the handle names a device of that kind. */
const struct nabla_device *find_device(solo5_handle_t handle, uint32_t kind);

__attribute__((noreturn)) void run_application(const char *command_line, uint64_t memory_end);

#endif
