/* Acquires a device of each kind, moves some sectors, and sends the first frame that arrives back. */
#include "console.h"
#include <solo5_nabla.h>

int solo5_app_main(const struct solo5_start_info *info)
{
    uint8_t *buffer = (uint8_t *)info->heap_start + 1;
    solo5_handle_t net, disk, again;
    struct solo5_net_info net_info;
    struct solo5_block_info disk_info;
    EXPECT(solo5_net_acquire("storage", &net, &net_info) == SOLO5_R_EINVAL);
    EXPECT(solo5_block_acquire("stor", &disk, &disk_info) == SOLO5_R_EINVAL);
    EXPECT(solo5_block_acquire("storage0", &disk, &disk_info) == SOLO5_R_EINVAL);
    EXPECT(solo5_net_acquire("service", &net, &net_info) == SOLO5_R_OK && net == 1);
    EXPECT(solo5_block_acquire("storage", &disk, &disk_info) == SOLO5_R_OK && disk == 2);
    EXPECT(solo5_block_acquire("storage", &again, &disk_info) == SOLO5_R_OK && again == disk);
    report("mtu", net_info.mtu);
    report("mac", net_info.mac_address[5]);
    report("capacity", disk_info.capacity);
    report("sector", disk_info.block_size);

    size_t size = 3 * disk_info.block_size;
    EXPECT(solo5_block_read(disk, 0, buffer, size) == SOLO5_R_OK);
    EXPECT(solo5_block_write(disk, disk_info.capacity - size, buffer, size) == SOLO5_R_OK);
    EXPECT(solo5_block_flush(disk) == SOLO5_R_OK);
    EXPECT(solo5_block_read(disk, disk_info.capacity, buffer, size) == SOLO5_R_EINVAL);
    EXPECT(solo5_block_flush(net) == SOLO5_R_EINVAL);

    solo5_handle_set_t ready;
    EXPECT(solo5_net_read(net, buffer, net_info.mtu + SOLO5_NET_HLEN, &size) == SOLO5_R_AGAIN);
    print("waiting\n");
    solo5_yield(UINT64_MAX, &ready);
    EXPECT(ready == 1u << net);
    EXPECT(solo5_net_read(net, buffer, net_info.mtu + SOLO5_NET_HLEN, &size) == SOLO5_R_OK);
    EXPECT(solo5_net_write(net, buffer, size) == SOLO5_R_OK);
    return SOLO5_EXIT_SUCCESS;
}
