# VILA, with each image expanded for a MimoModel.
# For a model that expands images itself, set image_token_id: -200 and tokens_per_image: 1.
model:
  type: vila
  checkpoint: Qwen/Qwen2-7B-Instruct
  vision_checkpoint: google/siglip-so400m-patch14-384
  tokens_per_image: 196
  max_frames: 8
data:
  path: ../dataset
  batch_size: 8
sequence:
  max_length: 4096
