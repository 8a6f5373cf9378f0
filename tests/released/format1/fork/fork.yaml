format: 1
upstream:
  url: ../upstream
  commit: 1c8d7b19f2c2c2005f0acef91445d87d17836a19
