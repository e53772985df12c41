# Every way into the core and out of it, and the `syscall` instructions that the filter lets through.
# The guest may jump to any byte of this file, with anything in its registers and flags.
#
# gate_keyed, gate_plain   System V: rdi = call, rsi rdx rcx r8 = arguments; rax, rdx = reply.
# signal_keyed, _plain     rsp = a signal frame.
# restore_state            rcx = saved vector state, edx:eax = the parts to load. Changes no other register.
# enter                    rdi = an argument, rsi = a function, rdx = top of the guest's stack, rcx = a leave_* label.
# host_call                System V: rdi = the call's number, then its six arguments, in memory; rax = result.
# peek                     System V: rdi = an address; eax = the two bytes there, or -1 if reading them faults.
# ask_for_signal_stack     From cores_signal_keyed, to which it goes back if rsp lies in this task's own signal stack.
# end_core                 Has the filter kill this task. It uses no stack.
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

# See defence.rs. In the product this is nothing.
.macro if_off defence, target
.if {weakened}
    test dword ptr [rip + DEFENCES_OFF], 1 << \defence
    jnz \target
.endif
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
    mov eax, [rip + {open}]
    wrpkru
    if_off {closing_check}, 9f
    cmp eax, [rip + {open}]             # Whoever jumped to the wrpkru chose eax.
    jne refuse
    if_off {tender_key_check}, 9f
    test al, 4                          # A supervisor chose what it was compared with.
    jz refuse
9:
.endif
.endm

.macro unless_usual_state target
    pushfq
    stmxcsr [rsp + 4]
    fnstcw [rsp + 6]
    pop rax
    and rax, [rip + state_mask]
    cmp rax, [rip + usual_state]
    jne \target
.endm

.macro entries name, keyed
    .p2align 4
function gate_\name
    # Debuggers follow only a signal frame onto a lower stack.
    .cfi_signal_frame
    mov r10, rdx
    mov r11, rcx
    open \keyed, gate_opened
    mov rdx, r10
    mov rcx, r11
    mov rax, rsp
    .cfi_def_cfa_register rax
    if_off {own_stack}, 1f
    mov rsp, [rip + {core_stack}]
1:  push rax
    .cfi_escape 0x0f, 5, 0x77, 0, 0x06, 0x23, 8     # The frame's address is *rsp + 8.
    cmp rdi, {call_count}
    jae 4f
    lea r11, [rip + {calls}]
.if \keyed
    if_off {program_barred}, 1f
    cmp dword ptr [rip + {open}], {program_rights}
    je 4f
1:  if_off {reset_state}, 1f
    unless_usual_state 5f
.else
    cld
.endif
1:  call [r11 + 8 * rdi]
    label leave_\name
    .cfi_remember_state
    pop rsp
    .cfi_def_cfa rsp, 8
    mov r10, rax
    mov r11, rdx
.if \keyed
    if_off {clear_registers}, 2f
    .irp register, esi, edi, r8d, r9d
    xor \register, \register
    .endr
    cmp byte ptr [rip + {clears_at_once}], 0
    je 3f
    vzeroall
.endif
2:  dec dword ptr [rip + {depth}]
    close \keyed
    mov rax, r10
    mov rdx, r11
    ret
.if \keyed
3:  .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    xorps xmm\number, xmm\number
    .endr
    jmp 2b
.endif
    .cfi_restore_state
4:  mov eax, {invalid}
    xor edx, edx
    jmp leave_\name
.if \keyed
5:  call serve_in_usual_state
    jmp leave_keyed
.endif
    .cfi_endproc

# Stays on the signal stack: off it, a tick's frame would land on this one.
function signal_\name
    .cfi_undefined rip
    xor r8d, r8d                        # It may hold the secret.
    xor esi, esi
1:  open \keyed, signal_opened
    mov rbx, rsp
    if_off {frame_bounds}, 2f
    mov rax, rsp
    sub rax, [rip + {frames}]
    cmp rax, [rip + {frames} + 8]
    ja cores_signal_\name               # Whoever jumped here chose rsp.
2:  and rsp, -16
    push 0
    popfq
    mov rdi, rbx
    call {on_signal}                    # Returns a trap::Next, or not at all.
    mov r12, rax
    mov r13, rdx
    dec dword ptr [rip + {depth}]
    jnz 4f                              # The core was interrupted, and goes on with its key open.
