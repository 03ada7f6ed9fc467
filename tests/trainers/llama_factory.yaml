template: qwen3_nothink
max_steps: 4
global_batch_size: 4
micro_batch_size: 2
learning_rate: 1.0e-3
bf16: false
batching_workers: 1
output_dir: .
