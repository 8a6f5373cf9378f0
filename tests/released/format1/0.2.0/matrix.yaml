description: The keys that 0.2.0 added.
model: tiny.gguf
build: [stock, fork]
prompts: asks.jsonl
rate: 50
requests: 2
generate: 8
request: {top_k: 20}
flags: {t: 1}
one_at_a_time: yes
compare_models: no
rounds: 2
seed: 1
