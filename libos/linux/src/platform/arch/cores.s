# As entry.s, for a process with several cores. Each has a Cpu, which it finds by its selectors: see `core_number`.
#
# libos_call_on_core   From the tender, as `solo5_abi::cores::Cores::enter_libos` says.
# libos_leave_core     From entry.s: rbx = the Frame of the thread that is to go on.
# libos_resume         System V: rdi = a SignalContext of code that had the library OS's rights. It never returns.
#
# The program can load any selectors. So a Cpu is claimed on the way in, and whoever has claimed it is that core.

.macro find_cpu
    find_core_number
    shl ecx, {cpu_bits}
    add rcx, [rip + {ways} + {cpus}]
.endm

.section .text.libos_entry, "ax"
.globl libos_call_on_core, libos_resume, libos_return_without_keys, libos_resume_without_keys
.hidden libos_call_on_core, libos_resume, libos_return_without_keys, libos_resume_without_keys
.type libos_call_on_core, @function
.type libos_resume, @function

    .p2align 6
libos_call_on_core:
    lahf
    seto al
    find_cpu
    lock btr dword ptr [rcx + {outside}], 0
    jnc 3f
    add al, 0x7f                        # Overflows if the overflow flag was set.
    sahf
    bswap rax
    mov eax, eax
    mov [rcx + {scratch}], r11
    mov r11, [rcx + {frame}]
    mov [r11 + 120], rsp
    mov rsp, [rcx + {stack}]
    mov [r11 + 112], rdx
    mov [r11 + 128], rdx
    mov rdx, [rcx + {scratch}]
    jmp libos_save_call
3:  ud2

libos_leave_core:
    find_cpu
    mov [rcx + {frame}], rbx
    mov [rcx + {stack}], rsp
    mov rsp, [rcx + {own_handover}]
    .set at, 0
    .irp from, 104, 96, 112
    mov rax, [rbx + \from]
    mov [rsp + at], rax
    .set at, at + 8
    .endr
    mov r11, [rbx + 24]
    mov rsi, [rbx + 120]
    mov rdi, [rbx + 128]
    mov rax, [rbx + 136]
    cmp rdi, [rbx + 112]
    jne 1f
    cmp rax, r11
    jne 1f
    test eax, {unusual_flags}
    jnz 1f
    mov [rsp + 24], rsi
    xchg al, ah
    and al, 8
    add al, 0x78
    sahf
    mov rdx, [rip + {ways} + {return_to_program}]
    jmp 2f
1:  mov [rsp + 24], rdi
    mov qword ptr [rsp + 32], 0x33
    mov [rsp + 40], rax
    mov [rsp + 48], rsi
    mov qword ptr [rsp + 56], 0x2b
    mov rdx, [rip + {ways} + {resume_program}]
2:  .set at, 0
    .irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx
    mov \register, [rbx + at]
    .set at, at + 8
    .endr
    mov dword ptr [rcx + {outside}], 1  # Whoever claims it next may free the Frame.
    jmp rdx

libos_return_without_keys:
    pop rax
    pop rdx
    pop rcx
    pop rsp
    jmp rcx
libos_resume_without_keys:
    pop rax
    pop rdx
    pop rcx
    iretq
.size libos_call_on_core, . - libos_call_on_core

libos_resume:
    mov rcx, [rdi + 184]
    mov eax, {vector_parts}
    xor edx, edx
    call [rip + {ways} + {restore_state}]
    push 0x2b
    push [rdi + 120]
    push [rdi + 136]
    push 0x33
    push [rdi + 128]
    mov rcx, rdi
    .set at, 0
    .irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx
    mov \register, [rcx + at]
    .set at, at + 8
    .endr
    iretq
.size libos_resume, . - libos_resume
