format: 1
description: The fork against stock on a GPU, whatever its patches are.
model: synth:small
build: [cuda:stock, cuda]
lean: yes
