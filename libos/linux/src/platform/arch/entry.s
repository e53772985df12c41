# The ways between the program and the library OS.
#
# libos_run        System V: rdi = a thread's Frame. Runs the program, and returns when the thread has ended.
# libos_door       From a patched site: the registers of a `syscall`, with rcx = the address after it. r11 is free.
#                  It leads to libos_call, or in a process with several cores to cores.s.
# libos_trapped    System V, from the trap handler, which has filled the Frame's registers: edi = an Event,
#                  rsi = the Cpu, rdx = the saved vector state.
#
# Each goes on in libos_on_event, which the layer of calls defines. System V: edi = an Event; al = 0 if the thread ends.
#
# With keys, the program comes to libos_call through the tender's wall, and all of its registers are its own choice.
#
# While the library OS runs, the Frame holds the program's general registers and xmm0-15. The rest of its vector state
# stays in the processor, because our code never touches it.

.section .text.libos_entry, "ax"
.globl libos_run, libos_door, libos_call, libos_trapped
.hidden libos_run, libos_door, libos_call, libos_trapped, libos_on_event
.type libos_run, @function
.type libos_call, @function
.type libos_trapped, @function

libos_run:
    .irp register, rbp, rbx, r12, r13, r14, r15, rax
    push \register
    .endr
    mov rbx, rdi
    mov edi, {started}
    jmp 2f
.size libos_run, . - libos_run

libos_trapped:
    mov rcx, rdx
    mov eax, {vector_parts}
    xor edx, edx
    call [rip + {ways} + {restore_state}]
    mov rbx, [rsi + {frame}]
    mov rsp, [rsi + {stack}]
    jmp 1f
.size libos_trapped, . - libos_trapped

    .p2align 3
libos_door:
    jmp [rip + libos_public + {call_entry}]

    .p2align 6
libos_call:
    mov r11, [rip + {cpu} + {frame}]
    mov [r11 + 112], rcx
    mov [r11 + 120], rsp
    mov [r11 + 128], rcx
    mov rsp, [rip + {cpu} + {stack}]
    mov dword ptr [rip + {cpu} + {outside}], 0
libos_save_call:
    mov [r11], r8
    mov [r11 + 8], r9
    mov [r11 + 16], r10
    .set at, 32
    .irp register, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax
    mov [r11 + at], \register
    .set at, at + 8
    .endr
    mov rbx, r11
    pushfq
    pop rax
    mov [rbx + 24], rax
    mov [rbx + 136], rax
    mov edi, {called}
    test eax, {unusual_flags}
    jz 1f
    push 0
    popfq
1:  .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps [rbx + 144 + 16 * \number], xmm\number
    .endr
2:  call libos_on_event
    test al, al
    jz 4f

    .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps xmm\number, [rbx + 144 + 16 * \number]
    .endr
    cmp dword ptr [rip + libos_public + {selector_mask}], 0
    jne libos_leave_core
    mov [rip + {cpu} + {frame}], rbx
    mov [rip + {cpu} + {stack}], rsp
    mov dword ptr [rip + {cpu} + {outside}], 1
    mov rax, rbx
    .set at, 0
    .irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx
    mov \register, [rax + at]
    .set at, at + 8
    .endr
    mov rcx, [rax + 112]
    # After a call, rcx and r11 hold rip and the flags, and a jump will do.
    cmp rcx, [rax + 128]
    jne 3f
    cmp r11, [rax + 136]
    jne 3f
    test r11d, {unusual_flags}
    jnz 3f
    mov rsp, rax
    mov eax, r11d
    xchg al, ah
    and al, 8
    add al, 0x78                        # Overflows if the overflow flag was set.
    sahf
    mov rcx, [rip + {ways} + {handover}]
    jrcxz 5f
    mov rax, [rsp + 104]
    mov [rcx], rax
    mov rax, [rsp + 112]
    mov [rcx + 8], rax
    mov [rcx + 16], rdx
    mov [rcx + 24], rax
    mov rsp, [rsp + 120]
    jmp [rip + {ways} + {enter_program}]
5:  mov rcx, [rsp + 112]
    mov rax, [rsp + 104]
    mov rsp, [rsp + 120]
    jmp rcx

3:  cmp qword ptr [rip + {ways} + {handover}], 0
    je 5f
    mov rsp, [rip + {ways} + {handover}]
    add rsp, {handover_size}
5:  push 0x2b
    push [rax + 120]
    push [rax + 136]
    push 0x33
    push [rax + 128]
    mov rax, [rax + 104]
    je 6f
    mov [rsp - 32], rax
    mov [rsp - 24], rcx
    mov [rsp - 16], rdx
    lea rax, [rip + 6f]
    mov [rsp - 8], rax
    jmp [rip + {ways} + {enter_program}]
6:  iretq

4:  .irp register, rax, r15, r14, r13, r12, rbx, rbp
    pop \register
    .endr
    ret
.size libos_call, . - libos_call
