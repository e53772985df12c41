/* From solo5_app_main() to the OCaml runtime. */
#include <locale.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

void caml_startup(char **argv);

/* musl keeps errno and the locale in a descriptor of 200 bytes at the thread pointer. It may start as zeroes. */
enum { THREAD_DESCRIPTOR_ROOM = 512 };

solo5_time_t shim_start_time;

/* Nothing that touches errno, or was compiled with Linux's stack protector, can run before this. */
static void start_thread(void)
{
    size_t size = solo5_tls_size() + THREAD_DESCRIPTOR_ROOM;
    void *block = native_allocate(size, 16, true);
    if (solo5_tls_init((uintptr_t)block) != SOLO5_R_OK ||
        solo5_set_tls_base(solo5_tls_tp_offset((uintptr_t)block)) != SOLO5_R_OK)
        solo5_abort();
    uselocale(LC_GLOBAL_LOCALE);
}

static void run_constructors(void)
{
    extern void (*const __init_array_start[])(void) __attribute__((weak));
    extern void (*const __init_array_end[])(void) __attribute__((weak));
    for (void (*const *constructor)(void) = __init_array_start; constructor < __init_array_end; constructor++)
        (*constructor)();
}

/* Splits at spaces. As in MirageOS, double quotes or a backslash keep a space in a word. */
static char **split_words(const char *line)
{
    char **words = calloc(strlen(line) / 2 + 3, sizeof *words);
    char *text = malloc(strlen(line) + 1);
    if (!words || !text)
        solo5_abort();

    char **word = words;
    *word++ = "unikernel";
    while (*(line += strspn(line, " "))) {
        *word++ = text;
        for (bool quoted = false; *line && (quoted || *line != ' '); line++) {
            if (*line == '"')
                quoted = !quoted;
            else
                *text++ = *line == '\\' && line[1] ? *++line : *line;
        }
        *text++ = '\0';
    }
    return words;
}

int solo5_app_main(const struct solo5_start_info *info)
{
    shim_start_time = solo5_clock_monotonic();
    native_give_heap(info->heap_start, info->heap_size);
    start_thread();
    run_constructors();
    caml_startup(split_words(info->cmdline));
    exit(EXIT_SUCCESS);
}
