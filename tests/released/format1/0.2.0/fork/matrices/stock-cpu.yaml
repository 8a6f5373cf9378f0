format: 1
description: The fork against stock on the CPU, whatever its patches are.
model: synth:tiny
build: [cpu:stock, cpu]
args: -t 1              # one thread suits so small a model
