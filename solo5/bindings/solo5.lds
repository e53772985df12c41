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
    domains 0x6e626c64; /* The crate solo5-abi says what it holds. */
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

    /* Protection domains may read from here to the start of their data. The gate takes no entry beyond the table. */
    .solo5.entries ALIGN(4K) : { *(.solo5.entries) . = ALIGN(8); } :data
    .solo5.domains : {
        KEEP(*(.solo5.domain_table))
        QUAD(SIZEOF(.solo5.domain_data))
        HIDDEN(__solo5_domains_start = .);
        KEEP(*(.solo5.domains))
        HIDDEN(__solo5_domains_end = .);
    } :data :domains
    .data.rel.ro : { *(.solo5.common) *(.data.rel.ro .data.rel.ro.*) } :data
    .got : { *(.got .igot) }
    .got.plt : { *(.got.plt .igot.plt) }
    /* The template starts on its strictest alignment, which may be that of a zeroed variable. */
    .tdata ALIGN(MAX(ALIGNOF(.tdata), ALIGNOF(.tbss))) : { *(.tdata .tdata.*) } :data :tls
    .tbss : { *(.tbss .tbss.* .tcommon) } :data :tls
    /* Each domain's sections NAME.0 and NAME.2 start a page, and its variables lie between them in NAME.1. */
    .solo5.domain_data : {
        HIDDEN(__solo5_domain_data_start = .);
        KEEP(*(SORT_BY_NAME(.solo5.domain.*)))
        HIDDEN(__solo5_domain_data_end = .);
    } :data
    .data : { *(.data .data.*) } :data
    .init_array ALIGN(8) : {
        PROVIDE_HIDDEN(__init_array_start = .);
        KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*) .init_array))
        PROVIDE_HIDDEN(__init_array_end = .);
    }
#ifndef FIXED
    /* Under its usual name, gdb would look here for the guest's address in a core dump, and not in the tender. */
    .dynamic.solo5 : { *(.dynamic) } :data :dynamic
#endif
    .bss : {
        PROVIDE(_edata = .);
        *(.bss .bss.* COMMON)
        PROVIDE(_end = .);
    } :data

    /DISCARD/ : { *(.note.GNU-stack .note.gnu.* .note.ABI-tag) }
}

ASSERT(SIZEOF(.note.solo5.abi) == 0 || SIZEOF(.note.solo5.manifest) > 0,
       "the guest has no manifest; link it with the output of solo5-elftool gen-manifest")
ASSERT(SIZEOF(.solo5.domain_data) == 0 || __solo5_domains_end > __solo5_domains_start,
       "the guest has variables for a protection domain, but defines none")
