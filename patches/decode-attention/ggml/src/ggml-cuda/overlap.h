#pragma once

// Several of upstream's kernels are right only because of which launch is ahead of them, and which kernels those are
// depends on the compiler. So none overlaps with a kernel of the fork's, or across a gap that a plan has left.
//
// Whatever changes the launch ahead of such a kernel sets this. The next launch that could overlap then starts after
// all earlier work, and clears it. The fork's own kernels keep to the rule in early-launch.cuh, and need no such care.
inline thread_local bool ggml_cuda_overlap_barred = false;
