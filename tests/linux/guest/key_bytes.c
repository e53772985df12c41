/* Code that holds the bytes of wrpkru and xrstor by accident, in each way that the library OS rewrites, and in a constant. */
#include "../check.h"

/* The distance 0x28ae0f is stored as 0f ae 28 00, which reads as `xrstor [rax]`. */
__asm__(".text\n"
        ".fill 300, 1, 0x90\n"
        "by_call: call 1f; ret\n"
        "by_operand: mov 2f(%rip), %eax; ret\n"
        "by_constant: mov $0xef010f, %eax; ret\n"
        "by_neighbours: push %rbp; mov $3, %ebp; mov $4, %edi; mov $1, %eax\n"
        "    rol $15, %eax; add %ebp, %edi; add %edi, %eax; pop %rbp; ret\n"
        ".org by_call + 5 + 0x28ae0f, 0x90\n"
        "1: mov $11, %eax; ret\n"
        ".org by_operand + 6 + 0x29ae0f, 0x90\n"
        "2: .long 22\n");
int by_call(void), by_operand(void), by_constant(void), by_neighbours(void);

int main(void)
{
    SHOW(by_call());
    SHOW(by_operand());
    SHOW(by_constant());
    SHOW(by_neighbours());
}
