/* Dies in the way that its command line names. */
#include "console.h"

static const char constant[] = "\xc3";
static char variable[] = "\xc3";

/* Not static, so that the compiler keeps it whole. */
__attribute__((noinline)) void store(volatile char *address)
{
    *address = 1; /* the line of the fault */
}

static __attribute__((noinline)) void call(uintptr_t address)
{
    ((void (*)(void))address)();
}

static __attribute__((noinline)) uint64_t recurse(uint64_t depth, size_t frame)
{
    volatile char *room = __builtin_alloca(frame);
    room[0] = 1;
    return depth ? recurse(depth - 1, frame) + (uint64_t)room[0] : 0;
}

int solo5_app_main(const struct solo5_start_info *start)
{
    const char *line = start->cmdline;
    if (take_word(&line, "odd-flags"))
        __asm__ volatile("pushf; orl $0x40400, (%%rsp); popf; movb $1, 8" : : : "memory");

    if (take_word(&line, "write"))
        store((char *)take_number(&line));
    else if (take_word(&line, "read"))
        (void)*(volatile char *)take_number(&line);
    else if (take_word(&line, "write-code"))
        store((char *)(uintptr_t)store);
    else if (take_word(&line, "write-constant"))
        store((char *)(uintptr_t)constant);
    else if (take_word(&line, "write-past-heap"))
        store((char *)start->heap_start + start->heap_size);
    else if (take_word(&line, "run-constant"))
        call((uintptr_t)constant);
    else if (take_word(&line, "run-data"))
        call((uintptr_t)variable);
    else if (take_word(&line, "run-heap"))
        *(volatile char *)start->heap_start = constant[0], call(start->heap_start);
    else if (take_word(&line, "recurse")) {
        uint64_t depth = take_number(&line);
        recurse(depth, take_number(&line));
    } else if (take_word(&line, "illegal"))
        __asm__ volatile("ud2");
    else if (take_word(&line, "divide"))
        __asm__ volatile("xor %%ecx, %%ecx; div %%ecx" : : : "rax", "rcx", "rdx");
    else if (take_word(&line, "breakpoint"))
        __asm__ volatile("int3");
    else if (take_word(&line, "privileged"))
        __asm__ volatile("mov $0x1234abcd, %%r13; hlt" : : : "r13");
    else if (take_word(&line, "no-stack"))
        __asm__ volatile("xor %esp, %esp; push %rax");
    else if (take_word(&line, "syscall")) {
        uint64_t number = take_number(&line);
        __asm__ volatile("syscall" : "+a"(number) : "D"(1), "S"(constant), "d"(1) : "rcx", "r11", "memory");
    } else if (take_word(&line, "int80"))
        __asm__ volatile("int $0x80" : : "a"(1), "b"(0));
    else
        return SOLO5_EXIT_FAILURE;
    print("survived\n");
    return SOLO5_EXIT_SUCCESS;
}
