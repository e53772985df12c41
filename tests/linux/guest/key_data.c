/* Holds the bytes of wrpkru and xrstor as data, which the test links into the code's segment. */
#include "../check.h"

#ifndef PADDING
#define PADDING 8192
#endif

static const struct {
    char before[PADDING];
    /* As code, these would be `rol $15, %eax; add %ebp, %edi`, which the library OS rewrites. */
    unsigned char bytes[8];
    char after[PADDING];
} table = {.bytes = {0xc1, 0xc0, 0x0f, 0x01, 0xef, 0x0f, 0xae, 0x28}};

int main(void)
{
    for (int i = 0; i < 8; i++)
        SHOW(((const volatile unsigned char *)table.bytes)[i]);
}
