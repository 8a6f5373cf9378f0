#include "getrows.cuh"
#include "guess.cuh"
#include "overlap.h"

#include "ggml-backend-impl.h"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

// Token i belongs to cell i % GUESS_CELLS and to set i % GUESS_SETS. If k sets reach some value then k tokens do, so the
// maxima of the sets give a floor for the top k, and only the few cells that reach it are read a second time.

static constexpr int GUESS_CELLS   = 8192;
static constexpr int GUESS_SETS    =  256;
static constexpr int GUESS_THREADS = 1024; // and the most cells and tokens above the floor; any more may cost a wrong guess

static_assert(GGML_GUESS_MAX_TOP_K + GGML_GUESS_MAX_BANNED <= GUESS_SETS, "too few sets for a floor");

static constexpr int GUESS_ROWS = 8; // of a launch, whose arguments hold their samplers

struct guess_rows {
    ggml_guess_params params[GUESS_ROWS];
};

// A race has no sorted tokens for top-p to cut. It sums their weights in bins by logit, and cuts after a whole bin.

static constexpr int GUESS_BINS        = 4096;
static constexpr int GUESS_BINS_PER_E  =  128; // for each factor e of probability
static constexpr int GUESS_RACE_BLOCKS =   64;

struct guess_race_state {
    float weights[GUESS_BINS];

    unsigned long long winner; // see guess_entry
};

static __global__ void guess_adjust(float * logits, const int n_vocab, const guess_rows rows) {
    ggml_cuda_pdl_lc();

    const ggml_guess_params & params = rows.params[blockIdx.y];

    // no kernel writes the list, so it can be fetched before the wait
    const int i = blockIdx.x*blockDim.x + threadIdx.x;
    ggml_sample_adjustment token = {};
    if (i < params.n_adjusted) {
        token = { __ldcv(&params.adjusted[i].id), __ldcv(&params.adjusted[i].bias), __ldcv(&params.adjusted[i].count),
                  __ldcv(&params.adjusted[i].dry) };
    }

    ggml_cuda_pdl_sync();

    if (i < params.n_adjusted) {
        float & logit = logits[int64_t(blockIdx.y)*n_vocab + token.id];
        logit = ggml_sample_adjust(logit, token, params.penalties);
    }
}

static __global__ void guess_maxima(const float * logits, const int n_vocab, float * maxima, guess_race_state * races) {
    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    const int cell = blockIdx.x*blockDim.x + threadIdx.x;

    if (cell < GUESS_BINS) {
        races[blockIdx.y].weights[cell] = 0.0f;
    } else if (cell == GUESS_BINS) {
        races[blockIdx.y].winner = 0;
    }

    float best = -INFINITY;
#pragma unroll 16
    for (int id = cell; id < n_vocab; id += GUESS_CELLS) {
        best = fmaxf(best, logits[int64_t(blockIdx.y)*n_vocab + id]);
    }
    maxima[blockIdx.y*GUESS_CELLS + cell] = best;
}

// every thread gets the result
template <typename T>
static __device__ T guess_block_max(T own) {
    __shared__ T of_warp[GUESS_THREADS/WARP_SIZE];

    static_assert(GUESS_THREADS/WARP_SIZE == WARP_SIZE, "one lane for each warp");

#pragma unroll
    for (int round = 0; round < 2; ++round) {
#pragma unroll
        for (int offset = WARP_SIZE/2; offset > 0; offset /= 2) {
            const T other = __shfl_xor_sync(0xffffffff, own, offset);
            own = other > own ? other : own;
        }
        if (round == 0) {
            if (threadIdx.x % WARP_SIZE == 0) {
                of_warp[threadIdx.x/WARP_SIZE] = own;
            }
            __syncthreads();
            own = of_warp[threadIdx.x % WARP_SIZE];
        }
    }
    __syncthreads();

    return own;
}

static __device__ float guess_top(const float * maxima) {
    float top = -INFINITY;
#pragma unroll
    for (int j = 0; j < GUESS_CELLS/GUESS_THREADS; ++j) {
        top = fmaxf(top, maxima[blockIdx.y*GUESS_CELLS + j*GUESS_THREADS + threadIdx.x]);
    }
    return guess_block_max(top);
}

