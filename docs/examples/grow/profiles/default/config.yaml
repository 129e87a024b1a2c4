executor: oomaware
jobs: 100
retries: 3
default-resources: {mem_mb: 2000, runtime: 60}
oomaware-max-mem: 244GiB
