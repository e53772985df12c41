/* The lower end of musl's stdout and stderr. */
#include <stdio.h>

#include "shim.h"

/* The start of musl's FILE, which it keeps as glibc's old macros expect it. */
struct stream {
    unsigned flags;
    char *read_position, *read_end;
    int (*close)(FILE *);
    char *write_end, *write_position, *zero, *write_start;
};

/* Writes what is buffered, then `bytes`. */
size_t __stdio_write(struct stream *stream, const char *bytes, size_t size)
{
    if (stream->write_position != stream->write_start)
        solo5_console_write(stream->write_start, stream->write_position - stream->write_start);
    if (size > 0)
        solo5_console_write(bytes, size);
    stream->write_position = stream->write_start;
    return size;
}

ALSO_NAMED(__stdio_write, __stdout_write);

int __stdio_close(FILE *stream)
{
    (void)stream;
    return 0;
}

/* musl's own versions of these can wake another thread. */

int fputc(int character, FILE *stream)
{
    return putc_unlocked(character, stream);
}

ALSO_NAMED(fputc, putc);

int putchar(int character)
{
    return putchar_unlocked(character);
}
