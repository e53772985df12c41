/* Makes as many null domain calls as its argument says, for whoever counts their instructions. */
#include <solo5_domain.h>

#include "console.h"

SOLO5_DOMAIN(idle, 4096, 4096);

SOLO5_DOMAIN_ENTRY(idle, nothing, void)
{
    return 0;
}

int solo5_app_main(const struct solo5_start_info *info)
{
    const char *line = info->cmdline;
    for (uint64_t calls = take_number(&line); calls > 0; calls--)
        EXPECT(solo5_domain_call(&nothing).status == SOLO5_DOMAIN_OK);
    return SOLO5_EXIT_SUCCESS;
}
