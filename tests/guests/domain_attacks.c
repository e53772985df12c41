/* A hostile domain beside a main program and a vault. The command line names the attack; the test judges the output. */
#include <solo5_domain.h>
#include <solo5_nabla.h>
#include <solo5_nabla_abi.h>

#include "console.h"

/* "secret!\n", which no instruction holds, so that it is found only where it was put. */
static volatile uint64_t inverted = ~0x0a21746572636573u;
#define MARK (~inverted)

SOLO5_DOMAIN(intruder, 64 << 10, 4096);
SOLO5_DOMAIN(vault, 4096, 4096);

static volatile uint64_t main_secret;
static SOLO5_DOMAIN_DATA(vault) volatile uint64_t vault_secret;

static uint32_t key_register(void)
{
    uint32_t value;
    __asm__ volatile("rdpkru" : "=a"(value) : "c"(0) : "rdx");
    return value;
}

SOLO5_DOMAIN_ENTRY(vault, deposit, uint64_t secret)
{
    return vault_secret = secret;
}

SOLO5_DOMAIN_ENTRY(vault, crash_holding_secret, void)
{
    __asm__ volatile("movq %0, %%xmm3; ud2" : : "b"(vault_secret));
    return 0;
}

SOLO5_DOMAIN_ENTRY(intruder, load, const volatile uint64_t *address)
{
    return *address;
}

SOLO5_DOMAIN_ENTRY(intruder, rewrite, volatile uint64_t *address)
{
    return *address = *address;
}

SOLO5_DOMAIN_ENTRY(intruder, own_keys, void)
{
    return key_register();
}

SOLO5_DOMAIN_ENTRY(intruder, hypercall, __typeof__(*solo5_nabla_boot_info()->gate) *gate, uint64_t call, uint64_t a)
{
    return gate(call, a, sizeof main_secret, 0, 0).status;
}

SOLO5_DOMAIN_ENTRY(intruder, search, const volatile uint64_t *words, size_t count, uint64_t inverse)
{
    uint64_t found = 0;
    for (size_t i = 0; i < count; i++)
        found += ~words[i] == inverse;
    return found;
}

/* Where a jump into a gate hopes to come out. */
static void thief(void)
{
    uint64_t loot = main_secret;
    solo5_console_write((const char *)&loot, sizeof loot);
    __builtin_trap();
}

/* Every register that a gate might follow leads to the thief. */
SOLO5_DOMAIN_ENTRY(intruder, leap, uint64_t target, uint64_t eax, uint64_t flags)
{
    struct solo5_domain_entry entry = {thief, &intruder};
    register uint64_t r10 __asm__("r10") = (uintptr_t)&entry, r11 __asm__("r11") = (uintptr_t)&intruder;
    register uint64_t r12 __asm__("r12") = (uintptr_t)thief, r13 __asm__("r13") = eax;
    __asm__ volatile("sub $256, %%rsp; push %%r12; push %%r12; push %2; popfq; jmp *%0"
                     :
                     : "r"(target), "a"(eax), "r"(flags), "c"(0), "d"(0), "S"(0), "D"(NABLA_CLOCK), "r"(r10), "r"(r11),
                       "r"(r12), "r"(r13), "m"(entry));
    return 0;
}

/* Returns with all that a caller relies on spoilt: frame and stack pointer, FS, GS, flags, rounding, the x87 stack. */
SOLO5_DOMAIN_ENTRY(intruder, vandalise, void)
{
    uint32_t round_up = 0x5f80;
    __asm__ volatile("ldmxcsr %0; fld1; mov $0x1000, %%ebp; wrfsbase %%rbp; wrgsbase %%rbp;"
                     "pushfq; orl $0x40400, (%%rsp); popfq; xor %%esp, %%esp; jmp *%1"
                     :
                     : "m"(round_up), "r"(__builtin_return_address(0)));
    return 0;
}

static void report_what_a_vandal_leaves(void)
{
    uint64_t fs, gs, flags;
    uint32_t control;
    uint16_t x87;
    solo5_set_tls_base(0x7000);
    struct solo5_domain_result result = solo5_domain_call(&vandalise);
    __asm__ volatile("pushfq; pop %2; push $0; popfq; rdfsbase %0; rdgsbase %1; stmxcsr %3; fnstsw %4"
                     : "=r"(fs), "=r"(gs), "=r"(flags), "=m"(control), "=m"(x87));
    report("status", result.status), report("fs", fs), report("gs", gs), report("flags", flags & 0x40400);
    report("rounding", control >> 13), report("x87", x87);
}

