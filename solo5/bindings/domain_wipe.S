/*
 * void nabla_wipe(void *start, size_t size): zeroes whole pages.
 *
 * It uses no stack, so it can wipe the one that it runs on. It writes only where
 * there is something to wipe, so a page that was never used still costs no memory.
 */
    .section .text.nabla_wipe, "ax"
    .globl nabla_wipe
    .hidden nabla_wipe
    .type nabla_wipe, @function
nabla_wipe:
    .cfi_startproc
    mov (%rsp), %rdx
    add %rdi, %rsi
    xorps %xmm0, %xmm0
1:  mov (%rdi), %rax
    .irp at, 8, 16, 24, 32, 40, 48, 56
    or \at(%rdi), %rax
    .endr
    jz 2f
    .irp at, 0, 16, 32, 48
    movaps %xmm0, \at(%rdi)
    .endr
2:  add $64, %rdi
    cmp %rsi, %rdi
    jb 1b
    mov %rdx, (%rsp)
    ret
    .cfi_endproc
    .size nabla_wipe, . - nabla_wipe

    .section .note.GNU-stack, "", @progbits
