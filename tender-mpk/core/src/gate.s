# Every change of key and stack, and the one `syscall` instruction that the filter lets through.
# The guest may jump to any byte of this file, with anything in its registers and flags.
#
# gate_keyed, gate_plain   System V: rdi = call, rsi rdx rcx r8 = arguments; rax, rdx = reply.
# signal_keyed, _plain     rsp = a signal frame.
# restore_state            rcx = saved vector state, edx:eax = the parts to load. Changes no other register.
# enter                    rdi = BootInfo, rsi = entry point, rdx = top of the guest's stack, rcx = a leave_* label.
# host_call                System V: rdi = the call's number, then its six arguments, in memory; rax = result.
# peek                     System V: rdi = an address; eax = the two bytes there, or -1 if reading them faults.
# die_by_*                 rdi = a ucontext just above the base of the signal stack, rsi = that base.

.macro label name
    .globl \name
    .hidden \name
\name:
.endm

.macro function name
    .type \name, @function
    label \name
    .cfi_startproc
.endm

# Whoever jumps to this wrpkru goes on into the core. A signal that arrives before the count is raised is resumed with
# the key closed, and so at the wrpkru again.
.macro open keyed, opened
.if \keyed
    xor eax, eax
    xor ecx, ecx
    xor edx, edx
    wrpkru
    label \opened
.endif
    inc dword ptr [rip + {depth}]
.endm

.macro close keyed
.if \keyed
    xor ecx, ecx
    xor edx, edx
    mov eax, {guest_rights}
    wrpkru
    cmp eax, {guest_rights}             # Whoever jumped to the line above chose eax.
    jne refuse
.endif
.endm

.macro entries name, keyed
    .p2align 4
function gate_\name
    # Debuggers follow only a signal frame onto a lower stack.
    .cfi_signal_frame
    mov r10, rdx
    mov r11, rcx
    open \keyed, gate_opened
    cld
    mov rdx, r10
    mov rcx, r11
    mov rax, rsp
    .cfi_def_cfa_register rax
    mov rsp, [rip + {core_stack}]
    push rax
    .cfi_escape 0x0f, 5, 0x77, 0, 0x06, 0x23, 8     # The frame's address is *rsp + 8.
    call {dispatch}
    label leave_\name
    pop rsp
    .cfi_def_cfa rsp, 8
    mov r10, rax
    mov r11, rdx
.if \keyed
    .irp register, esi, edi, r8d, r9d
    xor \register, \register
    .endr
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    xorps xmm\number, xmm\number
    .endr
.endif
    dec dword ptr [rip + {depth}]
    close \keyed
    mov rax, r10
    mov rdx, r11
    ret
    .cfi_endproc

# Stays on the signal stack: off it, a tick's frame would land on this one.
function signal_\name
    .cfi_undefined rip
    xor r8d, r8d                        # It may hold the secret.
    xor esi, esi
1:  open \keyed, signal_opened
    mov rbx, rsp
    mov rax, rsp
    sub rax, [rip + {frames}]
    cmp rax, [rip + {frames} + 8]
    ja refuse                           # Whoever jumped here chose rsp.
    and rsp, -16
    push 0
    popfq
    mov rdi, rbx
    call {on_signal}                    # Returns the guest's handler, 0 to resume, or not at all.
    mov r12, rax
    dec dword ptr [rip + {depth}]
    jnz resume                          # The core was interrupted, and goes on with its key open.
    close \keyed
    test r12, r12
    jz resume
    mov edi, [rbx + {signal}]
    mov esi, [rbx + {signal} + 8]
    lea rdx, [rbx + {registers}]
    call r12
    test al, al
    jnz resume
    mov rsp, rbx
    mov esi, 1
    jmp 1b
    .cfi_endproc
.endm

.text
entries keyed, 1
entries plain, 0

function restore_state
    xrstor64 [rcx]
    test eax, 0x200                     # With this bit, the line above has loaded the key register.
    jnz refuse
    ret
refuse:
    ud2
    .cfi_endproc

# Stands in for rt_sigreturn, which would load the key register from memory that the guest can write. rbx = the frame.
function resume
    .cfi_undefined rip
    mov rcx, [rbx + {registers} + 184]
    mov eax, 0xfff9fdff                 # All state but the key register and AMX, which this process never has.
    xor edx, edx
    call restore_state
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

function peek
    mov eax, -1
    label peek_read
    movzx eax, word ptr [rdi]
    label peek_done
    ret
    .cfi_endproc

# The filter takes both `syscall` instructions to share the upper half of their address.
    .p2align 8
function host_call
    push rbx
    .cfi_adjust_cfa_offset 8
    .cfi_offset rbx, -16
    mov rbx, rdi
    label secret_start                  # A signal between here and the `syscall` resumes here.
    mov rax, [rbx]
    mov rdi, [rbx + 8]
    mov rsi, [rbx + 16]
    mov rdx, [rbx + 24]
    mov r10, [rbx + 32]
    mov r9, [rbx + 48]
    mov r8, [rip + {secret}]
    cmp eax, 9                          # mmap reads the lower half of r8, but not the upper half of rdx.
    jne 1f
    or rdx, [rip + {secret} + 8]
    mov r8, [rip + {secret} + 16]
    or r8, [rbx + 40]
1:  syscall
    label after_host_call
    xor r8d, r8d
    xor edx, edx
    label secret_end
    pop rbx
    .cfi_adjust_cfa_offset -8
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
    label __restore_rt
    mov rax, 15
    syscall

# Link-time optimisation assembles this file and others as one.
.purgem function
