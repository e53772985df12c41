/*
 * In: rdi = the boot info, rsp = the top of the stack. Never returns.
 *
 * The undefined return address and the zero frame pointer tell debuggers and
 * profilers that this frame is the outermost.
 */
    .text
    .globl _start
    .type _start, @function
_start:
    .cfi_startproc
    .cfi_undefined rip
    xor %ebp, %ebp
    and $-16, %rsp
    call nabla_start
    ud2
    .cfi_endproc
    .size _start, . - _start

/* Linux can't find this interpreter, so a shell that runs the image gets status 127 instead of a crash. */
    .section .interp, "a"
    .asciz "/nonexistent/solo5/"

    .section .note.GNU-stack, "", @progbits
