# The memory functions follow the System V convention.
# `relocate` must run before any Rust code does. It changes rax, rcx, rdx and r11 only.

.macro function name
    .section .text.\name, "ax"
    .globl \name
    .hidden \name
    .type \name, @function
\name:
    .cfi_startproc
.endm

function relocate
    lea r11, [rip + __ehdr_start]
    lea rcx, [rip + __relocations_start]
1:  lea rax, [rip + __relocations_end]
    cmp rcx, rax
    jae 2f
    mov rax, [rcx]                      # a static program has none but R_X86_64_RELATIVE
    mov rdx, [rcx + 16]
    add rdx, r11
    mov [r11 + rax], rdx
    add rcx, 24
    jmp 1b
2:  ret
    .cfi_endproc

function memcpy
    mov rax, rdi
    mov rcx, rdx
    rep movsb
    ret
    .cfi_endproc

function memmove
    mov rax, rdi
    sub rax, rsi
    cmp rax, rdx
    jae memcpy
    mov rax, rdi
1:  cmp rdx, 8                          # Backwards, `rep movsb` would move a byte at a time.
    jb 2f
    sub rdx, 8
    mov rcx, [rsi + rdx]
    mov [rdi + rdx], rcx
    jmp 1b
2:  sub rdx, 1
    jb 3f
    mov cl, [rsi + rdx]
    mov [rdi + rdx], cl
    jmp 2b
3:  ret
    .cfi_endproc

function memset
    xchg rax, rsi
    mov rsi, rdi
    mov rcx, rdx
    rep stosb
    mov rax, rsi
    ret
    .cfi_endproc

# Rust's prebuilt `core` names this, though nothing here unwinds.
function rust_eh_personality
    ud2
    .cfi_endproc

# Link-time optimisation assembles this file and others as one.
.purgem function
