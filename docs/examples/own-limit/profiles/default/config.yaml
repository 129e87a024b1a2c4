executor: oomaware
jobs: 100
retries: 3
oomaware-retry-on: oom,timeout
