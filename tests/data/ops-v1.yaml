# A user's file. It names flagops' code by its place in release 0.1.0.
version: 1
ops:
  promised_silu:
    extends: silu_and_mul
    implementation: flagops.kernels.activation:silu_and_mul

  promised_penalties:
    family: promised
    summary: Pénalités, with every field.
    schema: (Tensor(a!) logits, Tensor prompt, Tensor output, Tensor penalties) -> ()
    implementation: flagops.kernels.penalties:apply_repetition_penalties
    reference: flagops.kernels.penalties:apply_repetition_penalties_ref
    cases: flagops.kernels.penalties_cases:apply_repetition_penalties
    dtypes: [float32]
    default: {gpu: false}
    mixed_devices: true
    targets:
      - dispatcher: promised::penalties
        extras: {fast: false}
        define: true
      - function: promised_host:penalties
        adapter: flagops.kernels.vllm_adapters:repetition_penalties
        warm_up: flagops.kernels.vllm_adapters:warm_repetition_penalties
        default: {cpu: false}
      - layer: promised_host:Penalties
        adapter: flagops.kernels.vllm_adapters:repetition_penalties
        compiled: {cpu: true}
    peers:
      plain: flagops.kernels.penalties:apply_repetition_penalties_ref
