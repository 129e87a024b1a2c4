executor: oomaware
jobs: 100
oomaware-retry-on: oom,timeout
