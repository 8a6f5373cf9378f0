#pragma once

// What the fast paths really cover, taken from the graphs of single tokens that have run.

struct ggml_cgraph;
class step_plan;

// `plan` is null if the graph is not planned, and then `obstacle` says why.
void step_news_note(const ggml_cgraph * cgraph, int device, const step_plan * plan, const char * obstacle);

// Reports each path whose state is new, with why it is off, or null. A path is on once most of a graph has taken it.
void step_news_report(bool (*report)(const char * name, const char * obstacle));
