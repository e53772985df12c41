#include "../console.h"
#include <solo5_nabla.h>

__typeof__(solo5_block_submit) __real_solo5_block_submit;

solo5_result_t __wrap_solo5_block_submit(solo5_handle_t handle, const struct solo5_block_request *requests,
                                         size_t count, size_t *taken)
{
    report("batch", count);
    return __real_solo5_block_submit(handle, requests, count, taken);
}
