executor: oomaware
jobs: 8
retries: 3
default-resources:
  mem_mb: 300
  runtime: 10
