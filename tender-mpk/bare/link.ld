/* Three segments, so that a start costs few page faults and no constant is executable. */
ENTRY(_start)

PHDRS {
    headers PT_PHDR PHDRS;
    constants PT_LOAD FILEHDR PHDRS FLAGS(4);
    code PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
    dynamic PT_DYNAMIC FLAGS(6);
    stack PT_GNU_STACK FLAGS(6);
}

SECTIONS {
    . = SIZEOF_HEADERS;
    .note.gnu.build-id : { *(.note.gnu.build-id) } :constants
    .dynsym : { *(.dynsym) }
    .gnu.hash : { *(.gnu.hash) }
    .dynstr : { *(.dynstr) }
    .rela.dyn : ALIGN(8) {
        HIDDEN(__relocations_start = .);
        *(.rela.dyn .rela.*)
        HIDDEN(__relocations_end = .);
    }
    .rodata : { *(.rodata .rodata.*) }
    .eh_frame_hdr : { *(.eh_frame_hdr) }
    .eh_frame : { KEEP(*(.eh_frame)) }

    . = ALIGN(4096);
    .text : { *(.text .text.*) } :code

    . = ALIGN(4096);
    .dynamic : { HIDDEN(__relocated_start = .); *(.dynamic) } :data :dynamic
    /* The core's reporter reads these constants without the tender's key, so there they have their own page. */
    .data.rel.ro : { *(.data.rel.ro .data.rel.ro.* .got .got.plt) . = ALIGN(DEFINED(gate_keyed) ? 4096 : 8); } :data
    .data : { HIDDEN(__data_start = .); *(.data .data.*) } :data
    /* The plan and the pools of ranges are large and mostly untouched, so they come last. */
    .bss : { *(.bss .bss.[!p]*) *(.bss.plan) *(.bss.*) . = ALIGN(4096); HIDDEN(__data_end = .); }
    /* What isn't under the tender's key. */
    .open (NOLOAD) : { *(.open.report) *(.open) }
}
