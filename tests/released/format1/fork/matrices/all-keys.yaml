format: 1
description: Every key of format 1.
driver: [server, bench]
model: synth:tiny
depth: 16
generate: 24
prompt: 8
concurrency: [1, 2]
turns: 1
build: ../../conda
env:
  OMP_NUM_THREADS: 1
args: [-t 1, -t 1 -ub 128]
one_at_a_time: no
exclude:
  - {driver: server, concurrency: 2, args: -t 1 -ub 128}
rounds: 2
budget: 10m
margin: 2
timeout: 90s
seed: 7
lean: no
check_output: yes
