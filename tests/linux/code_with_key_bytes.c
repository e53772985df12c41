/*
 * Generated code that holds the bytes of wrpkru (0f 01 ef) and xrstor (0f ae 28) by chance, in each part of an
 * instruction. With keys, a guest runs all of it from translations. Without, it does so in the two shared mappings.
 */
#include "children.h"
#include "faults.h"
#include <ucontext.h>

enum { PAGE = 4096, SIZE = 2 * PAGE, RW = PROT_READ | PROT_WRITE, RWX = RW | PROT_EXEC };

/* Each case gets the address of some words and a count, and returns a number. The list ends with a zero. */
__asm__(".intel_syntax noprefix\n"
        ".section .rodata.cases, \"a\"\n"
        ".globl cases\n"
        "cases:\n"
        ".pushsection .rodata\n"
        "first: .long 0\n"
        ".macro case\n"
        "    ret\n"
        "    .pushsection .rodata; .long 9f - cases; .popsection\n"
        "9:\n"
        ".endm\n"
        ".popsection\n"
        ".set K, 0xef010f; .set X, 0x28ae0f00\n"

        "case; mov eax, K\n"
        "case; mov r9d, X; mov rax, r9\n"
        "case; mov rax, 0x1122ef010f334455\n"
        "case; mov esi, K; mov edi, X; lea rax, [rsi + rdi]\n"
        "case; mov rax, -0x10fef1\n"
        "case; mov eax, 5; add eax, K; xor eax, X; adc rax, K; sub rax, X\n"
        "case; mov esi, 5; mov edi, 6; xor esi, K; or edi, X; and rsi, X + 255; lea rax, [rsi + rdi]\n"
        "case; mov r10d, K; xor eax, eax; cmp r10, K; sete al; test r10d, X; setz ah; test eax, K; adc eax, 0\n"
        "case; mov qword ptr [rdi], K; add qword ptr [rdi], X; lock sub qword ptr [rdi], K; mov rax, [rdi]\n"
        "case; push X; pop rax\n"
        "case; mov esi, 3; imul r11, rsi, K; mov qword ptr [rdi], 2; imul esi, [rdi], X; lea rax, [r11 + rsi]\n"
        /* In displacements. */
        "case; lea r8, [rdi - K]; mov qword ptr [rdi], 7; mov rsi, [r8 + K]; mov rax, rsi\n"
        "case; mov ecx, 1; mov r9, rcx; sub rdi, K + 8; mov dword ptr [rdi + 8 * r9 + K], X; mov eax, [rdi + 8 * rcx + K]\n"
        "case; lea rcx, [rdi + 0x10fef1]; mov dh, 9; mov [rcx - 0x10fef1], dh; movzx eax, byte ptr [rdi]\n"
        "case; lea r10, [rdi - K]; mov qword ptr [rdi], 8; vmovq xmm6, [r10 + K]; vpaddq xmm7, xmm6, [r10 + K]; vmovq rax, xmm7\n"
        "case; lea rax, [rip + 0x28ae0f]; lea rcx, [rip]; sub rax, rcx\n"
        "case; mov rax, fs:[0]; sub rdi, rax; sub rdi, K; mov qword ptr fs:[rdi + K], 10; mov rax, fs:[rdi + K]\n"
        /* Across ModRM and a constant, across the index byte and a displacement, and across instructions. */
        "case; mov dword ptr [rdi], 0; .byte 0x81, 0x0f, 0x01, 0xef, 0, 0; mov eax, [rdi]\n"
        "case; mov rcx, -0xef01; mov qword ptr [rdi], 11; mov rax, [rdi + rcx + 0xef01]\n"
        "case; push rbp; mov ebp, 3; mov edi, 4; mov eax, 1; rol eax, 15; .byte 0x01, 0xef; add eax, edi; pop rbp\n"
        /* Data among the code is read as it is. */
        "case; mov eax, [rip + 1f]; cmp dword ptr [rip + 1f], K; jne 2f; add eax, eax; jmp 2f; 1: .long K; 2:\n"
        "case; lea rax, [rip + 1f]; mov eax, [rax]; ret; 1: .long X\n"
        /* A call pushes the address that follows it. */
        "case; call 1f; 1: pop rax; lea rcx, [rip + 1b]; sub rax, rcx\n"
        "case; lea rsi, [rip + 1f]; call rsi; 2: ret; 1: lea rax, [rip + 2b]; sub rax, [rsp]; lea rcx, [rip + 1b]; xor rcx, rsi; or rax, rcx\n"
        "case; lea rax, [rip + 1f]; push rax; call [rsp]; pop rcx; ret; 1: mov eax, 12\n"
        "case; lea rax, [rip + 1f]; mov [rdi], rax; mov qword ptr [rsp - 8], 13; sub rdi, K; jmp [rdi + K]; 1: mov rax, [rsp - 8]\n"
        "case; xor eax, eax; mov ecx, 14; 1: inc eax; loop 1b; jrcxz 2f; dec eax; 2:\n"
        "case; mov eax, 15; jmp 1f + 1; 1: .byte 0xb8, 0xff, 0xc0, 0x90, 0x90\n"
        "case; mov eax, 39; syscall; 1: lea rax, [rip + 1b]; sub rax, rcx\n"
        /* A real xrstor, which keeps the flags and the red zone. */
        "case; mov eax, 16; movq xmm3, rax; mov eax, 2; xor edx, edx; xsave [rdi + 64]; pxor xmm3, xmm3; mov ecx, 100\n"
        "    mov qword ptr [rsp - 128], 1000; stc; xrstor [rdi + 64]; adc rcx, rax; movq rax, xmm3; add rax, rcx; add rax, [rsp - 128]\n"
        /* Long enough for ticks, which find registers borrowed. It lies across two pages. */
        "case; xor eax, eax; jmp 1f; .org cases + 4096 - 15, 0xcc\n"
        "    1: add rax, K; add rax, [rdi + 8]; xor qword ptr [rdi + 8], X; add rax, rsi; dec rsi; jnz 1b\n"
        "case; .pushsection .rodata; .long 0; .popsection; ret\n"
        "faulting: mov esi, 17; mov dword ptr [rdi + K], X; mov eax, esi; ret\n"
        "jumping: jmp [rip + 1f]; call [rip + 1f]; ret; 1: .quad 0\n"
        "absolute: mov eax, 18; movabs [0x70ef010f00], rax; xor eax, eax; movabs al, [0x70ef010f00]; ret\n"
        "end_of_cases:\n"
        ".text\n"
        ".att_syntax\n");
