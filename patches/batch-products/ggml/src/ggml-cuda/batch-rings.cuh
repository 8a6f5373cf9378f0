#pragma once

// The two rings in shared memory through which a worker streams its units.
//
//   | input: input_slots chunks | barriers | table | weights of warp 0: weight_slots units of 16 rows | ... |
//
// All warps read the input, and two barriers a slot say when it is full and when it is free. Each warp fetches its own
// weights. So no warp waits for another unless it is several chunks ahead, and one decodes while another multiplies.

#include "batch-ptx.cuh"
#include "batch-table-types.cuh"

// How a kernel is laid out, if a row has so many bytes in a unit. The portable ones fit the 99 KiB that every card from
// Ampere on has.
template <int places_, bool hopper, int unit_bytes>
struct batch_shape {
    static constexpr bool halves    = unit_bytes == 2 * BATCH_COLUMNS;  // the rings have room for half the rows
    static constexpr int  places    = places_;
    static constexpr int  warps     = (hopper ? 16 : 8) / (halves ? 2 : 1);
    static constexpr int  threads   = WARP_SIZE * warps;
    static constexpr int  tile_rows = 16 * warps;
    static constexpr bool bulk      = hopper;
    static constexpr bool wgmma     = hopper && places > 16;

    // With few places the launches are short, and a join must fit beside the product for the two to overlap.
    static constexpr int registers = !hopper || halves || places > 40 ? 128 : places > 16 ? 96 : 80;

    // A deeper ring would delay that join's loads, and gains only in a prompt.
    static constexpr int most_weight_slots = places > 64 ? 4 : halves ? 3 : !hopper && places > 48 ? 3 : 2;

    // The tensor cores drain after each chunk, so it is a whole unit for as many places as the weights leave room for.
    static constexpr int most_whole = !hopper ? 16 : unit_bytes > BATCH_COLUMNS ? 32 : 64;

    static constexpr int slab_bytes  = 2 * BATCH_SLAB_COLUMNS * places;
    static constexpr int unit_slabs  = BATCH_COLUMNS / BATCH_SLAB_COLUMNS;
    static constexpr int chunk_slabs = places <= most_whole ? 4 : places <= (hopper ? 64 : 32) ? 2 : 1;
    static constexpr int chunk_bytes = chunk_slabs * slab_bytes;
    static constexpr int unit_chunks = unit_slabs / chunk_slabs;

    template <typename decoder>
    struct rings {
        // A row is copied in aligned pieces of 16 bytes. An odd pitch puts eight rows in different banks.
        static constexpr int pieces     = (decoder::bytes + 16 - decoder::align + 15) / 16;
        static constexpr int pitch      = 16 * (pieces | 1);
        static constexpr int slot_bytes = 16 * pitch;

        static constexpr int room         = 1024 * (hopper ? 227 : 99) - 128 - decoder::table_bytes;
        static constexpr int input_wanted = (unit_chunks == 4 ? 5 : 4) * chunk_bytes;
        static constexpr int weight_slots =
            std::clamp((room - input_wanted) / (warps * slot_bytes), 2, most_weight_slots);
        static constexpr int input_slots =
            std::min(unit_chunks > 1 ? 6 : 4, (room - weight_slots * warps * slot_bytes) / chunk_bytes);

        static constexpr int barriers_at = input_slots * chunk_bytes;
        static constexpr int table_at    = barriers_at + 128;
        static constexpr int weights_at  = table_at + decoder::table_bytes;
        static constexpr int bytes       = weights_at + warps * weight_slots * slot_bytes;

        static_assert(input_slots >= 2);
    };
};

#ifdef AMPERE_MMA_AVAILABLE

// The rows and the group of a tile.
struct batch_tile {
    int group;
    int matrix = 0;
    int row;  // the first, in that matrix

    __device__ batch_tile(const batch_product_args & args, const unsigned tile) : group(tile / args.tiling.row_tiles) {
        const int row_tile = tile - group * args.tiling.row_tiles;
#pragma unroll
        for (int i = 1; i < BATCH_MAX_MATRICES; ++i) {
            matrix += args.matrices[i].rows > 0 && row_tile >= args.matrices[i].first_tile;
        }
        row = (row_tile - args.matrices[matrix].first_tile) * args.tiling.tile_rows.z;
    }

    // The first row of a warp, in the tile.
    __device__ static int warp_row(const batch_product_args & args, const int warp) {
        return (args.next_input ? 8 : 16) * warp;
    }

