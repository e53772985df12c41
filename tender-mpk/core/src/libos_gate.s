# The ways between the library OS and its program, each with one change of key. See `solo5_abi::linux::Wall`.
# Either may jump to any byte of them. They keep the flags, and need no stack.
#
# enter_libos     Keeps every register, and goes on at the library OS's entry.
# enter_program   Takes rax, rcx, rdx and rip from the Handover, and keeps the other registers.

# Whoever jumps to the wrpkru chooses eax.
.macro switch_to rights, defence, switched
    mov ecx, 0
    mov edx, 0
    wrpkru
    label \switched
    check_rights \rights, \defence
.endm

.macro check_rights rights, defence
    if_off \defence, 2f
    lea ecx, [rax - \rights]
    jrcxz 2f
1:  ud2
2:
.endm

.macro take_over
    mov rax, [rip + {open} + {handover}]
    mov rcx, [rip + {open} + {handover} + 8]
    mov rdx, [rip + {open} + {handover} + 16]
.endm

    .p2align 6
function enter_libos
    .cfi_undefined rip
    mov [rip + {open} + {handover}], rax
    mov [rip + {open} + {handover} + 8], rcx
    mov [rip + {open} + {handover} + 16], rdx
    label libos_opening                 # A tick between the wrpkru and libos_entered resumes here.
    mov eax, {libos_rights}
    switch_to {libos_rights}, {libos_entry_check}, libos_opened
    mov rcx, [rip + {open} + {libos_entry}]
    jrcxz 1b                            # In another guest, these keys are a domain's.
    mov [rip + {open}], eax
    label libos_entered
    take_over
    jmp [rip + {open} + {libos_entry}]
    .cfi_endproc

    .p2align 6
function enter_program
    .cfi_undefined rip
    mov eax, {program_rights}
    mov [rip + {open}], eax
    switch_to {program_rights}, {libos_exit_check}, libos_closed
    take_over
    jmp [rip + {open} + {handover} + 24]
    .cfi_endproc
