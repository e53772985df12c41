/* Network and block devices. The tender checks every argument, so these don't. */
#include "bindings.h"

static bool same_name(const char *a, const char *b)
{
    while (*a && *a == *b)
        a++, b++;
    return *a == *b;
}

static const struct nabla_device *find_device(const char *name, enum nabla_device_kind kind, solo5_handle_t *handle)
{
    const struct nabla_manifest *manifest = nabla_boot->manifest;
    for (uint32_t i = 1; i < manifest->entries; i++) {
        const struct nabla_device *device = &manifest->devices[i];
        if (device->kind == kind && same_name(device->name, name)) {
            *handle = i;
            return device;
        }
    }
    return NULL;
}

solo5_result_t solo5_net_acquire(const char *name, solo5_handle_t *handle, struct solo5_net_info *info)
{
    const struct nabla_device *device = find_device(name, NABLA_DEVICE_NET, handle);
    if (!device)
        return SOLO5_R_EINVAL;
    __builtin_memcpy(info->mac_address, device->properties.net.mac, SOLO5_NET_ALEN);
    info->mtu = device->properties.net.mtu;
    return SOLO5_R_OK;
}

solo5_result_t solo5_net_write(solo5_handle_t handle, const uint8_t *buf, size_t size)
{
    return hypercall(NABLA_NET_WRITE, handle, (uintptr_t)buf, size, 0).status;
}

solo5_result_t solo5_net_read(solo5_handle_t handle, uint8_t *buf, size_t size, size_t *read_size)
{
    struct nabla_reply reply = hypercall(NABLA_NET_READ, handle, (uintptr_t)buf, size, 0);
    if (reply.status == SOLO5_R_OK)
        *read_size = reply.value;
    return reply.status;
}

solo5_result_t solo5_block_acquire(const char *name, solo5_handle_t *handle, struct solo5_block_info *info)
{
    const struct nabla_device *device = find_device(name, NABLA_DEVICE_BLOCK, handle);
    if (!device)
        return SOLO5_R_EINVAL;
    info->capacity = device->properties.block.capacity;
    info->block_size = device->properties.block.block_size;
    return SOLO5_R_OK;
}

solo5_result_t solo5_block_write(solo5_handle_t handle, solo5_off_t offset, const uint8_t *buf, size_t size)
{
    return hypercall(NABLA_BLOCK_WRITE, handle, offset, (uintptr_t)buf, size).status;
}

solo5_result_t solo5_block_read(solo5_handle_t handle, solo5_off_t offset, uint8_t *buf, size_t size)
{
    return hypercall(NABLA_BLOCK_READ, handle, offset, (uintptr_t)buf, size).status;
}

solo5_result_t solo5_block_flush(solo5_handle_t handle)
{
    return hypercall(NABLA_BLOCK_FLUSH, handle, 0, 0, 0).status;
}

solo5_result_t solo5_block_submit(solo5_handle_t handle, const struct solo5_block_request *requests, size_t count,
                                  size_t *taken)
{
    struct nabla_reply reply = hypercall(NABLA_BLOCK_SUBMIT, handle, (uintptr_t)requests, count, 0);
    *taken = reply.value;
    return reply.status;
}

solo5_result_t solo5_block_collect(solo5_handle_t handle, struct solo5_block_completion *completions, size_t room,
                                   size_t *collected)
{
    struct nabla_reply reply = hypercall(NABLA_BLOCK_COLLECT, handle, (uintptr_t)completions, room, 0);
    *collected = reply.status == SOLO5_R_OK ? reply.value : 0;
    return reply.status;
}
