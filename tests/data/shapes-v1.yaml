version: 1
shapes:
  swap_blocks:
    - {label: small, tokens: 48, kv_heads: 3, head_size: 64}
  rotary_embedding:
    - label: decode
      tokens: 5
      heads: 9
      kv_heads: 3
      head_size: 64
      neox: false
    - {tokens: 2, heads: 9, kv_heads: 3, head_size: 64}
