# Every change of key and stack, and the one `syscall` instruction that the filter lets through.
#
# gate_keyed, gate_plain   System V: rdi = call, rsi rdx rcx r8 = arguments; rax, rdx = reply.
#                          Trusts no register and no flag. The guest may jump to any byte of this file.
# host_call                System V: rdi rsi rdx rcx = arguments, r8 = number; rax = result.
# enter                    rdi = BootInfo, rsi = entry point, rdx = top of the guest's stack, rcx = a leave_* label.
# signal_keyed, _plain     Linux's handler convention. They run on the guest's side, with the guest's rights.
# die_by_*                 rdi = a ucontext just above the base of the signal stack, rsi = that base.

.macro function name
    .globl \name
    .hidden \name
    .type \name, @function
\name:
    .cfi_startproc
.endm

.macro gate name, keyed
    .p2align 4
function gate_\name
    # Debuggers follow only a signal frame onto a lower stack.
    .cfi_signal_frame
.if \keyed
    mov r10, rdx
    mov r11, rcx
    xor eax, eax
    xor ecx, ecx
    xor edx, edx
    wrpkru                              # Whoever jumps here falls into the dispatcher, on the core's stack.
    mov rdx, r10
    mov rcx, r11
.endif
    cld
    inc dword ptr [rip + {depth}]
    mov rax, rsp
    .cfi_def_cfa_register rax
    mov rsp, [rip + {core_stack}]
    push rax
    .cfi_escape 0x0f, 5, 0x77, 0, 0x06, 0x23, 8     # The frame's address is *rsp + 8.
    call {dispatch}
    .globl leave_\name
    .hidden leave_\name
leave_\name:
    pop rsp
    .cfi_def_cfa rsp, 8
.if \keyed
    mov r10, rax
    mov r11, rdx
    .irp register, ecx, edx, esi, edi, r8d, r9d
    xor \register, \register
    .endr
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    xorps xmm\number, xmm\number
    .endr
.endif
    dec dword ptr [rip + {depth}]
.if \keyed
    mov eax, {guest_rights}
    wrpkru
    cmp eax, {guest_rights}             # Whoever jumped to the line above chose eax.
    jne refuse
    mov rax, r10
    mov rdx, r11
.endif
    ret
    .cfi_endproc

# Linux starts a handler with key 0 alone open, which are the guest's rights. So a signal takes the gate as a call does.
function signal_\name
    .cfi_undefined rip
    mov r12, rsi
    mov rbx, rdx
    push rax
    xor ecx, ecx
1:  mov edi, {trap_call}
    mov rsi, r12
    mov rdx, rbx
    call gate_\name                     # Returns the guest's handler, 0 if the core has served it, or not at all.
    test rdx, rdx
    jz resume
    mov rax, rdx
    mov edi, [r12]
    mov esi, [r12 + 8]
    lea rdx, [rbx + {registers}]
    call rax
    test al, al
    jnz resume
    mov ecx, 1
    jmp 1b
    .cfi_endproc
.endm

.text
gate keyed, 1
gate plain, 0

# Stands in for rt_sigreturn, which would load the key register from memory that the guest can write. rbx = ucontext.
function resume
    .cfi_undefined rip
    mov rcx, [rbx + {registers} + 184]
    mov eax, 0xfff9fdff                 # All state but the key register and AMX, which this process never has.
    xor edx, edx
    xrstor64 [rcx]
    test eax, 0x200                     # Whoever jumped to the line above chose eax.
    jnz refuse
    lea rax, [rbx + {registers}]
    push 0x2b
    push [rax + 120]
    push [rax + 136]
    push 0x33
    push [rax + 128]
    .set at, 0
    .irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx
    mov \register, [rax + at]
    .set at, at + 8
    .endr
    mov rcx, [rax + 112]
    mov rax, [rax + 104]
    iretq
refuse:
    ud2
    .cfi_endproc

function _start
    .cfi_undefined rip
    mov rdi, rsp
    call relocate
    # With one push, this aligns the stack for a call. What lies above it is the arguments and the auxiliary vector.
    lea rax, [rsp - 8]
    mov [rip + {core_stack}], rax
    call {main}
    .cfi_endproc

function enter
    .cfi_undefined rip
    lea rax, [rip + 1f]
    mov [rdx - 32], rax
    mov [rdx - 24], rdi
    mov [rdx - 16], rsi
    sub rdx, 32
    push rdx
    xor eax, eax
    xor edx, edx
    jmp rcx
1:  .irp register, ebx, ebp, r12d, r13d, r14d, r15d
    xor \register, \register
    .endr
    pop rdi
    ret
    .cfi_endproc

# The filter takes both `syscall` instructions to share the upper half of their address.
    .p2align 6
function host_call
    mov rax, r8
    mov r10, rcx
    mov r8, [rip + {secret}]
    syscall
    .globl after_host_call
    .hidden after_host_call
after_host_call:
    xor r8d, r8d
    ret
    .cfi_endproc

# The kernel can't fit another frame on the signal stack, so this fault is final.
function die_by_segv
    mov rsp, rdi
    jmp rsi
    .cfi_endproc

function die_by_sigsys
    mov rsp, rdi
    syscall
    .cfi_endproc
# Never runs. Debuggers take these bytes for the end of a signal handler, and read the guest's registers from the stack.
    .globl __restore_rt
    .hidden __restore_rt
__restore_rt:
    mov rax, 15
    syscall

# Link-time optimisation assembles this file and others as one.
.purgem function