    __device__ const char * weights(const batch_product_args & args, const int row_in_tile) const {
        const batch_matrix & m      = args.matrices[matrix];
        const int            expert = args.routes.groups ? args.routes.expert_of_group[group] : 0;
        return m.weights + expert * m.expert_bytes + size_t(row + row_in_tile) * args.row_bytes;
    }
};

// What is left of a worker's run of units.
struct batch_cursor {
    int tile;
    int unit;  // in the tile
    int left;

    // Returns whether a new tile begins.
    __device__ bool advance(const int tile_units) {
        --left;
        if (++unit < tile_units) {
            return false;
        }
        unit = 0;
        ++tile;
        return left > 0;
    }
};

// For a whole warp, which arrives at the barrier once. The copy is cut at each multiple of BATCH_INPUT_ALIGN.
template <int bytes>
static __device__ __forceinline__ void batch_copy_bulk(const uint32_t to, const char * from, const uint32_t barrier) {
    constexpr bool whole  = BATCH_INPUT_ALIGN % bytes == 0;
    constexpr int  pieces = whole ? 1 : (bytes - 1) / BATCH_INPUT_ALIGN + 2;

    asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF;"
                 "@one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; }"
                 :
                 : "r"(barrier), "n"(bytes)
                 : "memory");

    int done = 0;
    int cut  = whole ? bytes : BATCH_INPUT_ALIGN - uintptr_t(from) % BATCH_INPUT_ALIGN;
#pragma unroll
    for (int i = 0; i < pieces && done < bytes; ++i, done = cut, cut += BATCH_INPUT_ALIGN) {
        asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF;"
                     "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]; }"
                     :
                     : "r"(to + done), "l"(from + done), "r"(min(cut, bytes) - done), "r"(barrier)
                     : "memory");
    }
}

template <typename shape, typename decoder>
struct batch_weight_ring {
    using layout = typename shape::template rings<decoder>;

    const batch_product_args & args;
    const uint32_t             shared;
    const int                  warp;
    batch_cursor               next;  // to fetch

    const char * rows;      // this warp's first row in that tile, rounded down to 16 bytes
    int          offset;    // from there to this lane's piece of the first rows
    int          end;       // from there to the end of the last row that exists
    int          slot = 0;  // to read, and then to fill

    // One copy instruction fetches several whole rows of a unit.
    static constexpr int rows_at_once = WARP_SIZE / layout::pieces;

    __device__ static int lane_row() { return threadIdx.x % WARP_SIZE / layout::pieces; }

    __device__ static int lane_piece() { return threadIdx.x % WARP_SIZE % layout::pieces; }

    __device__ int slot_start() const {
        return layout::weights_at + (warp * layout::weight_slots + slot) * layout::slot_bytes;
    }

    __device__ void enter_tile() {
        const batch_tile tile(args, next.tile);
        const char *     first = tile.weights(args, tile.warp_row(args, warp));
        const int        odd   = uintptr_t(first) % 16;
        const int        count = min(16, args.matrices[tile.matrix].rows - tile.row - tile.warp_row(args, warp));

        rows   = first - odd;
        offset = odd + lane_row() * args.row_bytes + 16 * lane_piece();
        end    = count > 0 && lane_row() < rows_at_once ? odd + count * args.row_bytes : 0;
    }

