# Kernels chosen by measured time. Load with opreg.load_config or OPREG_CONFIG.
version: 1
hardware: {cpu: skylake-avx512 with 2 threads}
rules:
- op: fused_conv2d
  when:
    input: [1, 16, 8, 8]
    filter: [16, 16, 3, 3]
    bias: null
    residual: null
    dtype: float32
    device: cpu
    strides: [1, 1]
    paddings: [1, 1, 1, 1]
    padding_algorithm: EXPLICIT
    dilations: [1, 1]
    groups: 1
    data_format: NCHW
    activation: relu6
  backend: onednn
  kernel: convolution
  layout: NHWC
- op: add
  when:
    x: [1, 16, 8, 8]
    y: [1, 16, 8, 8]
    dtype: float32
    device: cpu
  backend: cpu
  kernel: elementwise
  layout: ELEMENTWISE
- op: relu
  when:
    x: [1, 16, 8, 8]
    dtype: float32
    device: cpu
  backend: cpu
  kernel: vectorised
  layout: ELEMENTWISE