// GUESS_BINS for what is too faint to count, and for NaN
static __device__ int guess_bin(const float gap) {
    return gap > -float(GUESS_BINS/GUESS_BINS_PER_E) ? int(-gap*GUESS_BINS_PER_E) : GUESS_BINS;
}

__launch_bounds__(GUESS_THREADS, 1)
static __global__ void guess_weigh(const float * logits, const int n_vocab, const float * maxima, const guess_rows rows, guess_race_state * races) {
    ggml_cuda_pdl_lc();

    __shared__ float weights[GUESS_BINS];
    for (int bin = threadIdx.x; bin < GUESS_BINS; bin += GUESS_THREADS) {
        weights[bin] = 0.0f;
    }

    ggml_cuda_pdl_sync();

    if (rows.params[blockIdx.y].top_k > 0 || rows.params[blockIdx.y].top_p >= 1.0f) {
        return;
    }

    const float top = guess_top(maxima);

#pragma unroll 4
    for (int id = blockIdx.x*GUESS_THREADS + threadIdx.x; id < n_vocab; id += GUESS_RACE_BLOCKS*GUESS_THREADS) {
        const float gap = logits[int64_t(blockIdx.y)*n_vocab + id] - top;
        if (const int bin = guess_bin(gap); bin < GUESS_BINS) {
            atomicAdd(&weights[bin], expf(gap));
        }
    }
    __syncthreads();

    for (int bin = threadIdx.x; bin < GUESS_BINS; bin += GUESS_THREADS) {
        if (weights[bin] > 0.0f) {
            atomicAdd(&races[blockIdx.y].weights[bin], weights[bin]);
        }
    }
}

// the last bin that top-p keeps
static __device__ int guess_last_bin(const float * weights, const float top_p) {
    constexpr int n_own = GUESS_BINS/GUESS_THREADS;

    __shared__ float of_warp[GUESS_THREADS/WARP_SIZE];

    float own[n_own];
    float sum = 0.0f;
#pragma unroll
    for (int j = 0; j < n_own; ++j) {
        own[j] = weights[threadIdx.x*n_own + j];
        sum   += own[j];
    }

    float up_to = sum;
#pragma unroll
    for (int offset = 1; offset < WARP_SIZE; offset *= 2) {
        const float other = __shfl_up_sync(0xffffffff, up_to, offset);
        up_to += int(threadIdx.x % WARP_SIZE) >= offset ? other : 0.0f;
    }
    if (threadIdx.x % WARP_SIZE == WARP_SIZE - 1) {
        of_warp[threadIdx.x/WARP_SIZE] = up_to;
    }
    __syncthreads();

    float before = up_to - sum;
    float total  = 0.0f;
#pragma unroll
    for (int w = 0; w < GUESS_THREADS/WARP_SIZE; ++w) {
        total  += of_warp[w];
        before += w < int(threadIdx.x/WARP_SIZE) ? of_warp[w] : 0.0f;
    }

    int last = 0;
#pragma unroll
    for (int j = 0; j < n_own; ++j) {
        last    = before < top_p*total ? threadIdx.x*n_own + j : last;
        before += own[j];
    }
    return guess_block_max(last);
}