extern const char cases[], faulting[], jumping[], absolute[], end_of_cases[];
extern const int first[];

static _Alignas(64) long words[512];
static greg_t seen[NGREG];

static long run(char *code, void *address, long count)
{
    return ((long (*)(void *, long))code)(address, count);
}

static long forty_two(void)
{
    return 42;
}

static void mend(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    memcpy(seen, registers, sizeof seen);
    registers[REG_RDI] = (greg_t)words - 0xef010f;
}

static void run_all(char *code, long count)
{
    memcpy(code, cases, end_of_cases - cases);
    memcpy(code + (jumping - cases) + 13, &(void *){forty_two}, 8);
    SHOW(mprotect(code, SIZE, RWX));
    for (const int *offset = first + 1; offset[1]; offset++) {
        memset(words, 0, sizeof words);
        printf("case %d: %#lx\n", (int)(offset - first), run(code + *offset, words, count));
    }
    SHOW(run(code + (jumping - cases), 0, 0) + run(code + (jumping - cases) + 6, 0, 0));
    SHOW(run(code + (absolute - cases), 0, 0));

    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = mend, .sa_flags = SA_SIGINFO}, 0);
    SHOW(run(code + (faulting - cases), (void *)-0xef010f, 0));
    SHOW((char *)seen[REG_RIP] - (code + (faulting - cases)));
    SHOW(seen[REG_RSI] + seen[REG_RDI]);

    /* The first case, changed in this process, and run in another. */
    code[first[1] + 4] = 1;
    SHOW(run(code + first[1], 0, 0));
    SHOW(status_of(CHILD(_exit(run(code + first[1], 0, 0) >> 24)), 0));
    catch_faults();
    SHOW(mprotect(code, SIZE, RW) + FAULT(run(code + first[1], 0, 0)));
}

int main(void)
{
    int file = memfd_create("code", 0);
    ftruncate(file, SIZE);
    mmap((void *)0x70ef010000, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    run_all(mmap(0, SIZE, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1e7);
    run_all(mmap(0, SIZE, RW, MAP_SHARED, file, 0), 1e7);
    run_all(mmap(0, SIZE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0), 10);
}
