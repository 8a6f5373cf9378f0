#pragma once

// How a launch of mul_mat_vec_stream divides its rows among the blocks, and a block's shared memory:
//
//   | table | input, and later the partial sums | ... | stage 1 | stage 0 |

#include "mmv-stream-input.cuh"
#include "mmv-stream-result.cuh"
#include "mmv-stream-small-types.cuh"

static constexpr int MMV_STREAM_GROUP      = 8;
static constexpr int MMV_STREAM_MAX_STAGES = 6;
static constexpr int MMV_STREAM_WIDE_INPUT = 24576;  // columns of all the tokens

// Of where a copy starts, in both memories. At 16 bytes, which would suffice, bulk copies are up to a tenth slower.
static constexpr int MMV_STREAM_ALIGN = 128;

// Beyond three stages, a ring grows only to this size. More would delay the input, which queues behind it.
static constexpr int MMV_STREAM_RING_BYTES = 72 * 1024;

// Weights times tokens for each SM, up to which a matrix that all tokens share may be read for each of them.
static constexpr int MMV_STREAM_LITTLE_WORK   = 600000;
static constexpr int MMV_STREAM_LITTLE_HALVES = 75000;

struct mmv_stream_layout {
    uint3 lanes;     // threads for a row of a segment, for fastdiv
    uint3 segments;  // likewise
    uint3 parts;     // likewise, of the rows: a block for each, and with MMV_STREAM_EXPERTS_IN for each expert
    int   part_rows;
    int   long_parts;  // have one row more
    int   rows;        // of a segment in a stage
    int   row_size;    // bytes
    int   step;        // bytes of a segment in a stage
    int   pitch;       // the same in shared memory
    int   stage_size;
    int   n_stages;
    int   n_clear;     // of the input; the others lie on it for lack of room, and wait until it is in registers
    int   block_size;  // bytes of the blocks that load() gets
    int   block_log;   // of the units that share them
    int   n_groups;    // of a row
    int   sums_pitch;  // bytes of a row's partial sums
    int   table_size;  // bytes
    bool  quarters;
    bool  general_result;
    bool  spare_warp;  // the last warp has no weights, so it makes the bulk copies
};

struct mmv_stream_launch : mmv_stream_args {
    int               block_ends[MMV_STREAM_MAX_JOBS];  // a job has the blocks from the end of the one before it
    mmv_stream_layout layouts[MMV_STREAM_MAX_JOBS];

    const char * quantized;  // the input, if a launch of its own has done that

    int n_apart;  // rows of the grid
    int chunks;   // that a thread has of F16 or BF16 weights, or else 0
    int staged_cols;
    int front_offset;  // before the front lies the type's table, if it has one
    int ring_end;      // from the front, which is where the input begins
    int size;
};

// The system takes 1 KiB of shared memory for each block, and the static arrays take less than 512 bytes.
// These two sizes fit on an SM together, but the larger does not fit twice.
static int mmv_stream_smaller_half(const int device) {
    return (ggml_cuda_card_of(device).shared - 1024) / 2 - 512 - 1024;
}

static int mmv_stream_larger_half(const int device) {
    return mmv_stream_smaller_half(device) + 2048;
}

static bool mmv_stream_has_experts(const mmv_stream_job & job) {
    return job.kind == MMV_STREAM_EXPERTS_IN || job.kind == MMV_STREAM_EXPERTS_OUT;
}

static int mmv_stream_segments(const mmv_stream_args & a, const mmv_stream_job & job) {
    return job.kind == MMV_STREAM_EXPERTS_OUT ? a.routing.n_used : mmv_stream_is_paired(job) ? 2 : 1;
}

static int mmv_stream_lanes(const int ncols, const int chunks) {
    const int own = chunks ? 8 * chunks : 64;
    return GGML_PAD((ncols + own - 1) / own, MMV_STREAM_GROUP);
}

// Experts have no kernel for wide rows.
static int mmv_stream_chunks(const mmv_stream_args & a) {
    const bool wide = std::any_of(a.jobs, a.jobs + a.n_jobs, [&](const mmv_stream_job & job) {
        return mmv_stream_segments(a, job) * mmv_stream_lanes(a.input.ncols, MMV_HALF_CHUNKS) > MMV_STREAM_THREADS;
    });
    return !mmv_is_half(a.jobs[0].type) ? 0 : wide && a.routing.n_used == 0 ? 2 * MMV_HALF_CHUNKS : MMV_HALF_CHUNKS;
}

static int mmv_stream_staged_size(const mmv_stream_launch & a) {
    return a.chunks ? a.staged_cols * sizeof(float) : mmv_stream_staged::size(a.staged_cols);
}

