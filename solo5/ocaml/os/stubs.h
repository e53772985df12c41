/* What every file of externals needs. */
#define CAML_NAME_SPACE
#include <caml/alloc.h>
#include <caml/bigarray.h>
#include <caml/memory.h>
#include <solo5_nabla.h>

/* A Cstruct.t is a record of a bigarray, an offset and a length. */
static inline uint8_t *bytes_of(value cstruct)
{
    return (uint8_t *)Caml_ba_data_val(Field(cstruct, 0)) + Long_val(Field(cstruct, 1));
}

static inline size_t size_of(value cstruct)
{
    return Long_val(Field(cstruct, 2));
}
