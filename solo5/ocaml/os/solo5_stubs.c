/* The externals of Time, Main and Block. */
#include "stubs.h"

value nabla_now(value unit)
{
    (void)unit;
    return Val_long(solo5_clock_monotonic());
}

value nabla_yield(value deadline)
{
    solo5_yield(Long_val(deadline), NULL);
    return Val_unit;
}

value nabla_block_acquire(value name)
{
    CAMLparam1(name);
    CAMLlocal2(info, device);
    solo5_handle_t handle;
    struct solo5_block_info block;
    if (solo5_block_acquire(String_val(name), &handle, &block) != SOLO5_R_OK)
        CAMLreturn(Val_none);
    info = caml_alloc_tuple(2);
    Store_field(info, 0, Val_long(block.block_size));
    Store_field(info, 1, Val_long(block.capacity / block.block_size));
    device = caml_alloc_tuple(2);
    Store_field(device, 0, Val_long(handle));
    Store_field(device, 1, info);
    CAMLreturn(caml_alloc_some(device));
}

value nabla_block_read(value handle, value offset, value buffer)
{
    return Val_int(solo5_block_read(Long_val(handle), Long_val(offset), bytes_of(buffer), size_of(buffer)));
}

value nabla_block_write(value handle, value offset, value buffer)
{
    return Val_int(solo5_block_write(Long_val(handle), Long_val(offset), bytes_of(buffer), size_of(buffer)));
}

value nabla_block_flush(value handle)
{
    return Val_int(solo5_block_flush(Long_val(handle)));
}
