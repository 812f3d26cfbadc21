# Qwen2-VL, Qwen2.5-VL or Qwen3-VL. The generation is read from the checkpoint.
model:
  type: qwen2_vl
  checkpoint: Qwen/Qwen2.5-VL-7B-Instruct
  max_pixels: 1003520  # 1,280 tokens for an image
  max_frames: 32
data:
  path: ../dataset
  batch_size: 8
sequence:
  max_length: 8192
