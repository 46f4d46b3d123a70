# The only list of ops. docs/adding-an-op.md explains the fields.
version: 1
ops:
  apply_repetition_penalties:
    family: sampling
    summary: Penalise the logits of tokens that two masks mark as seen.
    schema: >-
      (Tensor(a!) logits, Tensor prompt_mask, Tensor output_mask, Tensor repetition_penalties) -> ()
    implementation: flagops.kernels.penalties:apply_repetition_penalties
    reference: flagops.kernels.penalties:apply_repetition_penalties_ref
    cases: flagops.kernels.penalties_cases:apply_repetition_penalties
    dtypes: [float32, bfloat16, float16]
    targets:
      - dispatcher: _C::apply_repetition_penalties_
        define: true
      - function: vllm._custom_ops:apply_repetition_penalties
        adapter: flagops.kernels.vllm_adapters:repetition_penalties
        warm_up: flagops.kernels.vllm_adapters:warm_repetition_penalties
    peers:
      vLLM: vllm._custom_ops:apply_repetition_penalties
      FlagGems: flagops.kernels.peer_adapters:gems_apply_repetition_penalties

  apply_penalties:
    family: sampling
    summary: Apply repetition, frequency and presence penalties from token histories.
    schema: >-
      (Tensor(a!) logits, Tensor prompt_tokens, Tensor output_tokens, Tensor presence,
      Tensor frequency, Tensor repetition) -> ()
    implementation: flagops.kernels.penalties:apply_penalties
    reference: flagops.kernels.penalties:apply_penalties_ref
    cases: flagops.kernels.penalties_cases:apply_penalties
    dtypes: [float32, bfloat16, float16]
    targets:
      - function: vllm.model_executor.layers.utils:apply_penalties
        adapter: flagops.kernels.vllm_adapters:penalties
        warm_up: flagops.kernels.vllm_adapters:warm_penalties
    peers:
      vLLM: vllm.model_executor.layers.utils:apply_penalties

  apply_top_k_top_p:
    family: sampling
    summary: Set the logits outside each row's top-k and top-p to -inf, without sorting.
    schema: (Tensor(a!) logits, Tensor? k=None, Tensor? p=None) -> ()
    implementation: flagops.kernels.top_k_top_p:apply_top_k_top_p
    reference: flagops.kernels.top_k_top_p:apply_top_k_top_p_ref
    cases: flagops.kernels.top_k_top_p_cases:apply_top_k_top_p
    dtypes: [float32, bfloat16, float16]
    targets:
      - function: vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p
        adapter: flagops.kernels.vllm_adapters:top_k_top_p
        warm_up: flagops.kernels.vllm_adapters:warm_top_k_top_p
    peers:
      vLLM: vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p

  reshape_and_cache:
    family: cache
    summary: Write keys and values into an x-packed paged cache.
    schema: &cache_write >-
      (Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping,
      str kv_cache_dtype, Tensor k_scale, Tensor v_scale) -> ()
    implementation: flagops.kernels.cache_write:reshape_and_cache
    reference: flagops.kernels.cache_write:reshape_and_cache_ref
    cases: flagops.kernels.cache_write_cases:reshape_and_cache
    targets:
      - dispatcher: _C_cache_ops::reshape_and_cache
        extras: {interleaved_v: false}
        define: true
    peers:
      vLLM: torch:ops._C_cache_ops.reshape_and_cache
      FlagGems: flagops.kernels.peer_adapters:gems_reshape_and_cache

  reshape_and_cache_flash:
    family: cache
    summary: Write keys and values into a [blocks, block_size, heads, head_size] cache.
    schema: *cache_write
    implementation: flagops.kernels.cache_write:reshape_and_cache_flash
    reference: flagops.kernels.cache_write:reshape_and_cache_flash_ref
    cases: flagops.kernels.cache_write_cases:reshape_and_cache_flash
    targets:
      - dispatcher: _C_cache_ops::reshape_and_cache_flash
        define: true
    peers:
      vLLM: torch:ops._C_cache_ops.reshape_and_cache_flash
      FlagGems: flagops.kernels.peer_adapters:gems_reshape_and_cache_flash
      conch: flagops.kernels.peer_adapters:conch_reshape_and_cache_flash

  copy_blocks:
    family: cache
    summary: Copy blocks within the caches of all layers.
    schema: (Tensor(a!)[] key_caches, Tensor(b!)[] value_caches, Tensor block_mapping) -> ()
    implementation: flagops.kernels.block_copy:copy_blocks
    reference: flagops.kernels.block_copy:copy_blocks_ref
    cases: flagops.kernels.block_copy_cases:copy_blocks
    targets:
      - dispatcher: _C_cache_ops::copy_blocks
        define: true
      - dispatcher: _C_cache_ops::copy_blocks_mla
        schema: (Tensor(a!)[] kv_caches, Tensor block_mapping) -> ()
        adapter: flagops.kernels.vllm_adapters:copy_latent_blocks
    peers:
      vLLM: torch:ops._C_cache_ops.copy_blocks
      conch: flagops.kernels.peer_adapters:conch_copy_blocks

  swap_blocks:
    family: cache
    summary: Copy blocks from one cache to another, on any devices.
    schema: (Tensor src, Tensor(a!) dst, Tensor block_mapping) -> ()
    implementation: flagops.kernels.block_copy:swap_blocks
    reference: flagops.kernels.block_copy:swap_blocks_ref
    cases: flagops.kernels.block_copy_cases:swap_blocks
    mixed_devices: true
    targets:
      - dispatcher: _C_cache_ops::swap_blocks
        define: true
      - dispatcher: _C_cache_ops::swap_blocks
        schema: (Tensor src, Tensor(a!) dst, int block_size_in_bytes, Tensor block_mapping) -> ()
        adapter: flagops.kernels.vllm_adapters:swap_sized_blocks
        define: true

  rotary_embedding:
    family: rotary
    summary: Rotate queries and keys by their positions.
    schema: >-
      (Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, Tensor cos_sin_cache,
      bool is_neox) -> ()
    implementation: flagops.kernels.rotary:rotary_embedding
    reference: flagops.kernels.rotary:rotary_embedding_ref
    cases: flagops.kernels.rotary_cases:rotary_embedding
    default: {cpu: false}  # vLLM's C++ is faster on small shapes
    targets:
      - dispatcher: _C::rotary_embedding
        extras: {rope_dim_offset: 0, inverse: false}
        define: true
    peers:
      vLLM: torch:ops._C.rotary_embedding
      FlagGems: flagops.kernels.peer_adapters:gems_rotary_embedding
      conch: flagops.kernels.peer_adapters:conch_rotary_embedding

  rotary_shift:
    family: rotary
    summary: Rotate cached keys to other positions (K-shift).
    schema: >-
      (Tensor(a!) key_cache, Tensor slots, Tensor deltas, Tensor inv_freq, bool is_neox,
      Tensor? k_scale=None) -> ()
    implementation: flagops.kernels.rotary:rotary_shift
    reference: flagops.kernels.rotary:rotary_shift_ref
    cases: flagops.kernels.rotary_cases:rotary_shift
    targets: []

  paged_attention:
    family: attention
    summary: Attend over a paged cache, in decode or chunked prefill.
    schema: >-
      (Tensor(a!) out, Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables,
      Tensor seq_lens, Tensor query_starts, float scale, Tensor? query_positions=None,
      Tensor? key_positions=None, int window=0, float soft_cap=0.0, Tensor? k_scale=None,
      Tensor? v_scale=None, Tensor(b!)? lse=None) -> ()
    implementation: flagops.kernels.attention:paged_attention
    reference: flagops.kernels.attention:paged_attention_ref
    cases: flagops.kernels.attention_cases:paged_attention
    peers:
      SDPA: flagops.kernels.peer_adapters:contiguous_sdpa

  attention_mass:
    family: scoring
    summary: Add up the attention that each cached token gets from some queries.
    schema: >-
      (Tensor(a!) mass, Tensor query, Tensor key_cache, Tensor block_tables, Tensor seq_lens,
      Tensor query_starts, float scale, Tensor? query_positions=None, Tensor? key_positions=None,
      int window=0, float soft_cap=0.0, Tensor? k_scale=None, Tensor? lse=None,
      bool shared=False) -> ()
    implementation: flagops.kernels.attention_mass:attention_mass
    reference: flagops.kernels.attention_mass:attention_mass_ref
    cases: flagops.kernels.scoring_cases:attention_mass

  pooled_scores:
    family: scoring
    summary: Max-pool token scores over neighbours, and sum them over heads and groups.
    schema: >-
      (Tensor(a!) scores, Tensor mass, Tensor order, int radius, int group_size) -> ()
    implementation: flagops.kernels.pooling:pooled_scores
    reference: flagops.kernels.pooling:pooled_scores_ref
    cases: flagops.kernels.scoring_cases:pooled_scores
    dtypes: [float32]

  mean_key_similarity:
    family: scoring
    summary: Average the cosines of all pairs of a head's keys.
    schema: >-
      (Tensor(a!) means, Tensor key_cache, Tensor slots) -> ()
    implementation: flagops.kernels.key_similarity:mean_key_similarity
    reference: flagops.kernels.key_similarity:mean_key_similarity_ref
    cases: flagops.kernels.scoring_cases:mean_key_similarity

  key_similarity:
    family: scoring
    summary: Sum each key's cosines with other keys, above a threshold.
    schema: >-
      (Tensor(a!) sums, Tensor key_cache, Tensor slots, Tensor other_slots,
      Tensor thresholds) -> ()
    implementation: flagops.kernels.key_similarity:key_similarity
    reference: flagops.kernels.key_similarity:key_similarity_ref
    cases: flagops.kernels.scoring_cases:key_similarity

  key_redundancy:
    family: scoring
    summary: Sum each key's cosines with all keys, sparing the last close match of each.
    schema: >-
      (Tensor(a!) sums, Tensor key_cache, Tensor slots, float threshold) -> ()
    implementation: flagops.kernels.key_similarity:key_redundancy
    reference: flagops.kernels.key_similarity:key_redundancy_ref
    cases: flagops.kernels.scoring_cases:key_redundancy
