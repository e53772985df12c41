/* The guest's own ELF image: its relocations and its TLS template. */
#include "bindings.h"

enum { ET_DYN = 3, PT_TLS = 7, R_X86_64_NONE = 0, R_X86_64_RELATIVE = 8 };

struct elf_header {
    uint8_t ident[16];
    uint16_t type, machine;
    uint32_t version;
    uint64_t entry, segments_offset, sections_offset;
    uint32_t flags;
    uint16_t size, segment_size, segments;
};

struct elf_segment {
    uint32_t type, flags;
    uint64_t offset, address, physical_address, file_size, memory_size, alignment;
};

struct elf_relocation {
    uint64_t address;
    uint32_t type, symbol;
    uint64_t addend;
};

/* The linker defines these. */
#pragma GCC visibility push(hidden)
extern const struct elf_header __ehdr_start;
extern const struct elf_relocation __solo5_relocations_start[], __solo5_relocations_end[];
extern const char __solo5_domain_data_start[], __solo5_domain_data_end[];
#pragma GCC visibility pop

uintptr_t nabla_image_start(void)
{
    return (uintptr_t)&__ehdr_start;
}

/* How far the image is from where it was linked. */
static uintptr_t load_bias(void)
{
    return __ehdr_start.type == ET_DYN ? nabla_image_start() : 0;
}

void nabla_relocate_range(uintptr_t start, uintptr_t end)
{
    uintptr_t bias = load_bias();
    for (const struct elf_relocation *r = __solo5_relocations_start; r != __solo5_relocations_end; r++) {
        if (bias + r->address < start || bias + r->address >= end)
            continue;
        if (r->type == R_X86_64_RELATIVE)
            *(uintptr_t *)(bias + r->address) = bias + r->addend;
        else if (r->type != R_X86_64_NONE)
            nabla_abort("the image needs a dynamic linker; build it without ifuncs or shared libraries");
    }
}

void nabla_relocate(void)
{
    nabla_relocate_range(0, (uintptr_t)__solo5_domain_data_start);
    nabla_relocate_range((uintptr_t)__solo5_domain_data_end, UINTPTR_MAX);
}

struct tls_template nabla_tls_template(void)
{
    const struct elf_segment *segments = (const void *)(nabla_image_start() + __ehdr_start.segments_offset);
    for (const struct elf_segment *s = segments; s != segments + __ehdr_start.segments; s++) {
        if (s->type == PT_TLS && s->memory_size > 0)
            return (struct tls_template){
                .data = (const void *)(load_bias() + s->address),
                .data_size = s->file_size,
                .size = (s->memory_size + s->alignment - 1) & -s->alignment,
                .alignment = s->alignment,
            };
    }
    return (struct tls_template){.alignment = 1};
}
