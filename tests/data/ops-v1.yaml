# A user's file, with every field of release 0.1.0. The test writes promised_code.py beside it.
version: 1
ops:
  promised_silu:
    extends: silu_and_mul
    implementation: promised_code:silu_and_mul

  promised_penalties:
    family: promised
    summary: Pénalités, with every field.
    schema: (Tensor(a!) logits, Tensor prompt, Tensor output, Tensor penalties) -> ()
    implementation: promised_code:apply_repetition_penalties
    reference: promised_code:apply_repetition_penalties_ref
    cases: promised_code:cases
    dtypes: [float32]
    default: {gpu: false}
    mixed_devices: true
    targets:
      - dispatcher: promised::penalties
        extras: {fast: false}
        define: true
      - function: promised_host:penalties
        adapter: promised_code:adapter
        warm_up: promised_code:warm_up
        default: {cpu: false}
      - layer: promised_host:Penalties
        adapter: promised_code:adapter
        compiled: {cpu: true}
    peers:
      plain: promised_code:apply_repetition_penalties_ref