// The rows of the grid, or 0 if there are too many tokens.
static int mmv_stream_tokens_apart(const ggml_cuda_card & card, const mmv_stream_launch & a) {
    const int  ntokens = a.input.ntokens;
    const bool few     = ntokens <= mmv_stream_max_tokens(a.jobs[0].type);

    if (ntokens > (card.bulk ? MMV_STREAM_MAX_APART : MMV_STREAM_FEW_APART)) {
        return 0;
    }

    double work = 0.0;  // beside the experts
    for (int i = 0; i < a.n_jobs; ++i) {
        if (!mmv_stream_has_experts(a.jobs[i])) {
            work += double(a.jobs[i].nrows) * a.input.ncols * ntokens * (mmv_stream_is_paired(a.jobs[i]) ? 2 : 1);
        }
    }
    const bool little =
        ntokens == 1 || work <= double(a.chunks ? MMV_STREAM_LITTLE_HALVES : MMV_STREAM_LITTLE_WORK) * card.nsm;

    if (std::any_of(a.jobs, a.jobs + a.n_jobs, mmv_stream_has_experts)) {
        // where many tokens would choose the same expert, it pays to sort them, and sooner for larger weights
        const double most_choices = (a.chunks ? 0.5 : card.bulk ? 1.2 : 1.0) * a.routing.n_experts;
        return little && (few || ntokens * a.routing.n_used <= most_choices) ? ntokens : 0;
    }
    return few ? 1 : little ? ntokens : 0;
}

// The tokens that a block multiplies. Only on the fastest memory does it pay not to round two up.
static int mmv_stream_block_tokens(const mmv_stream_launch & a, const bool bulk) {
    return a.n_apart == a.input.ntokens ? 1 : a.input.ntokens == 2 && bulk ? 2 : MMV_STREAM_MAX_TOKENS;
}

// Divides about n_blocks among the jobs by their bytes.
static void mmv_stream_divide(mmv_stream_launch & a, const int n_blocks) {
    const auto copies = [&](const int i) { return a.jobs[i].kind == MMV_STREAM_EXPERTS_IN ? a.routing.n_used : 1; };
    const auto bytes  = [&](const int i) {
        return double(a.jobs[i].nrows) * a.layouts[i].row_size * a.layouts[i].segments.z * copies(i);
    };

    double left = 0.0;
    for (int i = 0; i < a.n_jobs; ++i) {
        left += bytes(i);
    }

    for (int i = 0, end = 0; i < MMV_STREAM_MAX_JOBS; ++i) {
        if (i < a.n_jobs) {
            const int spare  = n_blocks - end - (a.n_jobs - 1 - i);
            const int blocks = std::min<int>(std::lround((n_blocks - end) * bytes(i) / left), spare);
            const int parts  = std::clamp(blocks / copies(i), 1, a.jobs[i].nrows);

            a.layouts[i].parts      = init_fastdiv_values(parts);
            a.layouts[i].part_rows  = a.jobs[i].nrows / parts;
            a.layouts[i].long_parts = a.jobs[i].nrows % parts;

            end += parts * copies(i);
            left -= bytes(i);
        }
        a.block_ends[i] = end;
    }
}

// Whether some SMs would work long after the others. That happens if a block has much of an expert, and either starts
// late or is one of only a few that share an SM.
static bool mmv_stream_straggles(const ggml_cuda_card & card, const mmv_stream_launch & a) {
    for (int i = 0; i < a.n_jobs && card.bulk && a.n_apart > MMV_STREAM_MAX_TOKENS; ++i) {
        if (a.jobs[i].kind == MMV_STREAM_EXPERTS_IN) {
            const int  parts = a.layouts[i].parts.z;
            const bool late  = a.block_ends[MMV_STREAM_MAX_JOBS - 1] * a.n_apart > 2 * card.nsm;
            const bool few   = parts == 1 && a.routing.n_used * a.n_apart < 1.1 * card.nsm;

            return parts < std::min(3, a.jobs[i].nrows) && (late || few);
        }
    }
    return false;
}

// Gives each job the stages that fit behind the partial sums, and unless on_input behind the input. False if they are
// too few.
static bool mmv_stream_place_ring(mmv_stream_launch & a, const int sums, const int budget, const bool on_input) {
    const int staged = mmv_stream_staged_size(a);
    const int front  = GGML_PAD(std::max(staged, sums), MMV_STREAM_ALIGN);

    a.ring_end = front;
    for (int i = 0; i < a.n_jobs; ++i) {
        mmv_stream_layout & layout = a.layouts[i];

        const int needed = (layout.part_rows + (layout.long_parts > 0) + layout.rows - 1) / layout.rows;
        const int wanted = std::clamp(MMV_STREAM_RING_BYTES / layout.stage_size, 3, MMV_STREAM_MAX_STAGES);

        layout.n_stages = std::min({ (budget - (on_input ? sums : front)) / layout.stage_size, needed, wanted });
        if (front > budget || layout.n_stages < std::min(needed, 2)) {
            return false;
        }
        a.ring_end = std::clamp(front + layout.n_stages * layout.stage_size, a.ring_end, budget);
    }
    for (int i = 0; i < a.n_jobs; ++i) {
        a.layouts[i].n_clear = std::min(a.layouts[i].n_stages, (a.ring_end - staged) / a.layouts[i].stage_size);
    }
    a.size = a.front_offset + a.ring_end;
    return true;
}

