/* The note that tells a tender which ABI the image speaks. */
#include "solo5_nabla_abi.h"

__attribute__((used, aligned(4), section(".note.solo5.abi"))) static const struct {
    uint32_t owner_size, content_size, type;
    char owner[8];
    uint32_t target, version, reserved[2];
} abi_note = {6, 16, NABLA_ABI_NOTE_TYPE, "Solo5", NABLA_ABI_TARGET, NABLA_ABI_VERSION, {0, 0}};
