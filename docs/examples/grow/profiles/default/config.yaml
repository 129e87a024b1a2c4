executor: oomaware
jobs: 100
