# libos_switch   System V: rdi = where to save rsp, rsi = a saved rsp. It returns on the other stack.

.section .text.libos_switch, "ax"
.globl libos_switch
.hidden libos_switch
.type libos_switch, @function
libos_switch:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push \register
    .endr
    mov [rdi], rsp
    mov rsp, rsi
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop \register
    .endr
    ret
.size libos_switch, . - libos_switch
