/*
 * A guest has three segments: read-only, code, writable. The code has its pages
 * to itself, because with keys on every executable byte is scanned.
 *
 * The C preprocessor makes two scripts of this, with FIXED defined and without.
 */
ENTRY(_start)
/* The bindings come last, which is too late to draw this from an archive. */
EXTERN(solo5_app_main)

PHDRS {
    interp PT_INTERP;
    rodata PT_LOAD FILEHDR PHDRS FLAGS(4);
    text PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
#ifndef FIXED
    dynamic PT_DYNAMIC;
#endif
    tls PT_TLS;
    abi PT_NOTE;
    manifest PT_NOTE;
    unwind 0x6474e550; /* PT_GNU_EH_FRAME */
}

SECTIONS {
#ifdef FIXED
    . = 0x100000 + SIZEOF_HEADERS;
#else
    . = SIZEOF_HEADERS;
#endif

    .interp : { KEEP(*(.interp)) } :rodata :interp
    .note.solo5.abi : { KEEP(*(.note.solo5.abi)) } :rodata :abi
    .note.solo5.manifest : { KEEP(*(.note.solo5.manifest)) } :rodata :manifest
    .rodata : { *(.rodata .rodata.*) } :rodata
    .rela.dyn ALIGN(8) : {
        HIDDEN(__solo5_relocations_start = .);
        *(.rela.*)
        HIDDEN(__solo5_relocations_end = .);
    }
    .dynsym : { *(.dynsym) }
    .dynstr : { *(.dynstr) }
    .hash : { *(.hash) }
    .gnu.hash : { *(.gnu.hash) }
    .eh_frame_hdr : { *(.eh_frame_hdr) } :rodata :unwind
    .eh_frame : { KEEP(*(.eh_frame)) } :rodata
    .gcc_except_table : { *(.gcc_except_table .gcc_except_table.*) }

    .text ALIGN(4K) : {
        PROVIDE(_stext = .);
        *(.text .text.*)
        PROVIDE(_etext = .);
    } :text =0xcccccccc
    .plt : { *(.plt .iplt) }
    .plt.got : { *(.plt.got) }
    .plt.sec : { *(.plt.sec) }

    /* Padded with int3, so that nothing else in the file shares the code's last page. */
    .text.padding : { BYTE(0xcc) . = ALIGN(4K); } :text =0xcccccccc

    .data ALIGN(4K) : { *(.data.rel.ro .data.rel.ro.*) *(.data .data.*) } :data
    .got : { *(.got .igot) }
    .got.plt : { *(.got.plt .igot.plt) }
    .init_array ALIGN(8) : {
        PROVIDE_HIDDEN(__init_array_start = .);
        KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*) .init_array))
        PROVIDE_HIDDEN(__init_array_end = .);
    }
#ifndef FIXED
    /* Under its usual name, gdb would look here for the guest's address in a core dump, and not in the tender. */
    .dynamic.solo5 : { *(.dynamic) } :data :dynamic
#endif
    /* The template starts on its strictest alignment, which may be that of a zeroed variable. */
    .tdata ALIGN(MAX(ALIGNOF(.tdata), ALIGNOF(.tbss))) : { *(.tdata .tdata.*) } :data :tls
    .tbss : { *(.tbss .tbss.* .tcommon) } :data :tls
    .bss : {
        PROVIDE(_edata = .);
        *(.bss .bss.* COMMON)
        PROVIDE(_end = .);
    } :data

    /DISCARD/ : { *(.note.GNU-stack .note.gnu.* .note.ABI-tag) }
}

ASSERT(SIZEOF(.note.solo5.abi) == 0 || SIZEOF(.note.solo5.manifest) > 0,
       "the guest has no manifest; link it with the output of solo5-elftool gen-manifest")
