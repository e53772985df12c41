/* Makes as many null hypercalls as its argument says: each removes a trap handler that isn't there. */
#include <solo5_nabla_abi.h>

#include "../../tests/guests/console.h"

int solo5_app_main(const struct solo5_start_info *info)
{
    const struct nabla_boot_info *boot = solo5_nabla_boot_info();
    const char *line = info->cmdline;
    for (uint64_t calls = take_number(&line); calls > 0; calls--)
        EXPECT(boot->gate(NABLA_SET_TRAP_HANDLER, 0, 0, 0, 0).status == SOLO5_R_OK);
    return SOLO5_EXIT_SUCCESS;
}
