format: 1
description: Identical cells (A/A). Shows this machine's noise; any faster or slower is a false alarm.
env:
  REPLICA: [a, b, c, d]     # nothing reads it
rounds: 8
