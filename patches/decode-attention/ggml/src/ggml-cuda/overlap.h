#pragma once

// One of upstream's kernels may overlap only with the launch that is ahead of it in upstream's own graph. Several are
// right only because of what that launch is, and which they are depends on the compiler.
//
// Whatever changes the launch ahead of such a kernel sets this. The next launch that could overlap then starts after
// all earlier work, and clears it. The fork's own kernels keep to the rule in early-launch.cuh, and need no such care.
inline thread_local bool ggml_cuda_overlap_barred = false;
