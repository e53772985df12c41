# The program's vDSO: a whole ELF file, inside our own code. Its functions follow the System V convention.
#
# They run with the program's rights, and read the host's vDSO.
# A tick can't preempt them, so once one is due they make the real call, which sees to it.

.section .text.libos_vdso, "ax"
.globl libos_vdso
.hidden libos_vdso
    .p2align 12
libos_vdso:
    .byte 0x7f, 0x45, 0x4c, 0x46, 2, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0
    .short 3, 62                        # ET_DYN, EM_X86_64
    .long 1
    .quad 0, 64, 0
    .long 0
    .short 64, 56, 2, 64, 0, 0
    .long 1, 5                          # PT_LOAD
    .quad 0, 0, 0, .Lvdso_end - libos_vdso, .Lvdso_end - libos_vdso, 4096
    .long 2, 4                          # PT_DYNAMIC
    .quad .Ldynamic - libos_vdso, .Ldynamic - libos_vdso, .Ldynamic - libos_vdso, 160, 160, 8
.Ldynamic:
    .quad 4, .Lhash - libos_vdso        # DT_HASH
    .quad 5, .Lstrings - libos_vdso     # DT_STRTAB
    .quad 6, .Lsymbols - libos_vdso     # DT_SYMTAB
    .quad 10, .Lstrings_end - .Lstrings # DT_STRSZ
    .quad 11, 24                        # DT_SYMENT
    .quad 14, 1                         # DT_SONAME
    .quad 0x6ffffff0, .Lsymbol_versions - libos_vdso    # DT_VERSYM
    .quad 0x6ffffffc, .Lversions - libos_vdso           # DT_VERDEF
    .quad 0x6ffffffd, 2                                 # DT_VERDEFNUM
    .quad 0, 0
.Lsymbols:
    .zero 24
    .irp name, clock_gettime, gettimeofday, time
    .long .Lname_\name - .Lstrings
    .byte 0x12, 0                       # a global function
    .short 1
    .quad .L\name - libos_vdso, 0
    .endr
.Lhash:
    .long 1, 4, 1, 0, 2, 3, 0           # One bucket, whose chain is every symbol.
.Lversions:
    .short 1, 1, 1, 1                   # The file itself, then the version: each with its name's hash and its name.
    .long 0x0deebfa1, 20, 28, 1, 0
    .short 1, 0, 2, 1
    .long 0x03ae75f6, 20, 0, .Lname_version - .Lstrings, 0
.Lsymbol_versions:
    .short 0, 2, 2, 2
.Lstrings:
    .asciz "", "linux-vdso.so.1"
.Lname_version:
    .asciz "LINUX_2.6"
.Lname_clock_gettime:
    .asciz "__vdso_clock_gettime"
.Lname_gettimeofday:
    .asciz "__vdso_gettimeofday"
.Lname_time:
    .asciz "__vdso_time"
.Lstrings_end:

    .p2align 4
.Lclock_gettime:
    mov rax, [rip + libos_public + {clock_gettime}]
    test rax, rax
    jz 2f
    find_core_number
    lea rdx, [rip + libos_public + {ticks}]
    cmp byte ptr [rdx + rcx], 0
    jne 2f
    cmp edi, 1                          # CLOCK_REALTIME, CLOCK_MONOTONIC
    jbe 1f
    lea ecx, [rdi - 5]                  # and their coarse forms
    cmp ecx, 1
    ja 2f
    mov edi, ecx
1:  jmp rax
2:  mov eax, 228
.Lreal_call:
    lea rcx, [rip + 3f]
    jmp libos_door
3:  ret

.Lgettimeofday:
    mov eax, 96
    test rsi, rsi
    jnz .Lreal_call
    test rdi, rdi
    jz .Lreal_call
    push rdi
    mov rsi, rdi
    xor edi, edi
    call .Lclock_gettime
    pop rdi
    imul rdx, [rdi + 8], 274877907      # Divides by 1000.
    shr rdx, 38
    mov [rdi + 8], rdx
    ret

.Ltime:
    push rdi
    sub rsp, 16
    mov rsi, rsp
    xor edi, edi
    call .Lclock_gettime
    pop rax
    pop rdi
    pop rdi
    test rdi, rdi
    jz 1f
    mov [rdi], rax
1:  ret
.Lvdso_end:

# A `Public`. As a section that the linker's script doesn't name, it becomes the last page of our data.
.section .libos_public, "aw", @nobits
.globl libos_public
.hidden libos_public
    .p2align 12
libos_public:
    .zero 4096
