#include "race.h"

#include "ggml-sample.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#if defined(__GNUC__)
#    define RACE_INLINE inline __attribute__((always_inline))
#else
#    define RACE_INLINE inline
#endif

float common_logits_max(const float * logits, int32_t n) {
    float best = -INFINITY;

#if defined(__GNUC__)
    // compilers do not vectorize a maximum by themselves
    typedef float vec __attribute__((vector_size(16)));

    const auto larger = [](vec a, vec b) { return a > b ? a : b; };
    const auto load   = [](const float * src) { vec v; memcpy(&v, src, sizeof(v)); return v; };

    vec a = { best, best, best, best }, b = a, c = a, d = a;
    for (const float * x = logits; x < logits + n; x += COMMON_LANES) {
        // the device has just written them, so they are in no cache, and the hardware does not prefetch across pages
        __builtin_prefetch((const void *) ((uintptr_t) x + 4096));

        a = larger(load(x +  0), a);
        b = larger(load(x +  4), b);
        c = larger(load(x +  8), c);
        d = larger(load(x + 12), d);
    }
    a = larger(larger(a, b), larger(c, d));
    best = std::max({ a[0], a[1], a[2], a[3] });
#else
    for (int32_t i = 0; i < n; ++i) {
        best = std::max(best, logits[i]);
    }
#endif

    return best;
}

namespace {

// The loops over a block have no branch and no call, so that compilers vectorize them.
constexpr int32_t BLOCK = 256;

template <typename To, typename From>
RACE_INLINE To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
}

RACE_INLINE float zero_unless(bool keep, float x) {
    return bits_as<float>(bits_as<uint32_t>(x) & -(uint32_t) keep);
}

// for x <= 0, within 1e-5 of its value; 0 for what is too small to count, and for NaN
RACE_INLINE float quick_exp(float x) {
    constexpr float rounder = 0x1.8p23f; // adding it leaves a whole number in the lowest bits

    const float power   = x*1.44269504f;
    const float rounded = power + rounder;
    const float f       = power - (rounded - rounder);
    const float two_f   = 1.0f + f*(0.69312420f + f*(0.24022349f + f*(0.05590643f + f*0.00967101f)));

    return zero_unless(x > -80.0f, bits_as<float>(bits_as<uint32_t>(two_f) + (bits_as<uint32_t>(rounded) << 23)));
}

// at least ggml_sample_score: the bits of a float are nearly its logarithm, and never more
RACE_INLINE float score_bound(float gap, int32_t ticket) {
    return gap + (0.69314718f*(127 + 31) + 0.001f) - (float) bits_as<int32_t>((float) ticket)*(0.69314718f/0x1p23f);
}

struct race {
    const float * logits;
    int32_t       n_whole;     // blocks
    float         tail[BLOCK]; // the rest, as one more

    std::vector<float> maxima;

    float   top;
    int32_t id_top;

    race(const float * logits, int32_t n_vocab) : logits(logits), n_whole(n_vocab/BLOCK), maxima(n_whole + 1) {
        std::fill(std::copy(logits + n_whole*BLOCK, logits + n_vocab, tail), tail + BLOCK, -INFINITY);

        for (int32_t b = 0; b <= n_whole; ++b) {
            maxima[b] = common_logits_max(block(b), BLOCK);
        }

        const int32_t b = std::max_element(maxima.begin(), maxima.end()) - maxima.begin();

        top    = maxima[b];
        id_top = b*BLOCK + (std::find(block(b), block(b) + BLOCK, top) - block(b));
    }

    const float * block(int32_t b) const {
        return b < n_whole ? logits + b*BLOCK : tail;
    }

    // among the tokens that reach the floor
    RACE_INLINE int32_t winner(float floor, float inv_temp, uint64_t seed) const {
        int32_t id_best = id_top;
        float   best    = ggml_sample_score(0.0f, ggml_sample_ticket(seed, id_top));

        for (int32_t b = 0; b <= n_whole; ++b) {
            if (maxima[b] < floor) {
                continue;
            }

            const float * x = block(b);

            const auto may_win = [&, best](int32_t i) {
                return (x[i] >= floor) & (score_bound((x[i] - top)*inv_temp, ggml_sample_ticket(seed, b*BLOCK + i)) > best);
            };

            int32_t n_may_win = 0;
            for (int32_t i = 0; i < BLOCK; ++i) {
                n_may_win += may_win(i);
            }

            for (int32_t i = 0; n_may_win > 0 && i < BLOCK; ++i) {
                if (may_win(i)) {
                    n_may_win--;

                    const float score = ggml_sample_score((x[i] - top)*inv_temp, ggml_sample_ticket(seed, b*BLOCK + i));
                    if (score > best) {
                        best    = score;
                        id_best = b*BLOCK + i;
                    }
                }
            }
        }

        return id_best;
    }

    // the probability of the tokens with a higher logit
    RACE_INLINE double share_above(float logit) const {
        double above = 0.0;
        double total = 0.0;

        for (int32_t b = 0; b <= n_whole; ++b) {
            const float * x = block(b);

            // whole numbers may be summed in any order; the unit follows the block, so that a faint one counts too
            constexpr float units = 0x1p22f;

            const float peak = maxima[b];

            int32_t n_above = 0;
            int32_t n_total = 0;
            for (int32_t i = 0; i < BLOCK; ++i) {
                const int32_t n = (int32_t) (quick_exp(x[i] - peak)*units + 0.5f);
                n_total += n;
                n_above += n & -(int32_t) (x[i] > logit);
            }

            const double weight = quick_exp(peak - top);
            above += weight*n_above;
            total += weight*n_total;
        }

        return above/total;
    }

    // Top-p would need a sort to find its floor. But a winner that it rejects is a floor too, so race again above that.
    RACE_INLINE int32_t run(float top_p, float min_p, float temp, uint64_t seed) const {
        float floor = min_p > 0.0f ? top + std::min(logf(min_p), 0.0f) : -INFINITY;

        while (true) {
            const int32_t id = winner(floor, 1.0f/temp, seed);
            if (top_p >= 1.0f || logits[id] == top || share_above(logits[id]) < top_p) {
                return id;
            }
            floor = std::nextafter(logits[id], INFINITY);
        }
    }
};

#if defined(__GNUC__) && defined(__x86_64__) && !defined(_WIN32)
#    define RACE_AVX2
__attribute__((target("avx2"))) int32_t run_avx2(const race & r, float top_p, float min_p, float temp, uint64_t seed) {
    return r.run(top_p, min_p, temp, seed);
}
#endif

} // namespace

int32_t common_race(const float * logits, int32_t n_vocab, float top_p, float min_p, float temp, uint64_t seed) {
    const race r(logits, n_vocab);

    if (!std::isfinite(r.top)) {
        return -1;
    }

#ifdef RACE_AVX2
    if (__builtin_cpu_supports("avx2")) {
        return run_avx2(r, top_p, min_p, temp, seed);
    }
#endif

    return r.run(top_p, min_p, temp, seed);
}
