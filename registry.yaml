# The shipped defaults. A user's file is laid over this one: see docs/configuration.md.
version: 1
default_backend: auto
fallback: warn            # leaving a backend that was asked for by name: warn, error or allow
deterministic: false      # only kernels that repeat bit for bit
exhaustive_search: false  # time the candidates on first use
allow_tf32: false
check_nan_inf: false      # name the first op that meets or makes a non-finite value

ops: [opreg.ops]          # modules that define ops
patterns: [opreg.ops.patterns]  # and those that register patterns

passes:                   # over the graph of a model
  simplify: true
  patterns: true
  fold_constants: true
  fuse: true
  views: true             # reshape and transpose copy nothing
  layouts: true           # a value is converted once for all its readers

quantization:
  keep_float: []          # layers that opreg.quantize leaves alone, by name or op; * is a wildcard

readers:                  # for opreg.load, by a file's suffix; "/" is for a folder
  .onnx: opreg.onnx:read
  .json: opreg.paddle:read
  .pdmodel: opreg.paddle:read
  /: opreg.paddle:read

auto:                     # per device, the backends that `auto` tries, best first
  cpu: [onednn, cpu]

backends:
  cpu:
    module: opreg.backends.cpu
  onednn:
    module: opreg.backends.onednn
    aliases: [mkldnn]
    fallback: [cpu]
    options:
      layout: auto    # or nChw16c, nChw8c, NHWC
      winograd: auto  # or never, always
  cuda:
    module: opreg.backends.cuda
    aliases: [gpu]
    fallback: [cpu]
  xpu:
    module: opreg.backends.xpu
    fallback: [cpu]
    deny: []                     # ops to treat as missing from the chip
    options:
      precision: int16           # of conv2d, fused_conv2d and linear; or int8, float32
      per_channel: true          # their weights get a range per output channel, not one in all
      memory_bytes: 4294967296   # 4 GiB
      l3_bytes: 16777216         # 16 MiB of scratch, which spills to the memory above

rules: []
kernels: []
