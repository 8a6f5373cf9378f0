#pragma once

#include <math.h>
#include <stdint.h>

// The arithmetic of sampling straight from the logits, for the host and for any device that has to agree with it.

#ifdef __CUDACC__
#    define GGML_SAMPLE_FN static inline __host__ __device__
#else
#    define GGML_SAMPLE_FN static inline
#endif

// a token whose logit is changed before any is discarded
struct ggml_sample_adjustment {
    int32_t id;
    float   bias;
    int32_t count; // in the window of the penalties
    float   dry;   // added last
};

struct ggml_sample_penalties {
    float repeat;
    float freq;
    float present;
};

// what the logit bias, penalties and DRY samplers, in this order, make of a logit
GGML_SAMPLE_FN float ggml_sample_adjust(float logit, struct ggml_sample_adjustment token, struct ggml_sample_penalties penalties) {
    logit += token.bias;
    if (token.count > 0) {
        // a branch on the sign would be mispredicted for half of a long window
        const float scaled[2] = { logit/penalties.repeat, logit*penalties.repeat };

        logit  = scaled[logit <= 0.0f];
        logit -= (float) token.count*penalties.freq + penalties.present;
    }
    return logit + token.dry;
}

// In a race every token draws a ticket, and the one with the highest score wins. With the score below, each wins as
// often as the softmax says (the Gumbel-max trick). It needs no sort, and rounding all but never changes the winner.

// uniform in [0, 2^31)
GGML_SAMPLE_FN int32_t ggml_sample_ticket(uint64_t seed, int32_t id) {
    uint32_t x = ((uint32_t) id ^ (uint32_t) seed)*0x9e3779b1u;
    x = ((x ^ (x >> 16)) + (uint32_t) (seed >> 32))*0x21f0aaadu;
    x =  (x ^ (x >> 15))*0x735a2d97u;
    return (int32_t) ((x ^ (x >> 15)) >> 1);
}

// `gap` is the logit less the highest one, divided by the temperature
GGML_SAMPLE_FN float ggml_sample_score(float gap, int32_t ticket) {
    const float share = fminf(((float) ticket + 0.5f)/2147483648.0f, 0.99999994f);

    return gap - logf(-log1pf(-share));
}
