# A call from the main program into a protection domain, and back: two changes of key, and the tender's stays closed.
# A domain may jump to any byte of this file, with anything in its registers and flags.
#
# domain_call_keyed, _plain   As `solo5_abi::domain` says. The main program may write {open}, and domains only read it:
#                             the rights in force, at +8 the caller's stack pointer, and at +16 the end of the entries.
# abandon_domain              rdi = the signal stack, rsi = a domain_failed_* label. From the core, which it leaves.
#
# In a guest without domains the caller's stack pointer stays 0, so the way back faults before it has changed anything.

.macro domain_gate name, keyed
    .p2align 4
function domain_call_\name
    .cfi_undefined rip
.if \keyed == 0
    cmp dword ptr [rip + {open}], {main_rights}
    jne refuse                          # With keys, a domain faults at the first write to {open}.
.endif
    if_off {declared_entries}, 1f
    cmp r10, [rip + {open} + 16]
    jae 2f
1:  mov r11, [r10 + 8]
    push rbp
    pushfq
    rdfsbase r14
    push r14
    mov [rip + {open} + 8], rsp
    mov r13d, [r11]
    mov [rip + {open}], r13d
.if \keyed
    mov eax, {all_state}
    xor edx, edx
    if_off {clear_registers}, 1f
    label domain_clearing
    xrstor64 [rip + first_state]        # It can open every key, so nothing but registers is touched until the wrpkru.
.endif
1:  mov eax, r13d
.if \keyed
    xor ecx, ecx
    label domain_entering
    wrpkru
    if_off {closing_check}, 1f
    cmp eax, [rip + {open}]
    jne refuse
1:  if_off {tender_key_check}, 1f
.endif
    test al, 4                          # A stopped domain's rights are 0.
    jz domain_failed_\name
1:  mov rsp, [r11 + {stack_top}]
    mov rbx, [r11 + {thread_pointer}]
    wrfsbase rbx
    if_off {clear_registers}, 1f
    .irp register, ebp, r12d, r15d
    xor \register, \register
    .endr
1:  mov rdx, r8
    mov rcx, r9
    call [r10]
    mov r8, rax
    xor esi, esi
3:  xor edx, edx
.if \keyed
    xor ecx, ecx
    mov eax, {main_rights}
    label domain_leaving
    wrpkru                              # Whoever jumps here has returned: the rest comes from the caller's stack.
    if_off {closing_check}, 1f
    cmp eax, {main_rights}
    jne refuse
1:  if_off {reset_state}, 1f
    fninit                              # Cheaper than xrstor, and enough: the next call clears what else is left.
    ldmxcsr [rip + first_state + 24]
.endif
1:  mov rsp, [rip + {open} + 8]
    pop rax
    if_off {reset_state}, 4f
    wrfsbase rax
    wrgsbase rdx
    popfq
5:  pop rbp
    mov dword ptr [rip + {open}], {main_rights}
    ret
    label domain_failed_\name
    mov esi, 1
    jmp 3b
2:  mov esi, 1
    ret
.if {weakened}
4:  pop rax
    jmp 5b
.endif
    .cfi_endproc
.endm

domain_gate keyed, 1
domain_gate plain, 0

# The frame holds the domain's registers, and other domains can read the signal stack.
function abandon_domain
    .cfi_undefined rip
    if_off {frame_wipe}, 1f
    xor eax, eax
    mov ecx, {signal_stack_size}
    rep stosb
1:  mov dword ptr [rip + {depth}], 0
    jmp rsi
    .cfi_endproc

# With this header, xrstor resets every vector, mask and x87 register, and their controls.
.section .rodata
    .p2align 6
first_state:
    .zero 24
    .long 0x1f80
    .zero 576 - 28
.text
