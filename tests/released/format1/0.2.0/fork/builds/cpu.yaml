format: 1
description: For this machine's CPU.
