/* Greets whoever is named on the command line, or the world. */
#include <solo5.h>

static char *append(char *end, const char *text)
{
    while (*text)
        *end++ = *text++;
    return end;
}

int solo5_app_main(const struct solo5_start_info *info)
{
    /* A command line is shorter than 8192 bytes. */
    char line[sizeof "Hello, !\n" + 8192];
    char *end = append(line, "Hello, ");
    end = append(end, *info->cmdline ? info->cmdline : "world");
    end = append(end, "!\n");
    solo5_console_write(line, (size_t)(end - line));
    return SOLO5_EXIT_SUCCESS;
}
