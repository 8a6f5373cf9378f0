format: 1
model: synth:tiny
build: [cpu:stock, cpu:upto=add-a-kernel, cpu:without=add-notes]
env:
  MY_PAD: [256, 1k]
