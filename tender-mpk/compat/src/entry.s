# _start        rdi = ShimInfo.
# the stubs     System V functions of four arguments, which stand in for an spt image's system calls.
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

    .globl enter_image
    .hidden enter_image
enter_image:
    mov rsp, rdx
    push 0
    jmp rsi
