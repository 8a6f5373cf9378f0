# Other cases are an option away: `--flag spec-synth-len=2.4`, `--flag spec-draft-n-max=7`, or
# `--model synth:qwen36-27b --depth 64k --flag ctk=q4_0 --flag ctv=q4_0`.
format: 1
description: The fork against stock's best flags while both draft with the MTP block, at a forced three tokens a round.
model: [synth:qwen35-9b, synth:qwen36-27b, synth:qwen36-35b-a3b]
depth: [0, 16k]
generate: 512
prompt: 0
flags:
  spec-type: draft-mtp
  spec-draft-n-max: 3
  spec-synth-len: 3.0
build: [cuda:stock, cuda]
args: [-np 1 --backend-sampling, ""]
exclude:
  - {build: cuda:stock, args: ""}
  - {build: cuda, args: -np 1 --backend-sampling}
check_output: no        # forced drafts make the text arbitrary
rounds: 3
lean: yes