// Divides the blocks among the jobs, and the shared memory between input and ring. False if they do not fit.
static bool mmv_stream_lay_out(const int device, mmv_stream_launch & a) {
    const ggml_cuda_card card = ggml_cuda_card_of(device);

    a.chunks  = mmv_stream_chunks(a);
    a.n_apart = mmv_stream_tokens_apart(card, a);

    const int ncols = a.input.ncols;
    const int nt    = mmv_stream_block_tokens(a, card.bulk);

    if (ncols % 64 != 0 || a.n_apart == 0) {
        return false;
    }

    const bool shares = nt == 1 && a.chunks <= MMV_HALF_CHUNKS;  // its SM
    const int  shared = !card.bulk ? std::min(card.shared, 99 * 1024) - 512 :
                        shares     ? mmv_stream_smaller_half(device) :
                                     card.shared - 512;

    a.staged_cols = ncols * a.input.ntokens / a.n_apart;

    int stage_size = 0;  // the largest
    for (int i = 0; i < a.n_jobs; ++i) {
        const mmv_stream_job & job    = a.jobs[i];
        mmv_stream_layout &    layout = a.layouts[i];

        if (!(a.chunks ? mmv_is_half(job.type) : mmv_stream_describe_type(job.type, layout)) || job.nrows > (1 << 20) ||
            (mmv_stream_has_experts(job) &&
             (a.routing.n_used > MMV_STREAM_MAX_USED || a.routing.n_experts > MMV_STREAM_MAX_EXPERTS))) {
            return false;
        }
        if (job.kind == MMV_STREAM_EXPERTS_OUT) {
            a.staged_cols = ncols * a.routing.n_used;
        }

        const int segments = mmv_stream_segments(a, job);
        const int lanes    = mmv_stream_lanes(ncols, a.chunks);
        if (segments * lanes > MMV_STREAM_THREADS) {
            return false;
        }

        layout.segments = init_fastdiv_values(segments);
        layout.lanes    = init_fastdiv_values(lanes);
        layout.rows     = MMV_STREAM_THREADS / (segments * lanes);
        layout.row_size = ggml_row_size(job.type, ncols);
        layout.step     = layout.rows * layout.row_size;

        // with room for the skew, and for reads as far as the word after the row's last
        layout.pitch      = GGML_PAD(layout.step + MMV_STREAM_ALIGN + 2 * (layout.row_size % 4), MMV_STREAM_ALIGN);
        layout.stage_size = segments * layout.pitch;
        layout.n_groups   = segments * lanes / MMV_STREAM_GROUP;
        layout.sums_pitch = ((layout.n_groups * nt) | 1) * sizeof(float);  // odd, for the banks
        layout.spare_warp = layout.rows * segments * lanes <= MMV_STREAM_THREADS - WARP_SIZE;

        layout.general_result = mmv_stream_has_general_result(job);

        a.front_offset = std::max(a.front_offset, layout.table_size);
        stage_size     = std::max(stage_size, layout.stage_size);
    }

    const int budget = shared - a.front_offset;

    // The sums get the room of a quantized input for nothing, whereas the ring needs that of floats.
    const int share = budget / (nt == 1 ? 6 : 3);
    const int most_sums =
        a.chunks ? std::min(share, budget - 2 * stage_size) : std::max(share, mmv_stream_staged_size(a));

    // One block for each SM, or more if the partial sums of one would crowd out its ring. Tokens that stay apart take
    // both places on an SM: they are short of warps, and an SM that got two of fewer blocks would hold up the rest.
    int sums = INT_MAX;
    for (int waves = a.n_apart > 1 && card.bulk ? 2 : 1; sums > most_sums || mmv_stream_straggles(card, a); ++waves) {
        if (waves * card.nsm > 4096) {
            return false;
        }
        mmv_stream_divide(a, waves * card.nsm / a.n_apart);

        sums = 0;
        for (int i = 0; i < a.n_jobs; ++i) {
            sums = std::max(sums, (a.layouts[i].part_rows + 1) * a.layouts[i].sums_pitch);
        }
    }

    if (!a.chunks && mmv_stream_place_ring(a, sums, budget, false)) {
        return true;
    }
    return (a.chunks || !card.bulk) && mmv_stream_place_ring(a, sums, budget, true);
}
