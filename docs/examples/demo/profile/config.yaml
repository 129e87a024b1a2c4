executor: oomaware
jobs: 8
default-resources:
  mem_mb: 300
  runtime: 10
