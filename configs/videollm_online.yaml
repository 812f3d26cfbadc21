# VideoLLM-online (LIVE), with 10 tokens for each frame.
model:
  type: videollm_online
  checkpoint: meta-llama/Meta-Llama-3-8B-Instruct
  vision_checkpoint: google/siglip-large-patch16-384
  frame_tokens: 10
  frame_separator: ","
data:
  path: ../dataset
  batch_size: 1
  shuffle_buffer: 8  # it holds whole video files
sequence:
  max_length: 16384
