version: 1
register: ops-v1.yaml
include: [sampling, swap_blocks, promised]
exclude: sampling
verify: true
tiles:
  swap_blocks: {BLOCK: 4096}
