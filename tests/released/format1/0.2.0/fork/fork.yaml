format: 1
upstream:
  url: ../upstream
  commit: 1c8d7b19f2c2c2005f0acef91445d87d17836a19
default_matrices: {gpu: stock-cuda, cpu: stock-cpu}
variables:  # those that your patches read, each as `NAME: switch`, `NAME: count` or `NAME: text`
  MY_PAD: {kind: pad, values: [256, 1k], needs_gpu: yes}
  MY_SWITCH: switch
name: mine
