/* What both ABIs share: the note, the start of the application, and the manifest. */
#include "bindings.h"

__attribute__((used, aligned(4), section(".note.solo5.abi"))) static const struct {
    uint32_t owner_size, content_size, type;
    char owner[8];
    uint32_t content[4];
} abi_note = {6, 16, NABLA_ABI_NOTE_TYPE, "Solo5", {TARGET, VERSION}};

/* The bytes of wrpkru. Read-only data may hold anything, though it shares the code's segment. */
__attribute__((used)) static const unsigned char not_code[] = {0x0f, 0x01, 0xef};

const struct nabla_manifest *manifest;

void run_application(const char *command_line, uint64_t memory_end)
{
    extern char _end[];
    struct solo5_start_info start = {command_line, (uintptr_t)_end, memory_end - (uintptr_t)_end};
    solo5_exit(solo5_app_main(&start));
}

void solo5_abort(void)
{
    solo5_exit(SOLO5_EXIT_ABORT);
}

const struct nabla_device *find_device(solo5_handle_t handle, uint32_t kind)
{
    return handle < manifest->entries && manifest->devices[handle].kind == kind ? &manifest->devices[handle] : NULL;
}

static const struct nabla_device *acquire(const char *name, uint32_t kind, solo5_handle_t *handle)
{
    for (*handle = 1; *handle < manifest->entries; ++*handle) {
        const struct nabla_device *device = find_device(*handle, kind);
        for (size_t i = 0; device && device->attached && device->name[i] == name[i]; i++) {
            if (!name[i])
                return device;
        }
    }
    return NULL;
}

solo5_result_t solo5_net_acquire(const char *name, solo5_handle_t *handle, struct solo5_net_info *info)
{
    const struct nabla_device *device = acquire(name, NABLA_DEVICE_NET, handle);
    if (!device)
        return SOLO5_R_EINVAL;
    __builtin_memcpy(info->mac_address, device->properties.net.mac, SOLO5_NET_ALEN);
    info->mtu = device->properties.net.mtu;
    return SOLO5_R_OK;
}

solo5_result_t solo5_block_acquire(const char *name, solo5_handle_t *handle, struct solo5_block_info *info)
{
    const struct nabla_device *device = acquire(name, NABLA_DEVICE_BLOCK, handle);
    if (!device)
        return SOLO5_R_EINVAL;
    *info = (struct solo5_block_info){device->properties.block.capacity, device->properties.block.block_size};
    return SOLO5_R_OK;
}
