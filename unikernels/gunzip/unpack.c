/* Calls zlib with a deliberate bug: it never tells zlib where the output buffer ends. */
#define ZLIB_CONST
#include <limits.h>
#include <zlib.h>

/* Returns how many bytes it wrote, or -1 if the input isn't gzip data. */
long unpack(const unsigned char *input, unsigned size, unsigned char *output)
{
    enum { GZIP_ONLY = 16 };
    z_stream stream = {.next_in = input, .avail_in = size, .next_out = output, .avail_out = UINT_MAX};
    if (inflateInit2(&stream, GZIP_ONLY + MAX_WBITS) != Z_OK)
        return -1;
    int result = inflate(&stream, Z_FINISH);
    inflateEnd(&stream);
    return result == Z_STREAM_END ? (long)stream.total_out : -1;
}
