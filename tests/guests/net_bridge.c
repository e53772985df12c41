/*
 * Lets a test be the guest on a network. It sends the MAC of `service` on
 * `control`, and then passes every frame between the two.
 */
#include <solo5.h>

int solo5_app_main(const struct solo5_start_info *start)
{
    static uint8_t frame[2048];
    solo5_handle_t ends[2];
    struct solo5_net_info info;

    (void)start;
    if (solo5_net_acquire("control", &ends[0], &info) != SOLO5_R_OK ||
        solo5_net_acquire("service", &ends[1], &info) != SOLO5_R_OK ||
        solo5_net_write(ends[0], info.mac_address, sizeof info.mac_address) != SOLO5_R_OK)
        return SOLO5_EXIT_FAILURE;
    for (;;) {
        solo5_handle_set_t ready;
        solo5_yield(solo5_clock_monotonic() + 1000000000, &ready);
        for (int from = 0; from < 2; from++) {
            size_t length;
            while (solo5_net_read(ends[from], frame, sizeof frame, &length) == SOLO5_R_OK)
                solo5_net_write(ends[!from], frame, length);
        }
    }
}
