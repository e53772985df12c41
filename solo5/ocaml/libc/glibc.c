/* Debian compiles OCaml and its libraries against glibc, whose headers give some calls other names. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "shim.h"

/* _FORTIFY_SOURCE passes the room that the compiler knows the destination to have. */
static void check_room(size_t size, size_t room)
{
    if (size > room) {
        fputs("a buffer would have been overrun\n", stderr);
        solo5_abort();
    }
}

void *__memcpy_chk(void *to, const void *from, size_t size, size_t room)
{
    check_room(size, room);
    return memcpy(to, from, size);
}

void *__memset_chk(void *to, int byte, size_t size, size_t room)
{
    check_room(size, room);
    return memset(to, byte, size);
}

int __vsnprintf_chk(char *to, size_t size, int level, size_t room, const char *format, va_list arguments)
{
    (void)level;
    check_room(size, room);
    return vsnprintf(to, size, format, arguments);
}

int __snprintf_chk(char *to, size_t size, int level, size_t room, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = __vsnprintf_chk(to, size, level, room, format, arguments);
    va_end(arguments);
    return length;
}

int __vfprintf_chk(FILE *stream, int level, const char *format, va_list arguments)
{
    (void)level;
    return vfprintf(stream, format, arguments);
}

int __fprintf_chk(FILE *stream, int level, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = __vfprintf_chk(stream, level, format, arguments);
    va_end(arguments);
    return length;
}

/* With no signal mask to save, sigsetjmp is setjmp. It must jump there, to save its caller's frame and not its own. */
__attribute__((naked)) void __sigsetjmp(void)
{
    __asm__("jmp setjmp");
}
