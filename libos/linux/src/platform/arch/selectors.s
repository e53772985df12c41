# Which of its process's cores the running code is on. It changes ecx and the flags.
#
# The number is kept in the selectors of ES and DS: the host keeps them for each task, 64-bit code has no use for them,
# and so FS and GS stay the program's. Each has one of eight values, and the product gathers their bits.

.macro find_core_number
    mov ecx, es
    shl ecx, 16
    mov cx, ds
    and ecx, [rip + libos_public + {selector_mask}]
    imul ecx, ecx, 0x10004
    shr ecx, 16
.endm
