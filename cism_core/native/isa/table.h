/* Builds the shared tiles for the including file's instruction set, and lists them under NAME. */
#include "bounded_codes.h"
#include "code_tiles.h"
#include "float_tiles.h"
#include "pack_tiles.h"
#include "row_tiles.h"
#include "kv_tiles.h" /* after the rows' */
#ifdef BATCH_TILES
#include BATCH_TILES
#endif
#ifdef BOUNDED_TILES
#include BOUNDED_TILES
#endif

static const cism_tiles table = {
    .name = NAME,
    .multiply_codes = multiply_codes,
#ifdef BATCH_TILES
    .multiply_batch = multiply_batch,
#endif
    .multiply_panels = multiply_panels,
    .mix_values = mix_values,
    .encode_query = encode_query,
    .encode_kv = encode_kv,
    .attend_codes = attend_codes,
    .quantise = quantise,
    .quantise_bounded = quantise_bounded,
#ifdef BOUNDED_TILES
    .multiply_bounded = multiply_bounded,
#endif
    .narrow = narrow,
    .normalise = normalise,
    .activate = activate,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .find_above = find_above,
    .merge_softmax = merge_softmax,
    .pack = pack,
    .unpack = unpack,
    .scan = scan,
};
