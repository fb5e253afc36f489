/* Builds the shared tiles for the including file's instruction set, and lists them under NAME. */
#include "row_tiles.h" /* first, as the others build on it */
#include "bounded_codes.h"
#include "code_tiles.h"
#include "float_tiles.h"
#include "pack_tiles.h"
#include "kv_tiles.h"
#include "state_tiles.h"
#ifdef MADD_TILES
#include "madd_tiles.h"
#else
TILE void multiply_codes(const cism_unit *unit, cism_codes inputs, int tokens, float *out, size_t out_stride) {
    WITH_FORMAT(unit->format, code_passes, unit, inputs.groups, tokens, out, out_stride);
}
#endif
#ifdef BOUNDED_TILES
#include BOUNDED_TILES
#endif

static const cism_tiles table = {
    .name = NAME,
    .multiply_codes = multiply_codes,
    .multiply_panels = multiply_panels,
    .mix_values = mix_values,
    .encode_query = encode_query,
    .encode_kv = encode_kv,
    .attend_codes = attend_codes,
    .quantise = quantise,
#ifdef MADD_TILES
    .split_signs = split_signs,
#endif
    .quantise_bounded = quantise_bounded,
#ifdef BOUNDED_TILES
    .multiply_bounded = multiply_bounded,
#endif
    .narrow = narrow,
    .normalise = normalise,
    .activate = activate,
    .convolve = convolve,
    .decay_sums = decay_sums,
    .write_and_read = write_and_read,
    .find_decays = find_decays,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .find_above = find_above,
    .merge_softmax = merge_softmax,
    .pack = pack,
    .unpack = unpack,
    .scan = scan,
    .spin = spin,
};