3:  close \keyed
    test r12, r12
    jz 4f
    mov edi, [rbx + {signal}]
    mov esi, [rbx + {signal} + 8]
    lea rdx, [rbx + {registers}]
    mov ecx, r13d
    call r12
    test al, al
    jnz 2f
    mov rsp, rbx
    mov esi, 1
    jmp 1b
2:  test r13d, r13d
    jz 4f
    mov dword ptr [rip + {open}], {program_rights}
    xor r12d, r12d
    jmp 3b
4:  resume \keyed
    .cfi_endproc
.endm

# Stands in for rt_sigreturn, which would load the key register from memory that the guest can write. rbx = the frame.
# With keys it wipes what it has read, and the stack below: less trusted code can read them next.
.macro resume keyed
    mov rcx, [rbx + {registers} + 184]
    mov eax, 0xfff9ffff                 # All state but AMX, which this process never has,
    if_off {frame_keys_ignored}, 1f
    btr eax, 9                          # and the key register.
1:  xor edx, edx
    call restore_state
    mov rsp, rbx
    push 0x2b
    push [rbx + {registers} + 120]
    push [rbx + {registers} + 136]
    push 0x33
    push [rbx + {registers} + 128]
    mov rax, -1                         # What each register's place is masked with, once it is loaded.
.if \keyed
    if_off {frame_wipe}, 1f
    cld
    xor eax, eax
    mov rdi, rcx
    mov ecx, [rcx + 468]                # The size that Linux gave the vector state.
    rep stosb
    lea rdi, [rsp - 1024]
    mov ecx, 1024
    rep stosb
.endif
1:  .set at, 40 + {registers}
    .irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx
    .ifnc \register, rax
    mov \register, [rsp + at]
    and [rsp + at], rax
    .endif
    .set at, at + 8
    .endr
    xchg rax, [rsp + 40 + {registers} + 104]
    iretq
.endm

.section .rodata
    .p2align 3
# The direction, nested-task and alignment-check flags, then the controls of SSE and of the x87 unit.
state_mask:
    .long 0x44400
    .short 0xffc0, 0x0f3f
usual_state:
    .long 0
    .short 0x1f80, 0x033f
usual_sse_control:
    .long 0x1f80
    .p2align 3
invalid_stack:
    .quad 0, -1, 0

.text
entries keyed, 1
entries plain, 0

# For a guest that has changed the flags or the rounding, or unmasked an exception. It gets its controls back.
function serve_in_usual_state
    push 0
    .cfi_adjust_cfa_offset 8
    popfq
    sub rsp, 40
    .cfi_adjust_cfa_offset 32
    fnstenv [rsp]
    stmxcsr [rsp + 28]
    fninit
    ldmxcsr [rip + usual_sse_control]
    call [r11 + 8 * rdi]
    ldmxcsr [rsp + 28]
    fldenv [rsp]
    add rsp, 40
    .cfi_adjust_cfa_offset -40
    ret
    .cfi_endproc

function restore_state
    xrstor64 [rcx]
    if_off {restore_check}, 1f
    test eax, 0x200                     # With this bit, the xrstor has loaded the key register.
    jnz refuse
1:  ret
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

function peek
    mov eax, -1
    label peek_read
    movzx eax, word ptr [rdi]
    label peek_done
    ret
    .cfi_endproc

# The filter takes these `syscall` instructions to share the upper half of their address.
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
    cmp eax, {mmap}                     # mmap reads the lower half of r8, but not the upper half of rdx.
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

# sigaltstack refuses any change with EPERM while rsp lies in the signal stack, and otherwise this one with EINVAL.
function ask_for_signal_stack
    .cfi_undefined rip
    lea rdi, [rip + invalid_stack]
    xor esi, esi
    mov r8, [rip + {secret}]
    mov eax, {sigaltstack}
    syscall
    label after_asking
    xor r8d, r8d
    cmp eax, -{eperm}
    je on_own_signal_stack
    jmp end_core
    .cfi_endproc

# The kernel can't fit another frame on the signal stack, so this fault is final.
function die_by_segv
    mov rsp, rdi
    jmp rsi
    .cfi_endproc

function die_by_sigsys
    mov rsp, rdi
    label end_core
    syscall
    .cfi_endproc
# Never runs. Debuggers take these bytes for the end of a signal handler, and read the guest's registers from the stack.
    label __restore_rt
    mov rax, {sigreturn}
    syscall
