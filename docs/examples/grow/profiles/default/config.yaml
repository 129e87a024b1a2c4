executor: oomaware
jobs: 100
retries: 3
