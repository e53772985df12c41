/* The externals of Tcp, on native/src/tcp.rs. */
#include "stubs.h"

void *native_tcp_start(const char *device, uint16_t port, const char *options, char **report);
void native_tcp_free_report(char *report);
bool native_tcp_receive(void *server);
uint64_t native_tcp_transmit(void *server);
void *native_tcp_accept(void *server);
intptr_t native_tcp_read(void *server, void *connection, uint8_t *to, size_t room);
intptr_t native_tcp_write(void *server, void *connection, const uint8_t *from, size_t size);
void native_tcp_close(void *server, void *connection, bool abort);

/* As an integer, a pointer is of no interest to the collector. */
static value option_of(void *pointer)
{
    return pointer ? caml_alloc_some(Val_long((intptr_t)pointer)) : Val_none;
}

static void *pointer_of(value integer)
{
    return (void *)Long_val(integer);
}

value nabla_tcp_start(value device, value port, value options)
{
    CAMLparam3(device, port, options);
    CAMLlocal3(server, text, pair);
    char *report;
    server = option_of(native_tcp_start(String_val(device), Long_val(port), String_val(options), &report));
    text = caml_copy_string(report);
    native_tcp_free_report(report);
    pair = caml_alloc_tuple(2);
    Store_field(pair, 0, server);
    Store_field(pair, 1, text);
    CAMLreturn(pair);
}

value nabla_tcp_receive(value server)
{
    return Val_bool(native_tcp_receive(pointer_of(server)));
}

value nabla_tcp_transmit(value server)
{
    uint64_t deadline = native_tcp_transmit(pointer_of(server));
    return Val_long(deadline < Max_long ? deadline : Max_long);
}

value nabla_tcp_accept(value server)
{
    return option_of(native_tcp_accept(pointer_of(server)));
}

value nabla_tcp_read(value server, value connection, value buffer)
{
    return Val_long(native_tcp_read(pointer_of(server), pointer_of(connection), bytes_of(buffer), size_of(buffer)));
}

value nabla_tcp_write(value server, value connection, value buffer)
{
    return Val_long(native_tcp_write(pointer_of(server), pointer_of(connection), bytes_of(buffer), size_of(buffer)));
}

value nabla_tcp_close(value server, value connection, value abort)
{
    native_tcp_close(pointer_of(server), pointer_of(connection), Bool_val(abort));
    return Val_unit;
}
