/* The console, and the little that the bindings themselves say on it. */
#include "bindings.h"

/* A message is collected here, so that it costs one write. */
struct message {
    char text[256];
    size_t length;
};

static bool verbose;

void solo5_console_write(const char *buf, size_t size)
{
    hypercall(NABLA_CONSOLE_WRITE, (uintptr_t)buf, size, 0, 0);
}

static void add_text(struct message *message, const char *text)
{
    while (*text && message->length < sizeof message->text)
        message->text[message->length++] = *text++;
}

static void add_address(struct message *message, const char *label, uint64_t address)
{
    char digits[] = "0x000000000000";
    for (size_t i = sizeof digits - 2; i >= 2; i--, address >>= 4)
        digits[i] = "0123456789abcdef"[address & 15];
    add_text(message, label);
    add_text(message, digits);
}

/* If *line begins with the whole word, moves it on to the next word. */
static bool take_word(const char **line, const char *word)
{
    const char *rest = *line;
    while (*word)
        if (*rest++ != *word++)
            return false;
    if (*rest != ' ' && *rest != '\0')
        return false;
    while (*rest == ' ')
        rest++;
    *line = rest;
    return true;
}

const char *nabla_take_options(const char *line)
{
    for (;;) {
        if (take_word(&line, "--solo5:info") || take_word(&line, "--solo5:debug"))
            verbose = true;
        else if (take_word(&line, "--solo5:quiet") || take_word(&line, "--solo5:error") ||
                 take_word(&line, "--solo5:warn"))
            verbose = false;
        else
            return line;
    }
}

void nabla_print_banner(void)
{
    if (!verbose)
        return;
    struct message message = {.length = 0};
    add_address(&message, "Solo5: nabla bindings\nSolo5: image ", nabla_image_start());
    add_address(&message, "\nSolo5: heap  ", nabla_boot->heap_start);
    add_address(&message, " to ", nabla_boot->heap_start + nabla_boot->heap_size);
    add_address(&message, "\nSolo5: stack ", nabla_boot->stack_start);
    add_address(&message, " to ", nabla_boot->stack_start + nabla_boot->stack_size);
    add_text(&message, "\n");
    solo5_console_write(message.text, message.length);
}

void nabla_abort(const char *reason)
{
    /* No initialiser: that could call memset(), and the image may not be relocated. */
    struct message message;
    message.length = 0;
    add_text(&message, "Solo5: ABORT: ");
    add_text(&message, reason);
    add_text(&message, "\n");
    solo5_console_write(message.text, message.length);
    solo5_exit(SOLO5_EXIT_ABORT);
}