    // Fetches the next unit into the slot that has just been read.
    __device__ void refill() {
        __syncwarp();
        if (next.left > 0) {
            const uint32_t to        = shared + slot_start() + lane_row() * layout::pitch + 16 * lane_piece();
            const int      lower_end = args.next_input ? end : end - 8 * args.row_bytes;
#pragma unroll
            for (int row = 0; row < 8; row += rows_at_once) {
                int from = offset + next.unit * decoder::bytes + row * args.row_bytes;
                from &= decoder::align < 16 ? ~15 : ~0;

                const bool in_half = row + rows_at_once <= 8 || row + lane_row() < 8;
                if (in_half && from < end) {
                    batch_copy_16(to + row * layout::pitch, rows + unsigned(from));
                }
                if (in_half && from < lower_end) {
                    batch_copy_16(to + (8 + row) * layout::pitch, rows + args.lower_bytes + unsigned(from));
                }
            }
            if (next.advance(args.tiling.tile_units)) {
                enter_tile();
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        slot = slot + 1 < layout::weight_slots ? slot + 1 : 0;
    }

    __device__ void start() {
        enter_tile();
#pragma unroll 1
        for (int i = 0; i < layout::weight_slots; ++i) {
            refill();
        }
    }

    // Returns where the unit's first row lies in shared memory.
    __device__ int wait() const {
        asm volatile("cp.async.wait_group %0;" ::"n"(layout::weight_slots - 1) : "memory");
        __syncwarp();
        return slot_start();
    }
};

template <typename shape, typename decoder>
struct batch_input_ring {
    using layout = typename shape::template rings<decoder>;

    // A slot is filled this many chunks after it was read, when the slowest warp has probably left it.
    static constexpr int lag = layout::input_slots >= 4 ? 2 : 1;

    const batch_product_args & args;
    const uint32_t             shared;
    const int                  warp;
    batch_cursor               next;  // to fetch, counted in chunks

    int group_start = 0;  // the first chunk of that tile's group
    int slot        = 0;  // to read
    int parity      = 0;

    __device__ static uint32_t full(const uint32_t shared, const int slot) {
        return shared + layout::barriers_at + 16 * slot;
    }

    __device__ static uint32_t vacant(const uint32_t shared, const int slot) { return full(shared, slot) + 8; }

    __device__ static void make_barriers(const uint32_t shared) {
        if (threadIdx.x < layout::input_slots) {
            batch_barrier_init(full(shared, threadIdx.x), shape::bulk ? 1 : shape::threads);
            batch_barrier_init(vacant(shared, threadIdx.x), shape::warps);
            if constexpr (shape::bulk) {
                asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            }
        }
        __syncthreads();
    }

    // A whole warp, since a wait in one thread would keep the compiler from using uniform registers.
    __device__ bool fetches() const { return !shape::bulk || warp == 0; }

    __device__ int tile_chunks() const { return args.tiling.tile_units * shape::unit_chunks; }

    __device__ void enter_tile() { group_start = unsigned(next.tile) / args.tiling.row_tiles * tile_chunks(); }

    __device__ void fetch(const int into) {
        const char *   from = args.input + size_t(group_start + next.unit) * shape::chunk_bytes;
        const uint32_t to   = shared + into * shape::chunk_bytes;

        if constexpr (shape::bulk) {
            batch_copy_bulk<shape::chunk_bytes>(to, from, full(shared, into));
        } else {
#pragma unroll
            for (int i = 0; i < shape::chunk_bytes; i += 16 * shape::threads) {
                if (i + 16 * shape::threads <= shape::chunk_bytes || i + 16 * threadIdx.x < shape::chunk_bytes) {
                    batch_copy_16(to + i + 16 * threadIdx.x, from + i + 16 * threadIdx.x);
                }
            }
            asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full(shared, into)) : "memory");
        }
        if (next.advance(tile_chunks())) {
            enter_tile();
        }
    }

    __device__ void start() {
        next.unit *= shape::unit_chunks;
        next.left *= shape::unit_chunks;
        if (fetches()) {
            enter_tile();
#pragma unroll 1
            for (int i = 0; i <= layout::input_slots - lag && next.left > 0; ++i) {
                fetch(i);
            }
        }
    }

    // Returns the address of the chunk.
    __device__ uint32_t wait() const {
        batch_barrier_wait(full(shared, slot), parity);
        return shared + slot * shape::chunk_bytes;
    }

    // Gives up the chunk that has been added to the sums, and fetches one more.
    __device__ void refill(const float (&sums)[shape::places / 2]) {
        // An arrival does not wait for ldmatrix, which a bulk copy can then overtake. So its address depends on the
        // sums, through a zero that the compiler cannot know.
        uint32_t after = 0;
        if constexpr (shape::bulk && !shape::wgmma) {
#pragma unroll
            for (int j = 0; j < shape::places / 8; ++j) {
                after |= __float_as_uint(sums[4 * j]) & (unsigned(args.columns) % BATCH_SLAB_COLUMNS);
            }
        }
        batch_barrier_arrive(vacant(shared, slot) + after);
        if (fetches() && next.left > 0) {
            // In the first round, the wait for the round before returns at once.
            const bool wraps = slot < lag - 1;
            const int  into  = slot - (lag - 1) + (wraps ? layout::input_slots : 0);
            batch_barrier_wait(vacant(shared, into), parity ^ wraps);
            fetch(into);
        }
        __syncwarp();
        if (++slot == layout::input_slots) {
            slot = 0;
            parity ^= 1;
        }
    }
};

#endif  // AMPERE_MMA_AVAILABLE
