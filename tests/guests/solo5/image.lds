/* The layout of Solo5's images. Version 2 adds an empty segment, and one that is all zeroes. */
ENTRY(_start)

PHDRS {
    text PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
#if VERSION > 1
    empty PT_LOAD FLAGS(4);
    bss PT_LOAD FLAGS(6);
#endif
    abi PT_NOTE;
    manifest PT_NOTE;
}

SECTIONS {
    . = 0x100000;
    .text : { *(.text .text.*) } :text
    .note.solo5.manifest ALIGN(4K) : { KEEP(*(.note.solo5.manifest)) } :text :manifest
    .note.solo5.abi : { KEEP(*(.note.solo5.abi)) } :text :abi
    .rodata : { *(.rodata .rodata.*) } :text
    .eh_frame : { *(.eh_frame) }
    .data ALIGN(4K) : { QUAD(0) *(.data .data.* .got .got.plt) } :data
#if VERSION > 1
    .bss ALIGN(4K) : { *(.bss .bss.* COMMON) } :bss
#else
    .bss : { *(.bss .bss.* COMMON) }
#endif
    _end = ALIGN(4K);
    /DISCARD/ : { *(.note.gnu.* .note.GNU-stack) }
}
