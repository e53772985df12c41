# libos_copy   System V: rdi = to, rsi = from, rdx = length; al = 1.
# libos_swap   System V: rdi = a word, esi = what is expected there, edx = what replaces it, rcx = where to store what
#              was there; al = 1.
#              They push nothing, so the trap handler sends a fault before libos_copy_fault there, and al = 0.

.section .text.libos_copy, "ax"
.globl libos_copy, libos_swap, libos_copy_fault
.hidden libos_copy, libos_swap, libos_copy_fault
.type libos_copy, @function
libos_copy:
    .cfi_startproc
    cmp rdx, 16
    jb 3f
    cmp rdx, 512                        # Below this, a loop is done before `rep` has got going.
    jae 2f
    sub rdx, 16
    xor ecx, ecx
1:  movups xmm0, [rsi + rcx]
    movups [rdi + rcx], xmm0
    add rcx, 16
    cmp rcx, rdx
    jb 1b
    movups xmm0, [rsi + rdx]
    movups [rdi + rdx], xmm0
    jmp 6f
2:  mov rcx, rdx
    rep movsb
    jmp 6f
3:  cmp edx, 4
    jb 5f
4:  mov eax, [rsi + rdx - 4]
    mov [rdi + rdx - 4], eax
    sub edx, 4
    cmp edx, 4
    jae 4b
5:  sub edx, 1
    jb 6f
    mov al, [rsi + rdx]
    mov [rdi + rdx], al
    jmp 5b
libos_swap:
    mov eax, esi
    lock cmpxchg [rdi], edx
    mov [rcx], eax
6:  mov eax, 1
    ret
libos_copy_fault:
    xor eax, eax
    ret
    .cfi_endproc
.size libos_copy, . - libos_copy
