version: 1
ops:
  # Another implementation of a registered op. It inherits every field that it does not give.
  my_silu_and_mul:
    extends: silu_and_mul
    implementation: my_kernels:silu_and_mul

  # A new op.
  cap_logits:
    family: mine
    schema: (Tensor(a!) logits, float limit) -> ()
    implementation: my_kernels:cap_logits
    reference: my_kernels:cap_logits_ref
    cases: my_kernels:cap_logits_cases
    dtypes: [float32]
