/*
 * For configure scripts, whose probes have a main() and no manifest. Every
 * symbol resolves, but the result has no ABI note, so no tender runs it.
 */
#include "solo5.h"

__attribute__((weak)) int solo5_app_main(const struct solo5_start_info *info)
{
    (void)info;
    solo5_abort();
}
