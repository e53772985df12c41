/*
 * Buffers that are lent or moved to a domain. Keys can't change hands once the
 * process is sealed, so the bytes are copied through the exchange, and wiped there.
 */
#include "bindings.h"

static size_t padded(size_t size)
{
    return (size + 15) & -(size_t)16;
}

/* The bytes that the loans and their list take, or SIZE_MAX if that is more than the limit. */
static size_t room_for(const struct solo5_loan *loans, size_t count, size_t limit)
{
    if (count > limit / sizeof *loans)
        return SIZE_MAX;
    size_t total = padded(count * sizeof *loans);
    for (size_t i = 0; i < count; i++) {
        if (loans[i].size > limit - total)
            return SIZE_MAX;
        total += padded(loans[i].size);
    }
    return total;
}

struct solo5_domain_result solo5_domain_lend(const struct solo5_domain_entry *entry, const struct solo5_loan *loans,
                                             size_t count, uint64_t a, uint64_t b)
{
    size_t total = room_for(loans, count, entry->domain->heap_size);
    if (total == SIZE_MAX)
        return (struct solo5_domain_result){.status = SOLO5_DOMAIN_TOO_LARGE};
    struct solo5_loan *copies = (struct solo5_loan *)solo5_domain_table.exchange;
    uint8_t *first = solo5_domain_table.exchange + padded(count * sizeof *loans), *at = first;
    for (size_t i = 0; i < count; at += padded(loans[i++].size)) {
        copies[i].data = at, copies[i].size = loans[i].size, copies[i].kind = loans[i].kind;
        if (loans[i].kind & SOLO5_LOAN_READ)
            __builtin_memcpy(at, loans[i].data, loans[i].size);
        else
            __builtin_memset(at, 0, loans[i].size);
    }

    struct solo5_domain_result result = solo5_domain_call(entry, copies, a, b);

    /* The domain may have rewritten the copies' addresses and sizes. */
    at = first;
    for (size_t i = 0; i < count && result.status == SOLO5_DOMAIN_OK; at += padded(loans[i++].size))
        if (loans[i].kind & SOLO5_LOAN_WRITE)
            __builtin_memcpy(loans[i].data, at, loans[i].size);
    __builtin_memset(solo5_domain_table.exchange, 0, total);
    return result;
}

struct solo5_domain_result solo5_domain_retry(unsigned retries, const struct solo5_domain_entry *entry,
                                              const struct solo5_loan *loans, size_t count, uint64_t a, uint64_t b)
{
    if (!entry->domain->rights)
        solo5_domain_restart(entry->domain);
    for (;;) {
        struct solo5_domain_result result = solo5_domain_lend(entry, loans, count, a, b);
        if (result.status != SOLO5_DOMAIN_FAULTED)
            return result;
        solo5_domain_restart(entry->domain);
        if (retries-- == 0)
            return result;
    }
}

/* Runs inside. */
static void *adopt(const void *data, size_t size)
{
    void *copy = solo5_domain_malloc(size);
    return copy ? __builtin_memcpy(copy, data, size) : NULL;
}

struct solo5_domain_result solo5_domain_move(struct solo5_domain *domain, void *data, size_t size)
{
    if (!domain->rights)
        return (struct solo5_domain_result){.status = SOLO5_DOMAIN_STOPPED};
    if (size > domain->heap_size)
        return (struct solo5_domain_result){.status = SOLO5_DOMAIN_TOO_LARGE};
    uint8_t *copy = __builtin_memcpy(solo5_domain_table.exchange, data, size);
    uint64_t address = nabla_run_inside(domain, (void (*)(void))adopt, (uintptr_t)copy, size);
    __builtin_memset(copy, 0, size);
    if (!address)
        return (struct solo5_domain_result){.status = domain->rights ? SOLO5_DOMAIN_TOO_LARGE : SOLO5_DOMAIN_FAULTED};
    __builtin_memset(data, 0, size);
    return (struct solo5_domain_result){SOLO5_DOMAIN_OK, address};
}
