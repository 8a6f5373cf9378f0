#pragma once

// Which tiles a block of decode attention takes. Each token has blocks of its own, in proportion to its length. Where
// that would leave much of the card idle, the blocks take equal stretches of all the tokens' tiles instead:
//
//   tokens   |:    0    |:    1    |: 2|:    3    |     : is the cost of beginning a token
//   blocks   |      0      |      1      |      2     |

#include "fattn-decode-common.cuh"

// Beginning and ending a token takes a block as long as this many tiles for each of its warps.
constexpr int FATTN_DECODE_TOKEN_COST = 4;

#ifdef AMPERE_MMA_AVAILABLE

struct fattn_decode_share {
    int  token;  // negative for a block with no work
    int  part;
    int  n_parts;
    int  slot;  // of its result, among the parts of all the tokens
    int  tile_begin;
    int  tile_end;
    int  tile_step;
    bool more;  // the block has a share of the next token too
};

// Every warp works out the share of the block for itself: its first one, of this token or a later.
template <bool several>
static __device__ __forceinline__ fattn_decode_share fattn_decode_find_share(const fattn_decode_args & a,
                                                                             const int n_warps, const int from) {
    const int lane = threadIdx.x;

    const auto load = [&](const int s) { return s < a.n_tokens ? __ldcg(a.scan.tiles + s) : make_int2(0, 0); };

    // the first loads wait together
    const int2 held[2] = { load(lane), several ? load(lane + WARP_SIZE) : int2{} };

    const auto tiles_of = [&](const int s) {
        return s < WARP_SIZE || !several ? held[0] : s < 2 * WARP_SIZE ? held[1] : load(s);
    };

    // even a token that sees nothing needs a block, to write its result
    const auto length_of = [&](const int s) {
        const int2 tiles = tiles_of(s);
        return s < a.n_tokens ? max(1, tiles.y - tiles.x) : 0;
    };

    int total = 0;
#pragma unroll 1
    for (int s = lane; s < a.n_tokens; s += WARP_SIZE) {
        total += length_of(s);
    }
    total = __reduce_add_sync(0xFFFFFFFF, total);

    const int per_part = max(n_warps, (total + a.n_slots - 1) / a.n_slots);

    const auto parts_of = [&](const int length) {
        return min((length + per_part - 1) / per_part, max(1, int(sqrtf(a.parts_factor * length))));
    };

    int stretch = 0;  // of each block, or 0 if the tokens have blocks of their own
    if (several && total > a.n_resident * a.token_cost && int(gridDim.x) <= a.n_places) {
        int blocks       = 0;
        int longest      = 0;
        int longest_part = 0;
#pragma unroll 1
        for (int s = lane; s < a.n_tokens; s += WARP_SIZE) {
            const int length  = length_of(s);
            const int n_parts = parts_of(length);

            blocks += n_parts;
            longest      = max(longest, length);
            longest_part = max(longest_part, (length + n_parts - 1) / n_parts);
        }
        const int waves = (__reduce_add_sync(0xFFFFFFFF, blocks) * gridDim.x + a.n_places - 1) / a.n_places;
        const int equal = max((total + a.n_tokens * a.token_cost + a.n_resident - 1) / a.n_resident,
                              int(sqrtf(__reduce_max_sync(0xFFFFFFFF, longest) / a.parts_factor)));

        // a stretch begins one token more than it is charged for, and its parts have to be combined
        stretch = equal + 3 * a.token_cost / 2 < waves * (__reduce_max_sync(0xFFFFFFFF, longest_part) + a.token_cost) ?
                      equal :
                      0;
    }

    // With stretches, the blocks that are too many come first. They would otherwise have to wait for a place, only to
    // end.
    const int block = blockIdx.y - (stretch ? gridDim.y - a.n_resident : 0);

#pragma unroll 1
    for (int s0 = 0, before = 0; s0 < a.n_tokens && block >= 0; s0 += WARP_SIZE) {
        const int  s      = s0 + lane;
        const int2 tiles  = tiles_of(s);
        const int  length = length_of(s);
        const int  size   = length == 0 ? 0 : stretch ? length + a.token_cost : parts_of(length);
        const int  end    = before + warp_prefix_inclusive_sum(size);

        // the token's blocks
        const int first = stretch ? (end - length) / stretch : end - size;
        const int last  = stretch ? (end - 1) / stretch : end - 1;

        if (const uint32_t mine =
                __ballot_sync(0xFFFFFFFF, length > 0 && s >= from && first <= block && block <= last)) {
            const auto pick = [&](const int value) { return __shfl_sync(0xFFFFFFFF, value, __ffs(mine) - 1); };

            const int token   = pick(s);
            const int part    = pick(block - first);
            const int n_parts = pick(last - first + 1);
            if (!stretch) {
                return { token, part, n_parts, block, pick(tiles.x) + part * n_warps, pick(tiles.y), n_parts * n_warps,
                         false };
            }
            const int begin = tiles.x + block * stretch - (end - length);
            const int left  = (block + 1) * stretch - pick(end);

            // from one share to the next the block or the token goes up, so their sum is unique
            return { token,
                     part,
                     n_parts,
                     block + token,
                     pick(max(tiles.x, begin)),
                     pick(min(tiles.y, begin + stretch)),
                     n_warps,
                     left > a.token_cost && token + 1 < a.n_tokens };
        }
        before = __shfl_sync(0xFFFFFFFF, end, WARP_SIZE - 1);
    }
    return { -1, 0, 0, 0, 0, 0, 0, false };
}

#endif  // AMPERE_MMA_AVAILABLE
