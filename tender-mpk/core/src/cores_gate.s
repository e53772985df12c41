# The ways into the core and out of it in a process that has several cores. docs/keys.md has the argument.
# Any thread may jump to any byte of this file at any moment, with anything in its registers and flags.
#
# cores_gate_keyed, _plain     As `solo5_abi::cores` says.
# cores_signal_keyed, _plain   From signal_*, with the key open: rsp = what may be a signal frame.
# cores_enter_libos_*, return_to_program, resume_program     As `solo5_abi::cores` says.
# core_begins                  Where host_call returns in a new core: rbx = its number.

.macro cores_entries name, keyed
    .p2align 4
function cores_gate_\name
    .cfi_signal_frame
    mov r10, rdx
    mov r11, rcx
.if \keyed
    xor eax, eax
    xor ecx, ecx
    xor edx, edx
    label cores_gate_opening
    wrpkru
.endif
    mov rax, rdi
    shr rax, 32
    mov edi, edi
    shl rax, {stacks_bits}
    cmp rax, [rip + {shared} + {stacks_length}]
    jae refuse
    if_off {caller_token}, 1f
    cmp r9, [rip + {shared} + {token}]
    jne end_core                        # The flags would tell a handler how near the guess was.
1:  mov rcx, rax
    shr rcx, {stacks_bits} - {core_bits}
    lea rdx, [rip + {cores}]
    add rcx, rdx
    if_off {stack_claim}, 1f
    lock bts dword ptr [rcx], 0
    jc end_core
1:  add rax, [rip + {shared} + {stacks}]
    mov [rax + {call_stack_top} - 8], rcx
    mov [rax + {call_stack_top} - 16], rsp
    lea rsp, [rax + {call_stack_top} - 16]
    .cfi_escape 0x0f, 5, 0x77, 0, 0x06, 0x23, 8     # The frame's address is *rsp + 8.
    mov rdx, r10
    mov rcx, r11
    mov eax, {invalid}
    cmp rdi, {call_count}
    jae 2f
    lea r11, [rip + {calls}]
    unless_usual_state 5f
    call [r11 + 8 * rdi]
2:  .cfi_remember_state
    mov rcx, [rsp + 8]
    pop rsp
    .cfi_def_cfa rsp, 8
    mov dword ptr [rcx], 0
3:  mov r10, rax
    mov r11, rdx
.if \keyed
    .irp register, ecx, edx, esi, edi, r8d
    xor \register, \register
    .endr
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    xorps xmm\number, xmm\number
    .endr
    mov r9, [rip + {shared} + {token}]
    mov eax, {libos_rights}
    label cores_gate_closing
    wrpkru
    if_off {closing_check}, 1f
    cmp eax, {libos_rights}
    jne refuse
1:  if_off {closing_token}, 1f
    mov rcx, [rip + {open} + {token_place}]
    cmp r9, [rcx]                       # Whoever jumped to the wrpkru has the library OS's rights by now.
    jne end_core
1:  xor r9d, r9d
.endif
    mov rax, r10
    mov rdx, r11
    ret
    label cores_leave_\name
    pop rsp
    jmp 3b
    .cfi_restore_state
5:  call serve_in_usual_state
    jmp 2b
    .cfi_endproc

# Uses no stack until the frame is known to be the host's, and has been copied off the signal stack. A signal that comes
# meanwhile lands below it, and begins this anew.
function cores_signal_\name
    .cfi_undefined rip
    mov rbx, rsp
    sub rbx, [rip + {shared} + {stacks}]
    cmp rbx, [rip + {shared} + {stacks_length}]
    jae refuse
    and rbx, -(1 << {stacks_bits})
    add rbx, [rip + {shared} + {stacks}]
.if \keyed
    if_off {own_frame}, on_own_signal_stack
    jmp ask_for_signal_stack
    label on_own_signal_stack
.endif
    lea rcx, [rbx + {signal_stack_top}]
1:  mov rax, [rsp + {registers} + 120]
    cmp rax, rsp
    jbe 2f
    cmp rax, rcx
    jae 2f
    cmp dword ptr [rsp + {signal}], {sigbus}
    jne 3f
    mov byte ptr [rip + {lease_was_missed}], 1
3:  mov rsp, rax
    jmp 1b
2:  sub rcx, rsp
    cmp qword ptr [rip + {shared} + {frame_size}], 0
    jne 1f
    mov [rip + {shared} + {frame_size}], rcx     # The first is for a fault of the core's own.
1:  if_off {fresh_frame}, 1f
    cmp rcx, [rip + {shared} + {frame_size}]
    jne end_core
    cmp qword ptr [rsp], 0
    je end_core
1:  sub rax, rbx
    cmp rax, {signal_stack_top}
    jb 1f
    cmp rax, {work_stack_top}
    jbe 2f
1:  mov eax, {work_stack_top}
2:  cmp eax, {signal_stack_top} + {least_room}
    jb end_core
    lea rdi, [rbx + rax - 128]
    and rdi, -64
    sub rdi, rcx
    mov rbx, rdi
    mov rsi, rsp
    mov rdx, rsp
    mov r12, rcx
    cld
    rep movsb
    mov rsp, rbx
    mov qword ptr [rdx], 0
    sub rdx, rbx
    sub [rbx + {registers} + 184], rdx
    push 0
    popfq
    and rsp, -16
    mov rdi, rbx
    mov rsi, r12
    call {on_cores_signal}              # Returns only if the core was interrupted.
    resume 0
    .cfi_endproc

# wrpkru ignores the upper halves of its registers, so nothing has to be put in memory that other threads can write.
    .p2align 6
function cores_enter_libos_\name
    .cfi_undefined rip
    mov r11, rdx
    mov eax, eax
    bswap rax
.if \keyed
    mov edx, ecx
    bswap rdx
    bswap rcx
    mov ecx, ecx
    bswap rcx
    lea rax, [rax + {libos_rights}]
    label cores_libos_opening
    wrpkru
    bswap rdx
    lea rdx, [rdx + rcx]
    check_rights {libos_rights}, {libos_entry_check}
    mov rcx, [rip + {open} + {cores_entry}]
    jrcxz 1b
.else
    mov rdx, rcx
.endif
    jmp [rip + {open} + {cores_entry}]
    .cfi_endproc
.endm

cores_entries keyed, 1
cores_entries plain, 0

.macro back_to_program name
function \name
    .cfi_undefined rip
    mov eax, {program_rights}
    switch_to {program_rights}, {libos_exit_check}, \name\()_closed
    pop rax
    pop rdx
    pop rcx
.endm

    .p2align 5
back_to_program return_to_program
    pop rsp
    jmp rcx
    .cfi_endproc

back_to_program resume_program
    iretq
    .cfi_endproc

function core_begins
    .cfi_undefined rip
    mov rdi, rbx
    call {begin_core}
    .cfi_endproc