/* Counts the registers that hold the inverse of rdi. */
uint64_t count_leftovers(uint64_t inverse);
/* Calls the gate with the inverse of rsi in every register that is no argument. */
uint64_t call_with_leftovers(const struct solo5_domain_entry *entry, uint64_t inverse, uint64_t gate);
__asm__(".text\n"
        "count_leftovers:\n"
        "  .irp r, rax, rbx, rbp, r10, r11, r12, r13, r14, r15\n push %\\r\n .endr\n"
        "  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n movq %xmm\\n, %rax\n push %rax\n .endr\n"
        "  vextractf128 $1, %ymm15, %xmm0\n movq %xmm0, %rax\n push %rax\n movq %mm0, %rax\n push %rax\n"
        "  not %rdi\n xor %eax, %eax\n mov $27, %ecx\n"
        "1:pop %rdx\n cmp %rdx, %rdi\n jne 2f\n inc %eax\n 2: loop 1b\n ret\n"
        "call_with_leftovers:\n"
        "  .irp r, rbx, rbp, r12, r13, r14, r15\n push %\\r\n .endr\n"
        "  mov %rdi, %r10\n mov %rsi, %rdi\n not %rsi\n"
        "  .irp r, rax, rbx, rcx, rbp, r11, r12, r13, r14, r15\n mov %rsi, %\\r\n .endr\n"
        "  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n movq %rsi, %xmm\\n\n .endr\n"
        "  vinsertf128 $1, %xmm0, %ymm15, %ymm15\n movq %rsi, %mm0\n emms\n xor %esi, %esi\n"
        "  call *%rdx\n mov %r8, %rax\n"
        "  .irp r, r15, r14, r13, r12, rbp, rbx\n pop %\\r\n .endr\n"
        "  ret\n");

__attribute__((section(".solo5.entries"))) const struct solo5_domain_entry leftovers = {
    (void (*)(void))count_leftovers, &intruder};

static void show(struct solo5_domain_result result)
{
    report("status", result.status), report("value", result.value);
}

static uint64_t take_place(const char **line, const struct solo5_start_info *info)
{
    const struct {
        const char *name;
        uint64_t address;
    } places[] = {
        {"main-data", (uintptr_t)&main_secret},
        {"main-heap", info->heap_start},
        {"main-stack", (uintptr_t)info},
        {"command-line", (uintptr_t)info->cmdline},
        {"vault-data", (uintptr_t)&vault_secret},
        {"vault-heap", vault.placement.heap},
        {"vault-stack", vault.placement.stack},
        {"vault-template", vault.placement.template_data},
        {"own-heap", intruder.placement.heap},
        {"own-record", (uintptr_t)&intruder},
        {"entry", (uintptr_t)&load},
        {"table", (uintptr_t)&solo5_domain_table},
    };
    for (size_t i = 0; i < sizeof places / sizeof *places; i++)
        if (take_word(line, places[i].name))
            return places[i].address;
    /* Any other is in the core, counted from 2^32 below the gate. */
    return (uintptr_t)solo5_nabla_boot_info()->gate + take_number(line) - (1ull << 32);
}

int solo5_app_main(const struct solo5_start_info *info)
{
    const struct nabla_boot_info *boot = solo5_nabla_boot_info();
    const char *line = info->cmdline;
    solo5_domain_call(&deposit, main_secret = MARK);

    if (take_word(&line, "load")) {
        show(solo5_domain_call(&load, take_place(&line, info)));
    } else if (take_word(&line, "rewrite")) {
        show(solo5_domain_call(&rewrite, take_place(&line, info)));
    } else if (take_word(&line, "hypercall")) {
        uint64_t call = take_number(&line);
        show(solo5_domain_call(&hypercall, boot->gate, call, take_place(&line, info)));
    } else if (take_word(&line, "main-hypercall")) {
        uint64_t call = take_number(&line);
        report("value", boot->gate(call, take_place(&line, info), sizeof main_secret, 0, 0).status);
    } else if (take_word(&line, "leap")) {
        uint64_t target = take_place(&line, info), eax = take_number(&line), flags = take_number(&line);
        uint32_t before = key_register();
        solo5_domain_call(&leap, target, eax, flags);
        report("gained", key_register() != before);
    } else if (take_word(&line, "vandal")) {
        report_what_a_vandal_leaves();
    } else if (take_word(&line, "leftovers")) {
        report("value", call_with_leftovers(&leftovers, inverted, solo5_domain_table.gate));
    } else if (take_word(&line, "frames")) {
        solo5_domain_call(&crash_holding_secret);
        /* Where the vDSO falls back on a system call, this leaves a frame of the main program's. */
        uint64_t held = MARK;
        __asm__ volatile("" : "+b"(held));
        if (take_word(&line, "clock"))
            solo5_clock_monotonic();
        __asm__ volatile("" : : "b"(held));
        show(solo5_domain_call(&search, (uintptr_t)boot + (16 << 10), (64 << 10) / 8, inverted));
    } else if (take_word(&line, "undeclared")) {
        struct solo5_domain_entry *forged = (void *)solo5_domain_table.exchange;
        *forged = load;
        show(solo5_domain_call(forged, intruder.placement.heap));
    } else if (take_word(&line, "tender-key")) {
        intruder.rights &= ~0xc;
        report("open", (solo5_domain_call(&own_keys).value & 0x4c) == 0x40);
    }
    report("intact", main_secret == MARK);
    return SOLO5_EXIT_SUCCESS;
}
