"""The metadata and tensors that llama.cpp expects of each architecture, as published GGUF files have them."""

from forkctl.models.synth.families import gemma, glm, llama, nemotron, qwen35
from forkctl.models.synth.families.parts import Architecture

ARCHITECTURES = {
    "llama": Architecture(llama.layer, outside=llama.outside),
    "qwen2": Architecture(llama.qwen2_layer),
    "qwen3": Architecture(llama.qwen3_layer),
    "qwen3moe": Architecture(llama.qwen3_layer),
    "gpt-oss": Architecture(llama.gpt_oss_layer),
    "gemma3": Architecture(gemma.gemma3_layer, gemma.gemma3_settings),
    "gemma4": Architecture(gemma.gemma4_layer, gemma.gemma4_settings, gemma.gemma4_outside),
    "qwen35": Architecture(qwen35.layer, qwen35.settings),
    "qwen35moe": Architecture(qwen35.layer, qwen35.settings),
    "qwen4exp": Architecture(qwen35.next_layer, qwen35.next_settings, qwen35.next_outside),
    "deepseek2": Architecture(glm.layer, glm.settings),
    "nemotron_h_moe": Architecture(nemotron.layer, nemotron.settings),
}