// ordered by score; above 0
static __device__ unsigned long long guess_entry(const float score, const int id) {
    const unsigned int bits = __float_as_uint(score);

    return (unsigned long long) (bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | (unsigned int) id;
}

__launch_bounds__(GUESS_THREADS, 1)
static __global__ void guess_race(const float * logits, const int n_vocab, const float * maxima, const guess_rows rows, guess_race_state * races) {
    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    const ggml_guess_params & params = rows.params[blockIdx.y];
    if (params.top_k > 0) {
        return;
    }

    const float top      = guess_top(maxima);
    const int   last_bin = params.top_p < 1.0f ? guess_last_bin(races[blockIdx.y].weights, params.top_p) : GUESS_BINS;
    const float gap_min  = params.min_p > 0.0f ? fminf(logf(params.min_p), 0.0f) : -FLT_MAX;

    unsigned long long best = 0;
#pragma unroll 4
    for (int id = blockIdx.x*GUESS_THREADS + threadIdx.x; id < n_vocab; id += GUESS_RACE_BLOCKS*GUESS_THREADS) {
        const float gap = logits[int64_t(blockIdx.y)*n_vocab + id] - top;
        if (gap >= gap_min && guess_bin(gap) <= last_bin) {
            best = max(best, guess_entry(ggml_sample_score(gap/params.temp, ggml_sample_ticket(params.race_seed, id)), id));
        }
    }

    best = guess_block_max(best);
    if (threadIdx.x == 0) {
        atomicMax(&races[blockIdx.y].winner, best);
    }
}

// the place of values[i] in descending order
static __device__ int guess_rank(const float * values, const int n, const int i) {
    const float own = values[i];

    int rank = 0;
#pragma unroll 8
    for (int j = 0; j < n; ++j) {
        rank += values[j] > own || (values[j] == own && j < i);
    }
    return rank;
}

// the sum of the weights before this thread's, as a share of all n
static __device__ float guess_share_before(float * weights, const int n, const float own) {
    weights[threadIdx.x] = own;
    __syncthreads();

    float before = 0.0f;
    float total  = 0.0f;
    if ((int) threadIdx.x < n) {
#pragma unroll 8
        for (int j = 0; j < n; ++j) {
            total  += weights[j];
            before += j < (int) threadIdx.x ? weights[j] : 0.0f;
        }
    }
    return before/total;
}

__launch_bounds__(GUESS_THREADS, 1)
static __global__ void guess_token(
        const float * logits, const int n_vocab, const float * maxima, const guess_rows rows, const guess_race_state * races,
        int32_t * ids, int32_t * ids_host) {
    ggml_cuda_pdl_lc();

    const ggml_guess_params & params = rows.params[blockIdx.x];

    const int tid = threadIdx.x;

    __shared__ float values[GUESS_THREADS];
    __shared__ int   cells [GUESS_THREADS];
    __shared__ int   tokens[GUESS_THREADS];
    __shared__ float top_logits[GGML_GUESS_MAX_TOP_K];
    __shared__ int   top_tokens[GGML_GUESS_MAX_TOP_K];
    __shared__ float top_floor;
    __shared__ int   n_cells;
    __shared__ int   n_tokens;

    if (tid == 0) {
        n_cells = n_tokens = top_tokens[0] = 0;
    }

    ggml_cuda_pdl_sync();

    if (params.top_k == 0) {
        if (tid == 0) {
            ids[blockIdx.x] = ids_host[blockIdx.x] = (int32_t) races[blockIdx.x].winner;
        }
        return;
    }

    float own[GUESS_CELLS/GUESS_THREADS];
    float best = -INFINITY;
#pragma unroll
    for (int j = 0; j < GUESS_CELLS/GUESS_THREADS; ++j) {
        own[j] = maxima[blockIdx.x*GUESS_CELLS + j*GUESS_THREADS + tid];
        best   = fmaxf(best, own[j]);
    }
    values[tid] = best;
    __syncthreads();

    if (tid < GUESS_SETS) {
        for (int j = tid + GUESS_SETS; j < GUESS_THREADS; j += GUESS_SETS) {
            values[tid] = fmaxf(values[tid], values[j]);
        }
    }
    __syncthreads();

    if (tid < GUESS_SETS && guess_rank(values, GUESS_SETS, tid) == params.top_k + params.n_banned - 1) {
        top_floor = fmaxf(values[tid], -FLT_MAX);
    }
    __syncthreads();

#pragma unroll
    for (int j = 0; j < GUESS_CELLS/GUESS_THREADS; ++j) {
        if (own[j] >= top_floor) {
            cells[atomicAdd(&n_cells, 1) % GUESS_THREADS] = j*GUESS_THREADS + tid;
        }
    }
    __syncthreads();

    const int cell_size = (n_vocab + GUESS_CELLS - 1)/GUESS_CELLS;
    for (int i = tid; i < min(n_cells, GUESS_THREADS)*cell_size; i += GUESS_THREADS) {
        const int   id    = cells[i/cell_size] + (i % cell_size)*GUESS_CELLS;
        const float logit = id < n_vocab ? logits[int64_t(blockIdx.x)*n_vocab + id] : -INFINITY;

        bool keep = logit >= top_floor;
        for (int j = 0; keep && j < params.n_banned; ++j) {
            keep = id != params.banned[j];
        }
        if (keep) {
            const int place = atomicAdd(&n_tokens, 1) % GUESS_THREADS;
            values[place] = logit;
            tokens[place] = id;
        }
    }
    __syncthreads();

    int n = min(n_tokens, GUESS_THREADS);
    if (tid < n) {
        const int rank = guess_rank(values, n, tid);
        if (rank < params.top_k) {
            top_logits[rank] = values[tid];
            top_tokens[rank] = tokens[tid];
        }
    }
    n = min(n, params.top_k);
    __syncthreads();

    // each sampler keeps a prefix of the sorted tokens
    const float gap = tid < n ? top_logits[tid] - top_logits[0] : -INFINITY;

    const float before_top_p = guess_share_before(values, n, expf(gap));
    n = __syncthreads_count(tid < n && (tid == 0 || (before_top_p < params.top_p && expf(gap) >= params.min_p)));

    const float before_draw = guess_share_before(values, n, expf(gap/params.temp));
    n = __syncthreads_count(tid < n && before_draw < params.draw);

    if (tid == 0) {
        ids[blockIdx.x] = ids_host[blockIdx.x] = top_tokens[max(n - 1, 0)];
    }
}

static void guess_launch(ggml_backend_cuda_context & ctx, float * src, const int n_vocab, const int n_rows, const ggml_guess_params * params,
        int32_t * ids_dev, int32_t * ids) {
    guess_rows rows = {};

    int  n_adjusted = 0;
    bool race       = false;
    bool weigh      = false;

    for (int i = 0; i < n_rows; ++i) {
        GGML_ASSERT(params[i].top_k >= 0 && params[i].top_k <= GGML_GUESS_MAX_TOP_K);
        GGML_ASSERT(params[i].n_banned <= (params[i].top_k > 0 ? GGML_GUESS_MAX_BANNED : 0));
        rows.params[i] = params[i];

        n_adjusted = std::max(n_adjusted, params[i].n_adjusted);
        race      |= params[i].top_k == 0;
        weigh     |= params[i].top_k == 0 && params[i].top_p < 1.0f;
    }

    ggml_cuda_pool_alloc<float>            maxima(ctx.pool(), n_rows*GUESS_CELLS);
    ggml_cuda_pool_alloc<guess_race_state> races (ctx.pool(), n_rows);

    const auto for_each_row = [&](int n_blocks, int n_threads) {
        return ggml_cuda_kernel_launch_params(dim3(n_blocks, n_rows), dim3(n_threads), 0, ctx.stream());
    };

    if (n_adjusted > 0) {
        ggml_cuda_kernel_launch(guess_adjust, for_each_row((n_adjusted + 127)/128, 128), src, n_vocab, rows);
    }
    ggml_cuda_kernel_launch(guess_maxima, for_each_row(GUESS_CELLS/128, 128), src, n_vocab, maxima.ptr, races.ptr);
    if (weigh) {
        ggml_cuda_kernel_launch(guess_weigh, for_each_row(GUESS_RACE_BLOCKS, GUESS_THREADS), src, n_vocab, maxima.ptr, rows, races.ptr);
    }
    if (race) {
        ggml_cuda_kernel_launch(guess_race, for_each_row(GUESS_RACE_BLOCKS, GUESS_THREADS), src, n_vocab, maxima.ptr, rows, races.ptr);
    }
    ggml_cuda_kernel_launch(guess_token, ggml_cuda_kernel_launch_params(dim3(n_rows), dim3(GUESS_THREADS), 0, ctx.stream()),
        src, n_vocab, maxima.ptr, rows, races.ptr, ids_dev, ids);
}

void ggml_backend_cuda_guess(ggml_backend_t backend, const ggml_tensor * logits, const ggml_guess_params * params,
        const ggml_tensor * table, int32_t * ids, ggml_tensor * embd) {
    ggml_backend_cuda_context & ctx = *(ggml_backend_cuda_context *) backend->context;

    const int n_vocab = logits->ne[0];
    const int n_rows  = ggml_nrows(logits);

    GGML_ASSERT(logits->type == GGML_TYPE_F32 && ggml_is_contiguous(logits) && n_rows <= GGML_GUESS_MAX_ROWS);
    GGML_ASSERT(table->ne[1] >= n_vocab && table->ne[0] == embd->ne[0] && embd->ne[1] == n_rows);

    ggml_cuda_set_device(ctx.device);

    ggml_cuda_pool_alloc<int32_t> ids_dev(ctx.pool(), n_rows);

    for (int i = 0; i < n_rows; i += GUESS_ROWS) {
        guess_launch(ctx, (float *) logits->data + int64_t(i)*n_vocab, n_vocab, std::min(n_rows - i, GUESS_ROWS), params + i, ids_dev.ptr + i, ids + i);
    }

    ggml_cuda_overlap_barred = true;
    get_rows_cuda(table->data, table->type, ids_dev.ptr, embd->data, embd->type, table->ne[0], table->nb[1], table->nb[2], table->nb[3],
        n_rows, 1, 1, sizeof(int32_t), 0, 0, embd->nb[1], embd->nb[2], embd->nb[3], ctx.stream());
    ggml_cuda_overlap_barred = false; // what follows is a copy of our own, or a graph
}

static constexpr int COPY_THREADS = 256;
static constexpr int COPY_UNROLL  =   4;

struct copy_list {
    ggml_copy copies[128];
};

// __ldcv, since the host may have written the source since it was last read
static __global__ void copy_all(const copy_list list) {
    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    const ggml_copy c = list.copies[blockIdx.y];

    const size_t first  = size_t(blockIdx.x)*COPY_THREADS + threadIdx.x;
    const size_t stride = size_t(gridDim.x)*COPY_THREADS;
    const size_t n_wide = ((uintptr_t) c.dst | (uintptr_t) c.src) % sizeof(uint4) == 0 ? c.size/sizeof(uint4) : 0;

    for (size_t i = first; i < n_wide; i += COPY_UNROLL*stride) {
        uint4 values[COPY_UNROLL];
#pragma unroll
        for (int j = 0; j < COPY_UNROLL; ++j) {
            if (i + j*stride < n_wide) {
                values[j] = __ldcv((const uint4 *) c.src + i + j*stride);
            }
        }
#pragma unroll
        for (int j = 0; j < COPY_UNROLL; ++j) {
            if (i + j*stride < n_wide) {
                ((uint4 *) c.dst)[i + j*stride] = values[j];
            }
        }
    }

    for (size_t i = n_wide*sizeof(uint4) + first; i < c.size; i += stride) {
        ((unsigned char *) c.dst)[i] = __ldcv((const unsigned char *) c.src + i);
    }
}

void ggml_backend_cuda_copy(ggml_backend_t backend, const ggml_copy * copies, size_t n) {
    ggml_backend_cuda_context & ctx = *(ggml_backend_cuda_context *) backend->context;

    ggml_cuda_set_device(ctx.device);

    copy_list list = {};

    for (size_t done = 0; done < n; done += std::size(list.copies)) {
        const size_t n_now = std::min(n - done, std::size(list.copies));

        size_t size_max = 0;
        for (size_t i = 0; i < n_now; ++i) {
            list.copies[i] = copies[done + i];
            size_max       = std::max(size_max, list.copies[i].size);
        }

        const size_t n_blocks = std::min<size_t>(1 + size_max/(COPY_THREADS*COPY_UNROLL*sizeof(uint4)), 64);

        ggml_cuda_kernel_launch(copy_all, ggml_cuda_kernel_launch_params(dim3(n_blocks, n_now), dim3(COPY_THREADS), 0, ctx.stream()), list);
    }
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
