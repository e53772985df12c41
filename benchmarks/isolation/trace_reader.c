/* Counts the events of the function tracer, of which there are too many for Python.
 *
 *   trace_reader PIPE tasks [TID...]
 *       everything, with those tasks in group 1
 *   trace_reader PIPE calls COUNT GROUPS MARKER OPEN CLOSE SIGNAL
 *       only what lies between the functions OPEN and CLOSE, in a task that has just passed MARKER. A task makes each
 *       call once for each group, in turn. It ends after COUNT calls. SIGNAL starts a handler, whose return is no call.
 *
 * It also ends when its input does. Then it prints the number of calls, and for each function: its group, whether in a
 * soft interrupt, its address, how often it ran, and in which call it first did. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* These layouts are in tracefs: events/header_page, events/header_event and events/ftrace/function/format. */
struct page {
    uint64_t time, commit;
    uint32_t words[1020];
};

struct __attribute__((packed, may_alias)) event {
    uint16_t type;
    uint8_t flags, preemption;
    uint32_t task;
    uint64_t function;
};

enum { PADDING = 29, FUNCTION_EVENT = 1, HARD_INTERRUPT = 0x08 | 0x40, SOFT_INTERRUPT = 0x10 };
enum { SLOTS = 1 << 14, TASKS = 1 << 22, GROUPS = 32 };
enum state { OUTSIDE, MARKED, INSIDE };

static struct {
    uint64_t function, hits, first_call;
} seen[2 * GROUPS][SLOTS];
static struct {
    uint8_t state, group, handlers;
} tasks[TASKS];
static uint64_t calls, wanted_calls = UINT64_MAX, groups = 2, marker, opener, closer, handler;

static void count(unsigned table, uint64_t function)
{
    unsigned first = (function >> 4) % SLOTS, slot = first;
    while (seen[table][slot].function && seen[table][slot].function != function)
        if ((slot = (slot + 1) % SLOTS) == first)
            errx(1, "more than %d functions", SLOTS);
    seen[table][slot].function = function;
    if (!seen[table][slot].hits++)
        seen[table][slot].first_call = calls;
}

static void take(const struct event *event)
{
    bool soft = event->flags & SOFT_INTERRUPT;
    if (event->type != FUNCTION_EVENT || event->flags & HARD_INTERRUPT || (marker && soft))
        return;
    uint8_t *state = &tasks[event->task % TASKS].state, *group = &tasks[event->task % TASKS].group;
    uint8_t *handlers = &tasks[event->task % TASKS].handlers;
    if (*state == OUTSIDE && event->function == marker) {
        *state = MARKED;
    } else if (*state == MARKED && event->function == handler) {
        ++*handlers;
    } else if (*state == MARKED && event->function == opener && *handlers) {
        --*handlers;
    } else if (*state == MARKED && event->function == opener && (*group || calls++ < wanted_calls)) {
        *state = INSIDE;
    } else if (*state == INSIDE && event->function == closer) {
        *state = OUTSIDE;
        *group = (*group + 1) % groups;
    }
    if (!marker || *state == INSIDE)
        count(2 * *group + soft, event->function);
}

static void take_page(const struct page *page)
{
    const uint32_t *word = page->words, *end = word + (page->commit & 0xffff) / 4;
    while (word < end && calls <= wanted_calls) {
        unsigned kind = *word & 31;
        if (kind == PADDING && *word >> 5 == 0)
            return;
        if (kind > 0 && kind < PADDING)
            take((const struct event *)(word + 1));
        word += 1 + (kind == 0 || kind == PADDING ? word[1] / 4 : kind > PADDING ? 1 : kind);
    }
}

int main(int count, char **words)
{
    if (count == 9 && !strcmp(words[2], "calls")) {
        uint64_t *settings[] = {&wanted_calls, &groups, &marker, &opener, &closer, &handler};
        for (int at = 0; at < 6; at++)
            *settings[at] = strtoull(words[3 + at], NULL, 10);
    } else if (count >= 3 && !strcmp(words[2], "tasks")) {
        for (int at = 3; at < count; at++)
            tasks[strtoul(words[at], NULL, 10) % TASKS].group = 1;
    } else {
        errx(1, "the usage is at the top of trace_reader.c");
    }
    if (groups < 1 || groups > GROUPS)
        errx(1, "there can be 1 to %d groups", GROUPS);
    int trace = open(words[1], O_RDONLY | O_NONBLOCK);
    if (trace < 0)
        err(1, "%s", words[1]);

    for (bool last = false; !last && calls <= wanted_calls;) {
        last = poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 50) > 0;
        struct page page;
        ssize_t size = 0;
        while (calls <= wanted_calls && (size = read(trace, &page, sizeof page)) > 0)
            take_page(&page);
        if (size < 0 && errno != EAGAIN)
            err(1, "%s", words[1]);
    }

    printf("%lu\n", calls < wanted_calls ? calls : wanted_calls);
    for (unsigned table = 0; table < 2 * groups; table++)
        for (unsigned slot = 0; slot < SLOTS; slot++)
            if (seen[table][slot].hits)
                printf("%u %u %lu %lu %lu\n", table / 2, table % 2, seen[table][slot].function, seen[table][slot].hits,
                       seen[table][slot].first_call);
    return 0;
}
