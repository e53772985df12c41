/* A domain's life: its start, its end at a fault, and its restart. Only the domain can reach its memory to do these. */
#include "bindings.h"

__attribute__((section(".solo5.domain_table"))) struct solo5_domain_table solo5_domain_table = {.version = 1};

/* The linker defines these. */
#pragma GCC visibility push(hidden)
extern struct solo5_domain __solo5_domains_start[], __solo5_domains_end[];
#pragma GCC visibility pop

#define FOR_EACH_DOMAIN(it) for (struct solo5_domain *it = __solo5_domains_start; it != __solo5_domains_end; it++)

uint64_t nabla_run_inside(struct solo5_domain *domain, void (*function)(void), uint64_t a, uint64_t b)
{
    __attribute__((section(".solo5.entries"))) static struct solo5_domain_entry entry;
    entry = (struct solo5_domain_entry){function, domain};
    return solo5_domain_call(&entry, a, b).value;
}

static char *data_of(struct solo5_domain *domain)
{
    return (char *)((uintptr_t)domain + domain->data_start);
}

static size_t data_size(const struct solo5_domain *domain)
{
    return domain->data_end - domain->data_start;
}

/* Runs inside, and relies on nothing that the domain could have written. */
static void load_data(struct solo5_domain *domain, uintptr_t tls)
{
    char *data = data_of(domain);
    __builtin_memcpy(data, (const void *)domain->placement.template_data, data_size(domain));
    nabla_relocate_range((uintptr_t)data, (uintptr_t)data + data_size(domain));
    solo5_tls_init(tls);
}

static void start(struct solo5_domain *domain)
{
    /* Thread-local variables take the top of the stack. */
    if (solo5_tls_size() > domain->stack_size / 2)
        nabla_abort("a domain's stack is too small for the image's thread-local variables");
    uintptr_t tls = (domain->placement.stack + domain->stack_size - solo5_tls_size()) & -(uintptr_t)16;
    domain->stack_top = tls;
    domain->thread_pointer = solo5_tls_tp_offset(tls);
    domain->rights = domain->placement.rights;
    nabla_run_inside(domain, (void (*)(void))load_data, (uintptr_t)domain, tls);
}

static void stop(struct solo5_domain *domain)
{
    void (*wipe)(void) = (void (*)(void))nabla_wipe;
    domain->rights = domain->placement.rights;
    nabla_run_inside(domain, wipe, (uintptr_t)data_of(domain), data_size(domain));
    nabla_run_inside(domain, wipe, domain->placement.heap, domain->heap_size);
    nabla_run_inside(domain, wipe, domain->placement.stack, domain->stack_size);
    nabla_wipe(solo5_domain_table.exchange, solo5_domain_table.exchange_size);
    domain->rights = 0;
}

void nabla_start_domains(void)
{
    FOR_EACH_DOMAIN(domain) {
        if (!solo5_domain_table.gate)
            nabla_abort("this tender doesn't know protection domains; install a newer solo5-nabla");
        start(domain);
    }
}

void solo5_domain_restart(struct solo5_domain *domain)
{
    if (domain->rights)
        stop(domain);
    start(domain);
}

/* A domain can make the gate say anything, so the reason is worked out from what it can't write. */
enum solo5_domain_status solo5_domain_failed(const struct solo5_domain_entry *entry)
{
    static bool stopping;
    if ((uintptr_t)entry >= (uintptr_t)&solo5_domain_table)
        return SOLO5_DOMAIN_UNDECLARED;
    struct solo5_domain *domain = entry->domain;
    if (!domain->rights)
        return SOLO5_DOMAIN_STOPPED;
    if (stopping)
        nabla_abort("a domain faulted while it was being emptied");
    stopping = true;
    domain->faults++;
    stop(domain);
    stopping = false;
    return SOLO5_DOMAIN_FAULTED;
}

struct solo5_domain *solo5_domain_current(void)
{
    uintptr_t here = (uintptr_t)__builtin_frame_address(0);
    FOR_EACH_DOMAIN(domain)
        if (here >= domain->placement.stack && here < domain->placement.heap + domain->heap_size)
            return domain;
    return NULL;
}
