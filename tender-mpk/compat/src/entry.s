# _start        rdi = ShimInfo.
# the stubs     System V functions of four arguments, which stand in for an spt image's system calls.
# hvt_stub      edx = the port, eax = the block; on the stack the address to return to, then the red zone.
#               Keeps the flags and every general and SSE register.
# enter_image   rdi = the image's boot information, rsi = its entry point, rdx = the end of its memory.

.text
    .balign {stub_size}
    .globl _start
    .type _start, @function
_start:
    .cfi_startproc
    call relocate
    jmp {main}
    .cfi_endproc

    .balign {stub_size}
    .type spt_stubs, @function
spt_stubs:
    .cfi_startproc
    .set stub, 0
    .rept {stub_count}
    .balign {stub_size}
    mov r8d, [rip + {stubs} + 4 * stub]
    jmp {spt_call}
    .set stub, stub + 1
    .endr
    .cfi_endproc

    .balign {stub_size}
    .type hvt_stub, @function
hvt_stub:
    .cfi_startproc
    .cfi_def_cfa rsp, 136
    .cfi_offset rip, -136
    push rbp
    .cfi_adjust_cfa_offset 8
    .cfi_offset rbp, -144
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    pushfq
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    push \register
    .endr
    sub rsp, 256
    and rsp, -16
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps [rsp + 16 * \number], xmm\number
    .endr
    mov edi, edx
    mov esi, eax
    call {hvt_call}
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps xmm\number, [rsp + 16 * \number]
    .endr
    lea rsp, [rbp - 80]
    .irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
    pop \register
    .endr
    popfq
    pop rbp
    .cfi_def_cfa rsp, 136
    ret 128
    .cfi_endproc

    .globl enter_image
    .hidden enter_image
enter_image:
    mov rsp, rdx
    push 0
    jmp rsi
